"""What a polyfill consists of, and the few steps that several of them take."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.segments.arrays import materialized
from te_compat._src.segments.spans import Spans, whole_rows
from te_compat._src.te.kernel_call import KernelCall

Attend = Callable[[Operands, Spans | None], Results]
"""Spans are None if one document fills each row."""


def _unchanged(_: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> Results:
    return attend(operands, spans)


class Polyfill(NamedTuple):
    name: str
    cost: float
    """Ranks the polyfill among the others. With 0 it is used wherever it applies."""
    simplify: Callable[[KernelCall], KernelCall | None]
    """The simpler call that this polyfill makes, or None if it does not apply."""
    run: Callable[[KernelCall, Attend, Operands, Spans | None], Results] = _unchanged
    """Computes a call, given a function that computes the simpler one."""
    is_faster: Callable[[KernelCall], bool] = lambda call: False
    """Whether it is faster than the kernel's own way of computing this call."""


def visibility(call: KernelCall, spans: Spans | None) -> tuple[jax.Array, jax.Array]:
    """The keys that documents, causality and the window allow, and whether a query has any.

    They are ``bool[batch or 1, 1, q, kv]`` and ``bool[batch or 1, 1, q]``.
    """
    spans = jax.tree.map(jnp.asarray, spans or whole_rows(1, call.q_length, call.kv_length))
    band = call.options.left, call.options.right, call.options.bottom_right
    first, stop = (materialized(x)[:, None] for x in spans.key_ranges(call.q_length, *band))
    keys = jnp.arange(call.kv_length, dtype=jnp.int32)[None, None, None]
    return (first[..., None] <= keys) & (keys < stop[..., None]), first < stop


def only_where(sees: jax.Array, results: Results, spans: Spans | None = None) -> Results:
    """Blank the results of the queries outside `sees`, which broadcasts to ``[batch, q, heads]``.

    The tokens that mark a bad row of `spans` get NaN.
    """
    blank: jax.Array = jnp.zeros((1, 1, 1), jnp.float32)
    if spans is not None and spans.nan_tokens is not None:
        blank = jnp.where(spans.is_nan_token(results.output.shape[1]), jnp.nan, 0)[..., None]
    output, lse, _ = results
    output = jnp.where(sees[..., None], output, blank[..., None].astype(output.dtype))
    return Results(output, None if lse is None else jnp.where(sees, lse, blank - jnp.inf))


def padded(array: jax.Array, axis: int, size: int, value: float = 0) -> jax.Array:
    widths = [(0, size - length if at == axis else 0) for at, length in enumerate(array.shape)]
    return jnp.pad(array, widths, constant_values=value)
