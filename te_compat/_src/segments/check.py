"""`check_segments`: the bad-row rules for data loaders, in NumPy alone."""

import warnings

from te_compat._src import scalars
from te_compat._src.segments import holes
from te_compat._src.segments.arrays import Array, on_host
from te_compat._src.segments.bad_rows import find_bad_rows
from te_compat._src.segments.ids import classify, read_sides
from te_compat._src.segments.matching import match
from te_compat._src.segments.runs import find_runs
from te_compat._src.segments.types import IdsLike
from te_compat.errors import ArgumentTypeError


def check_segments(
    segment_ids: IdsLike, *, max_segments_per_seq: int | None = None, pad_id: int | None = None
) -> int:
    """Check a batch of segment ids on the host, without importing JAX.

    Args:
        segment_ids: ``[batch, length]`` ids, or a ``(q_ids, kv_ids)`` tuple for cross-attention.
            A document is a run of equal ids.
        max_segments_per_seq: The most documents that a row may hold, on each side.
        pad_id: As for `fused_attention`.

    Returns:
        The most documents in any row: the tightest ``max_segments_per_seq`` for this batch, or 0
        if it is all padding.

    Warns:
        UserWarning: The ids are legal, but look like positions.

    Raises:
        SegmentError: A row is bad, or would be under ``jax.jit``: it has an id outside int32, or
            padding inside a document.
    """
    limit = scalars.segment_limit(max_segments_per_seq)
    pad_id = scalars.pad_id(pad_id)
    sides = read_sides("segment_ids", segment_ids)
    if not on_host(*sides):
        raise ArgumentTypeError(
            "check_segments needs ids that this host can read. Call it in the data loader, "
            "outside jit; inside, fused_attention marks bad rows with NaN."
        )
    runs = [find_runs(ids) for ids in classify(sides, pad_id, for_jit=True)]
    faults = [fault for side in runs for fault in (holes.fault(side), *side.faults(limit))]
    if len(runs) == 2:
        faults += match(runs[0], runs[1], limit).faults()
    if any(map(_look_like_positions, sides)):
        warnings.warn(
            "These ids count up from token to token, so each token is a document of its own. If "
            "they are positions, convert them with to_segment_ids(positions=...).",
            stacklevel=2,
        )
    find_bad_rows(faults)
    return max(int(side.documents.max()) for side in runs)


def _look_like_positions(ids: Array) -> bool:
    if ids.dtype == bool or ids.shape[1] < 3:
        return False
    counts_on, restarts = ids[:, 1:] == ids[:, :-1] + 1, ids[:, 1:] <= 0
    is_mostly_counting = (counts_on | restarts).all() and 2 * counts_on.sum() > counts_on.size
    return bool(is_mostly_counting and (ids == 0).any())
