"""Gradient rules for functions that only move or overwrite an array's entries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from te_compat._src.jax_ext import meshes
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

    @standard_flags()
    def backward(places: list[jax.Array], cotangent: Any) -> tuple[Any, ...]:
        is_zero = isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
        return cotangent if is_zero else transpose(cotangent, *places), *[None] * len(places)

    moved.defvjp(forward, backward, symbolic_zeros=True)
    return moved


def overwritten(array: jax.Array, where: jax.typing.ArrayLike, value: float) -> jax.Array:
    """`array` with `value` at these entries, which must have no effect on any gradient.

    The gradient then passes through as it is, which spares a second pass over the array.
    """
    return _overwritten(value, *meshes.vary_together((array, where)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@standard_flags()
def _overwritten(value: float, array: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.where(where, value, array)


@_overwritten.defjvp
def _pass_through(value: float, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _overwritten(value, *primals), tangents[0]
