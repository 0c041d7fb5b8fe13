"""Holes: padding between two runs of one id, which are one document.

The kernel takes a document as one stretch of tokens, so a hole needs a mask. Whether traced ids
have one is known only at run time, and a route for that would slow every call. There it is a fault.
"""

from te_compat._src.segments.arrays import Array, columns, last_before, previous, take
from te_compat._src.segments.bad_rows import RowFault
from te_compat._src.segments.ids import Ids
from te_compat._src.segments.runs import Runs


def fault(runs: Runs) -> RowFault:
    return _fault(runs, runs.opens & repeats_last_id(runs.ids))


def fault_from_extents(runs: Runs, start: Array, length: Array) -> RowFault:
    """The same without a scan along the row: neighbouring runs with one id have a hole between."""
    ids = take(runs.ids.values, start)
    return _fault(runs, (ids == previous(ids)) & (columns(ids) > 0) & (length > 0))


def repeats_last_id(ids: Ids) -> Array:
    """The real tokens that have the id of the last real token before them."""
    before = last_before(ids.real)
    return ids.real & (before >= 0) & (take(ids.values, before) == ids.values)


def _fault(runs: Runs, follows_a_hole: Array) -> RowFault:
    return RowFault(
        follows_a_hole.any(axis=1),
        lambda _: f"padding inside a document{runs.ids.side}",
        "Give that padding the document's id, and hide it with mask=real[:, None, None, :]. If "
        "these are two documents, give them different ids.",
    )


def find(ids: Ids) -> Array:
    """The tokens that lie in a hole, for concrete ids."""
    before = last_before(ids.real)
    from_the_end = last_before(ids.real[:, ::-1])[:, ::-1]
    after = ids.real.shape[1] - 1 - from_the_end
    is_between = ~ids.real & (before >= 0) & (from_the_end >= 0)
    return is_between & (take(ids.values, before) == take(ids.values, after))
