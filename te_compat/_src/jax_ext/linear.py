"""A gradient rule for a function that only moves an array's entries."""

from collections.abc import Callable
from typing import Any

import jax

from te_compat._src.jax_ext.flags import standard_flags

Move = Callable[..., jax.Array]


def with_transpose(function: Move, transpose: Move) -> Move:
    """Both take an array, and then any further arrays that say where its entries go. The shape
    stays the same.

    The cotangent of an unused result stays a symbolic zero, so earlier rules can skip their work.
    """
    moved = jax.custom_vjp(standard_flags()(function))

    def forward(*primals: Any) -> tuple[jax.Array, list[jax.Array]]:
        array, *places = (primal.value for primal in primals)
        return moved(array, *places), places

    def backward(places: list[jax.Array], cotangent: Any) -> tuple[Any, ...]:
        is_zero = isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
        return cotangent if is_zero else transpose(cotangent, *places), *[None] * len(places)

    moved.defvjp(forward, backward, symbolic_zeros=True)
    return moved
