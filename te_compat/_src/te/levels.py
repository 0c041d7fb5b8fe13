"""A bias over keys, moved to where float32 is precise. No softmax changes.

Arrays are ``[batch or 1, kv_length, heads or 1]``. The largest value of a row moves to zero. Values
far below it, such as -1e9 on padding, would swallow the logits of a query that sees no others. So
they form a level of their own, which moves up until it lies just too low to have weight beside the
level above.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.jax_ext import control_flow
from te_compat._src.mask import KeyRanges

_THICKNESS = 2.0**13
"""A level holds the values up to so far below its top, or up to twice its top's new depth."""
_NO_WEIGHT = 128
_SMALLEST_GAP = 1024


class _Levels(NamedTuple):
    closed: jax.Array
    shift: jax.Array
    is_pending: jax.Array


def closed_up(
    bias: jax.Array, logit_spread: Callable[[], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The new bias, and what it lacks of the old one. That shift is larger where the bias is.

    Inside ``shard_map``, the bias must vary as `logit_spread` does.
    """
    values = jax.lax.stop_gradient(bias)
    is_finite = jnp.isfinite(values)

    def largest(where: jax.Array, of: jax.Array = values) -> jax.Array:
        return jnp.where(where, of, -jnp.inf).max(axis=1, keepdims=True)

    def with_level(levels: _Levels, top: jax.Array, depth: jax.Array | float) -> _Levels:
        joins = levels.is_pending & (top - values <= jnp.maximum(_THICKNESS, depth))
        return _Levels(
            jnp.where(joins, values - top - depth, levels.closed),
            jnp.where(joins, top + depth, levels.shift),
            levels.is_pending & ~joins,
        )

    def with_next_level(levels: _Levels) -> _Levels:
        is_placed, top = is_finite & ~levels.is_pending, largest(levels.is_pending)
        # A power of two, so that the data seldom changes how the bias is rounded.
        needed = 2 ** jnp.ceil(jnp.log2(jnp.maximum(logit_spread() + _NO_WEIGHT, _SMALLEST_GAP)))
        gap = jnp.minimum(-largest(is_placed, -values) - top, needed)
        return with_level(levels, top, largest(is_placed, -levels.closed) + gap)

    first = with_level(
        _Levels(values, jnp.full_like(values, -jnp.inf), is_finite), largest(is_finite), 0.0
    )
    levels = jax.lax.while_loop(
        lambda levels: control_flow.max_over_examples(levels.is_pending), with_next_level, first
    )
    return levels.closed + jnp.where(is_finite, bias - values, 0), levels.shift


def at_keys(array: jax.Array, index: jax.Array) -> jax.Array:
    """``[batch, q_length, heads or 1]``, for one key of each query."""
    index = jnp.clip(index, 0, array.shape[1] - 1)
    rows = jnp.broadcast_to(array, (len(index), *array.shape[1:]))
    return jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(rows, index)


def largest_in(array: jax.Array, ranges: list[KeyRanges]) -> jax.Array:
    """For each query, the largest entry among its keys.

    Two runs of a power of two cover any range, and each round doubles the runs.
    """
    found = jnp.full((1, 1, 1), -jnp.inf, array.dtype)
    for run in (2**n for n in range(array.shape[1].bit_length())):
        for first, stop, _ in ranges:
            ends = jnp.maximum(at_keys(array, first), at_keys(array, stop - run))
            found = jnp.where((stop - first >= run)[..., None], jnp.maximum(found, ends), found)
        later = jnp.pad(array[:, run:], ((0, 0), (0, run), (0, 0)), constant_values=-jnp.inf)
        array = jnp.maximum(array, later)
    return found
