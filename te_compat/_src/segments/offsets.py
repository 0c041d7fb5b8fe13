"""Queries that stand among the keys, from `query_offset` on, as they do in a cache."""

import numpy as np

from te_compat._src.segments.arrays import Array, namespace, take
from te_compat._src.segments.bad_rows import RowFault
from te_compat._src.segments.spans import Documents, Sizes, Spans


def outside_the_keys(offset: Array, sizes: Sizes, real_queries: Array | None) -> RowFault:
    """Both arrays are ``int32[batch]``. Queries that are padding may lie anywhere."""
    queries = np.full(len(offset), sizes.q_length, np.int32)
    count = queries if real_queries is None else real_queries
    return RowFault(
        ((offset < 0) | (offset > sizes.kv_length - count)) & (count > 0),
        lambda row: (
            f"query_offset={offset[row]} puts its {count[row]} queries outside the "
            f"{sizes.kv_length} keys"
        ),
        "Give the index of the first query among the keys, and write its key into the cache first. "
        "If the last queries are padding, pass query_seq_lengths.",
    )


def place_queries(of_keys: Documents, offset: Array, q_length: int) -> Documents:
    """Give each query the document of the key at its own index. `offset` is ``[batch, 1]``."""
    spans = of_keys.spans
    xp = namespace(*spans, offset)
    start, end = (
        xp.clip(index - offset, 0, q_length)
        for index in (spans.kv_start, spans.kv_start + spans.kv_length)
    )
    spans = Spans(start, end - start, spans.kv_start, spans.kv_length).only(end > start)
    if spans.slots > q_length:  # The queries lie in neighbouring documents, at most one each.
        first = xp.argmax(spans.q_length > 0, axis=1).astype(np.int32)[:, None]
        slot = first + xp.arange(q_length, dtype=np.int32)[None]
        spans = Spans._make(take(field, slot) for field in spans).only(slot < spans.slots)
    return Documents(spans, None if of_keys.bad_tokens is None else of_keys.bad_tokens - offset)


def within_reach(spans: Spans, offset: Array, left: int | None, right: int | None) -> Spans:
    """Each document's keys, from `left` before its first query to `right` after its last."""
    xp, first = namespace(*spans, offset), offset + spans.q_start
    start, end = spans.kv_start, spans.kv_start + spans.kv_length
    start = start if left is None else xp.maximum(start, first - left)
    end = end if right is None else xp.minimum(end, first + spans.q_length + right)
    return spans._replace(kv_start=start, kv_length=end - start).only(spans.q_length > 0)
