"""The packed kernel's slots: how many to use where a row has no limit, and what they cover."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.segments.arrays import Array
from te_compat._src.segments.spans import Spans

Result = TypeVar("Result")

# An unused slot costs 0.7 microseconds, and a token costs at least 2 nanoseconds for each head.
# So one slot for each 2,048 tokens x heads adds at most 17%, and far less with usual documents.
_TOKEN_HEADS_PER_SLOT = 2048
_USUAL_DOCUMENT = 128
_SHORTEST_DOCUMENT = 16
_FEWEST_SLOTS = 8
_FREE_SLOTS = 32
"""So many slots in a batch cost no measurable time."""


def sizes_on_offer(batch: int, slots: int, heads: int, expects_few: bool = False) -> list[int]:
    """One size for usual documents, and one for tiny ones if that is far larger. Blocks and
    branches are usually fewer than documents, and get a smaller size too.

    Each size is a kernel to compile, and a condition that the host must launch.
    """
    usual = min(slots * heads // _TOKEN_HEADS_PER_SLOT, slots // _USUAL_DOCUMENT)
    usual, tiny = max(usual, _FEWEST_SLOTS, _FREE_SLOTS // batch), slots // _SHORTEST_DOCUMENT
    if 4 * usual > slots:
        return []
    few = max(usual // 4, _FEWEST_SLOTS, _FREE_SLOTS // batch)
    return [few] * (expects_few and 2 * few <= usual) + [usual] + [tiny] * (tiny >= 8 * usual)


def with_fewest_slots(
    spans: Spans, heads: int, expects_few: bool, run: Callable[[Spans], Result]
) -> Result:
    """``run(spans)``, with the spans cut to the smallest size that holds all their documents."""
    batch, slots = spans.q_length.shape
    needed = jnp.where(spans.q_length > 0, jnp.arange(1, slots + 1)[None], 0).max()

    def first_that_fits(sizes: list[int]) -> Result:
        if not sizes:
            return run(spans)
        # In a CUDA graph each branch of a switch takes time, even if it is not taken. Nested
        # conditions spare the usual case that.
        size, *larger = sizes
        return lax.cond(
            needed <= size, lambda: run(spans.with_slots(size)), lambda: first_that_fits(larger)
        )

    return first_that_fits(sizes_on_offer(batch, slots, heads, expects_few))


def covered(start: Array, length: Array, tokens: int) -> jax.Array:
    """``bool[batch, tokens]``: the tokens that lie in a document."""
    return _last_ends(start, length, tokens) > jnp.arange(tokens)[None]


def document_ends(start: Array, length: Array, tokens: int) -> jax.Array:
    """``int32[batch, tokens]``: where each token's document ends, and 0 at padding."""
    ends = _last_ends(start, length, tokens)
    return jnp.where(ends > jnp.arange(tokens)[None], ends, 0)


def _last_ends(start: Array, length: Array, tokens: int) -> jax.Array:
    """For each token, the end of the last document that starts at or before it.

    The rows are indexed explicitly, because JAX 0.4 crashes on a scatter under vmap inside a
    partitioned call.
    """
    row, ends = jnp.arange(len(start))[:, None], jnp.zeros((len(start), tokens), jnp.int32)
    ends = ends.at[row, start].max(jnp.where(length > 0, start + length, 0), mode="drop")
    return jax.lax.cummax(ends, axis=1)
