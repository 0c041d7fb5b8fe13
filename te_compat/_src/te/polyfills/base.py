"""What a polyfill consists of, and the few steps that several of them take."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall

TILE = 128
"""The kernel takes so many tokens at a time."""


class Polyfill(NamedTuple):
    name: str
    cost: float
    """Ranks the polyfill among the others. With 0 it is used wherever it applies."""
    simplify: Callable[[KernelCall], KernelCall | None]
    """The simpler call that this polyfill makes, or None if it does not apply. It may change the
    band, or split the call into parts."""
    run: Callable[[KernelCall, Attend, Operands, Mask], Results] | None = None
    """Computes a call, given a function that computes the simpler one. None if no array changes."""
    is_faster: Callable[[KernelCall], bool] = lambda call: False
    """Whether it is faster than the kernel's own way of computing this call."""
    suits: Callable[[KernelCall], bool] = lambda kernel: True
    """Whether it is of use on a route that ends in this call of the kernel."""
    keeps_output: bool = False
    """`run` returns the simpler call's output as it is, with any NaN that marks a bad row."""


def only_where(sees: jax.Array, results: Results) -> Results:
    """Blank the results of queries outside `sees`, which broadcasts to ``[batch, q, heads]``."""
    lse = None if results.lse is None else jnp.where(sees, results.lse, -jnp.inf)
    return Results(jnp.where(sees[..., None], results.output, 0), lse)


def whole_tiles(tokens: int) -> int:
    return tokens + -tokens % TILE


def padded(array: jax.Array, axis: int, size: int, value: float = 0, start: int = 0) -> jax.Array:
    """`axis` grows to `size`, with `array` from `start` on."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = start, size - start - array.shape[axis]
    return jnp.pad(array, widths, constant_values=value)
