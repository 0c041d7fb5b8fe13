"""What a query sees, as one value. Both implementations, and every polyfill, take this."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.segments.arrays import Array, columns, materialized, namespace, take
from te_compat._src.segments.spans import Sizes, Spans, slot_of_tokens, whole_rows
from te_compat._src.segments.structure import Structure, at_tokens


@dataclass(frozen=True)
class Band:
    """A query sees the keys of its document from `left` before its diagonal to `right` after it.

    None is no bound. So causal attention is ``right == 0``, however the caller asked for it.
    """

    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    """The diagonal ends at a document's last key. False wherever that makes no difference."""
    aligned: bool = False
    """Every document is known to have as many keys as queries, as in self-attention."""
    is_likely_aligned: bool = False
    """That is not known, only because the documents came in a descriptor's two traced sides."""
    is_shifted: bool = False
    """The diagonal lies where the mask's `query_offset` says, which may be in neither corner."""

    @property
    def causal(self) -> bool:
        return self.right == 0

    @property
    def has_window(self) -> bool:
        """Whether there is any bound but that of causality."""
        return self.left is not None or bool(self.right)

    @property
    def may_see_no_key(self) -> bool:
        """Whether the window or the alignment can leave a document's query without any key."""
        return not self.aligned and (self.bottom_right or self.has_window)

    def holds(self, ahead: Array) -> Array | bool:
        """Whether a key that lies so far ahead of the diagonal is in the band."""
        left, right = self.left, self.right
        return (left is None or ahead >= -left) & (right is None or ahead <= right)


class KeyRanges(NamedTuple):
    """``int32[batch, q_length]``. The range is empty for a query that sees no key."""

    first: jax.Array
    stop: jax.Array
    """One past the last key."""
    gap: "KeyRanges | None" = None
    """The keys of other branches, which are left out. A gap never reaches the end of its range."""

    @classmethod
    def around(cls, pairs: jax.Array) -> "KeyRanges":
        """From the first key to the last that ``bool[batch, heads, q, kv]`` keeps for any head."""
        keys = jnp.arange(pairs.shape[3], dtype=jnp.int32)
        first = jnp.where(pairs, keys, len(keys)).min(axis=(1, 3))
        return cls(first, jnp.where(pairs, keys + 1, 0).max(axis=(1, 3)))

    def holds(self, keys: jax.Array) -> jax.Array:
        """`keys` has a last axis more than the ranges, and broadcasts against them."""
        inside = (self.first[..., None] <= keys) & (keys < self.stop[..., None])
        return inside if self.gap is None else inside & ~self.gap.holds(keys)

    def without_gap(self) -> "list[KeyRanges]":
        """The same keys, as plain ranges."""
        if self.gap is None:
            return [self]
        before = KeyRanges(self.first, jnp.minimum(self.stop, self.gap.first))
        return [before, KeyRanges(jnp.maximum(self.first, self.gap.stop), self.stop)]


