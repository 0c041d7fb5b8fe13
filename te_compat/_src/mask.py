"""What a query sees, as one value. Both implementations, and every polyfill, take this."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.segments.arrays import (
    Array,
    columns,
    cummax,
    materialized,
    namespace,
    put,
    take,
)
from te_compat._src.segments.spans import Sizes, Spans, whole_rows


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


class KeyRanges(NamedTuple):
    """``int32[batch, q_length]``. The range is empty for a query that sees no key."""

    first: jax.Array
    stop: jax.Array
    """One past the last key."""


class Visibility(NamedTuple):
    pairs: jax.Array
    """``bool[batch or 1, heads or 1, q_length, kv_length]``: the keys that each query sees."""
    queries: jax.Array
    """``bool[batch or 1, heads or 1, q_length]``: the queries that see any."""


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["spans", "dense", "bad_tokens"],
    meta_fields=["band", "is_right_padded", "has_limit"],
)
@dataclass(frozen=True)
class Mask:
    """A query sees a key if the spans, the band and the dense mask all allow it."""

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
        """The keys that the spans and the band allow."""
        spans, band = jax.tree.map(jnp.asarray, self.spans_for(sizes)), self.band
        starts = spans.q_start
        slot = cummax(put(sizes.q_length, starts, columns(starts), where=spans.q_length > 0))
        own = Spans._make(take(field, slot) for field in spans)
        position, first = columns(slot) - own.q_start, jnp.asarray(own.kv_start)
        diagonal = first + position + (own.kv_length - own.q_length if band.bottom_right else 0)
        stop = jnp.where((position >= 0) & (position < own.q_length), first + own.kv_length, 0)
        return KeyRanges(
            first if band.left is None else jnp.maximum(first, diagonal - band.left),
            stop if band.right is None else jnp.minimum(stop, diagonal + band.right + 1),
        )

    def visibility(self, sizes: Sizes) -> Visibility:
        """All of the mask, written out. This takes memory for each pair of query and key."""
        first, stop = (materialized(x)[:, None] for x in self.key_ranges(sizes._replace(batch=1)))
        keys = jnp.arange(sizes.kv_length, dtype=jnp.int32)[None, None, None]
        pairs = (first[..., None] <= keys) & (keys < stop[..., None])
        if self.dense is None:
            return Visibility(pairs, first < stop)
        pairs &= self.dense
        return Visibility(pairs, pairs.any(axis=3))
