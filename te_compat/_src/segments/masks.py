"""Reading documents out of a dense mask, and proving that they say all that the mask says."""

import numpy as np

from te_compat._src.segments.arrays import Array, columns, cummax, cumsum, namespace, previous
from te_compat._src.segments.bad_rows import Fault
from te_compat._src.segments.ids import classify
from te_compat._src.segments.runs import find_runs


def documents(
    allowed: Array, left: int | None, right: int | None, bottom_right: bool, limit: int | None
) -> tuple[tuple[Array, Array], Fault]:
    """The ``(q_ids, kv_ids)`` for ``bool[batch, q, kv]``, and the rows that have none.

    `left`, `right` and `bottom_right` give the band around the diagonal that applies besides the
    mask. Rows that have no ids, or more than `limit` documents, become all padding.
    """

    def band(ahead: Array) -> Array:
        return (left is None or ahead >= -left) & (right is None or ahead <= right)

    xp, length = namespace(allowed), allowed.shape[2]
    key = xp.arange(length, dtype=np.int32)[None, None]
    if not bottom_right:  # That diagonal is the row's, and does not depend on the documents.
        allowed = allowed & band(key - columns(allowed)[..., None])
    first = xp.where(allowed, key, length).min(axis=2)
    stop = xp.where(allowed, key + 1, 0).max(axis=2)
    # A query that shares no key with the one before it opens a document.
    q_ids = xp.where(stop > 0, cumsum((stop > 0) & (first >= previous(stop))), 0)
    kv_ids = xp.where(allowed, q_ids[..., None], 0).max(axis=1)

    # Seen from the row's end, bottom-right alignment is top-left.
    step = -1 if bottom_right else 1
    q, kv = (find_runs(side) for side in classify((q_ids[:, ::step], kv_ids[:, ::step]), 0))
    inside = step * (kv.positions()[:, None, ::step] - q.positions()[:, ::step, None])

    same = (q_ids[..., None] == kv_ids[:, None]) & (q_ids[..., None] > 0)
    meant = allowed & band(inside) if bottom_right else allowed
    differs = (meant != (same & band(inside))) | (allowed & ~same)
    scattered = (kv.count != q.count) | ((kv_ids > 0) & (kv_ids < cummax(kv_ids))).any(axis=1)
    bad = differs.any(axis=(1, 2)) | scattered | (q.count > (limit or q_ids.shape[1]))
    fault = Fault(
        bad,
        lambda _: (
            "its dense mask is more than padding and a few documents, and is too large for the "
            "layer to compile a second kernel that takes any mask"
        ),
        "Pass segment ids, with causality in attn_mask_type and a window in window_size; or call "
        "fused_attention with this mask.",
    )
    return (xp.where(bad[:, None], 0, q_ids), xp.where(bad[:, None], 0, kv_ids)), fault