class Visibility(NamedTuple):
    pairs: jax.Array
    """``bool[batch or 1, heads or 1, q_length, kv_length]``: the keys that each query sees."""
    queries: jax.Array
    """``bool[batch or 1, heads or 1, q_length]``: the queries that see any."""


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["spans", "dense", "bad_tokens", "structure", "query_offset"],
    meta_fields=["band", "is_right_padded", "has_limit"],
)
@dataclass(frozen=True)
class Mask:
    """A query sees a key if the spans, the band and the dense mask all allow it. A block widens
    the band, and branches hide each other."""

    band: Band
    spans: Spans | None = None
    """None if one document fills each row."""
    dense: jax.Array | None = None
    """Bools that broadcast to ``[batch, heads, q_length, kv_length]``, with all four axes."""
    bad_tokens: Array | None = None
    """As in `Documents`. These queries see no key. Only a plan that `marks_bad_rows` gets them."""
    is_right_padded: bool = False
    """Each row is known to hold one document, which starts at its first token."""
    has_limit: bool = True
    """There are about as many slots as documents. Without a limit there is one for each token."""
    structure: Structure = field(default_factory=Structure)
    query_offset: Array | None = None
    """``int32[batch, 1]``: the index of the first query among the keys, if the caller gave it."""

    @property
    def has_structure(self) -> bool:
        return any(runs is not None for runs in self.structure)

    @property
    def has_neighbouring_queries(self) -> bool:
        """Whether each query's range of keys is known to lie one key on from that before it, or at
        the edge of a document."""
        is_one_document = self.spans is None or self.spans.slots == 1
        return not self.has_structure and (is_one_document or self.query_offset is not None)

    def spans_for(self, sizes: Sizes) -> Spans:
        """The spans, even if one document fills each row."""
        return self.spans or whole_rows(sizes)

    def trimmed_spans(self, sizes: Sizes) -> Spans:
        """The same without the queries that see no key, which leaves each diagonal where it was."""
        spans, band = self.spans_for(sizes), self.band
        reach = band.right if band.bottom_right else band.left
        if band.aligned or reach is None:
            return spans
        xp = namespace(spans.q_length, spans.kv_length)
        queries = xp.minimum(spans.q_length, spans.kv_length + reach)
        start = spans.q_start + (spans.q_length - queries if band.bottom_right else 0)
        return spans._replace(q_start=start, q_length=queries)

    def key_ranges(self, sizes: Sizes) -> KeyRanges:
        """The keys that all but the dense mask allow."""
        spans, band = jax.tree.map(jnp.asarray, self.spans_for(sizes)), self.band
        slot = slot_of_tokens(spans.q_start, spans.q_length, sizes.q_length)
        own = Spans._make(take(array, slot) for array in spans)
        position, start = columns(slot) - own.q_start, jnp.asarray(own.kv_start)
        diagonal = start + position + (own.kv_length - own.q_length if band.bottom_right else 0)
        if band.is_shifted and self.query_offset is not None:
            diagonal = jnp.asarray(self.query_offset) + columns(slot)
        end = jnp.where((position >= 0) & (position < own.q_length), start + own.kv_length, 0)
        first = start if band.left is None else diagonal - band.left
        stop = end if band.right is None else diagonal + band.right + 1
        blocks, branches, gap = self.structure.blocks, self.structure.branches, None
        if branches is not None:
            branch, _, prefix_stop = map(
                jnp.asarray, at_tokens(branches, sizes.kv_length, diagonal)
            )
            gap = KeyRanges(prefix_stop, branch)
            if band.left is not None:  # The window goes on in the prefix.
                first = jnp.where(first < branch, first - (branch - prefix_stop), first)
        if blocks is not None:
            block, length = at_tokens(blocks, sizes.kv_length, diagonal)
            inside = (block <= diagonal) & (diagonal < block + length)
            first = jnp.where(inside, jnp.minimum(first, block), first)
            stop = jnp.where(inside, block + length, stop)
        first = start if band.left is None else jnp.maximum(start, first)
        stop = end if band.right is None else jnp.minimum(end, stop)
        if gap is not None:  # Lengths can end the keys before a query's own branch.
            stop = jnp.where(stop <= gap.stop, jnp.minimum(stop, gap.first), stop)
        return KeyRanges(first, stop, gap)

    def visibility(self, sizes: Sizes) -> Visibility:
        """All of the mask, written out. This takes memory for each pair of query and key."""
        ranges = self.key_ranges(sizes._replace(batch=1))
        ranges = jax.tree.map(lambda x: materialized(x)[:, None], ranges)
        pairs = ranges.holds(jnp.arange(sizes.kv_length, dtype=jnp.int32)[None, None, None])
        if self.dense is None:
            return Visibility(pairs, ranges.first < ranges.stop)
        pairs &= self.dense
        return Visibility(pairs, pairs.any(axis=3))
