"""Reading documents out of a dense mask, and proving that they say all that the mask says."""

from typing import NamedTuple

import numpy as np

from te_compat._src.context_parallel.orders import Order
from te_compat._src.mask import Band
from te_compat._src.segments.arrays import Array, columns, cummax, cumsum, namespace, previous
from te_compat._src.segments.ids import classify
from te_compat._src.segments.runs import find_runs
from te_compat._src.segments.spans import RowLengths


class Found(NamedTuple):
    ids: tuple[Array, Array]
    """Of the queries and of the keys."""
    failed: Array
    """``bool[batch]``: the rows that have no such ids."""


def ends(allowed: Array, order: Order | None = None) -> RowLengths:
    """One past the last query and key in use, for ``bool[batch, heads, q, kv]`` in this order."""
    xp, used = namespace(allowed), [allowed.any(axis=(1, 3)), allowed.any(axis=(1, 2))]
    used = order.restore_sides(used) if order else used
    return RowLengths(*(xp.where(side, columns(side) + 1, 0).max(axis=1) for side in used))


def documents(
    allowed: Array, of_row: Band, of_document: Band, ends: RowLengths, limit: int | None
) -> Found:
    """The ids for ``bool[batch, q, kv]``, such that the band `of_document` shows just the keys that
    the mask and the band `of_row` show.

    If `ends` are given, the diagonals go through the last query and key. Rows that have no such
    ids, or more than `limit` documents, become all padding.
    """
    xp, length = namespace(allowed), allowed.shape[2]
    key = xp.arange(length, dtype=np.int32)[None, None]
    ahead, bottom_right = key - columns(allowed)[..., None], ends.are_given
    if ends.query is not None and ends.key is not None:
        ahead = ahead + (ends.query - ends.key)[:, None, None]
    meant = allowed & of_row.holds(ahead)
    allowed = allowed if bottom_right else meant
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
    differs = meant != (same & of_document.holds(inside))
    scattered = (kv.documents != q.documents) | ((kv_ids > 0) & (kv_ids < cummax(kv_ids))).any(
        axis=1
    )
    bad = differs.any(axis=(1, 2)) | scattered | (q.documents > (limit or q_ids.shape[1]))
    return Found((xp.where(bad[:, None], 0, q_ids), xp.where(bad[:, None], 0, kv_ids)), bad)
