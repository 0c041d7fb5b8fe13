"""A bias over keys, moved to where float32 is precise. No softmax changes.

Arrays are ``[batch or 1, kv_length, heads or 1]``. The largest value of a row moves to zero. Values
far below it, such as -1e9 on padding, would swallow the logits of a query that sees no others. So
each wide gap between two values is narrowed, until it just suffices to leave the lower no weight.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from te_compat._src.jax_ext import control_flow
from te_compat._src.mask import KeyRanges
from te_compat._src.xla.tiles import take

_PRECISE = 2.0**13
"""Up to this size, float32 rounds a logit by less than 16 bits round its weight."""
_NO_WEIGHT = 128
_SMALLEST_GAP = 1024


def closed_up(
    bias: jax.Array, logit_spread: Callable[[], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The new bias, and what it lacks of the old one. That shift is larger where the bias is.

    Inside ``shard_map``, the bias must vary as `logit_spread` does.
    """
    given = jax.lax.stop_gradient(bias)
    is_finite, lowest = jnp.isfinite(given), jnp.finfo(given.dtype).min
    top = jnp.where(is_finite, given, lowest).max(axis=1, keepdims=True)
    values = jnp.where(is_finite, given, top)

    def with_narrow_gaps() -> tuple[jax.Array, jax.Array]:
        # A power of two, so that the data seldom changes how the bias is rounded.
        gap = 2 ** jnp.ceil(jnp.log2(jnp.maximum(logit_spread() + _NO_WEIGHT, _SMALLEST_GAP)))
        return _with_gaps_of(gap, values)

    closed, shift = jax.lax.cond(
        control_flow.max_over_examples(top - values > _PRECISE),
        with_narrow_gaps,
        lambda: (values - top, jnp.broadcast_to(top, values.shape)),
    )
    new = jnp.where(is_finite, closed + (bias - given), given)
    return new, jnp.where(is_finite, shift, -jnp.inf)


def _with_gaps_of(gap: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The values between two wide gaps are a level, which moves as a whole."""

    def previous(array: jax.Array) -> jax.Array:
        return jnp.pad(array[:, :-1], ((0, 0), (1, 0), (0, 0)))

    keys = jax.lax.broadcasted_iota(jnp.int32, values.shape, 1)
    depth, order = jax.lax.sort_key_val(-values, keys, dimension=1)
    opens = (keys > 0) & (depth - previous(depth) > gap)
    of_level = jax.lax.cummax(jnp.where(opens | (keys == 0), depth, -jnp.inf), axis=1)
    within = depth - of_level
    new = jnp.cumsum(jnp.where(opens, previous(within) + gap, 0), axis=1)
    _, closed, shift = jax.lax.sort((order, -within - new, new - of_level), dimension=1)
    return closed, shift


def at_keys(array: jax.Array, index: jax.Array) -> jax.Array:
    """``[batch, q_length, heads or 1]``, for one key of each query."""
    index = jnp.clip(index, 0, array.shape[1] - 1)
    rows = jnp.broadcast_to(array, (len(index), *array.shape[1:]))
    return take(rows, index)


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
