"""`check_segments`: the bad-row rules for data loaders, in NumPy alone."""

import warnings
from typing import Any

import numpy as np

from te_compat._src.arguments import scalars
from te_compat._src.segments.arrays import on_host
from te_compat._src.segments.bad_rows import find_bad_rows
from te_compat._src.segments.ids import classify, read_sides
from te_compat._src.segments.matching import match
from te_compat._src.segments.runs import find_runs
from te_compat.errors import ArgumentTypeError


def check_segments(
    segment_ids: Any, *, max_segments_per_seq: int | None = None, pad_id: int = 0
) -> int:
    """Check a batch of segment ids on the host, without importing JAX.

    Args:
        segment_ids: ``[batch, length]`` ids, or a ``(q_ids, kv_ids)`` tuple for cross-attention.
            A document is a run of equal ids.
        max_segments_per_seq: The most documents that a row may hold, on each side.
        pad_id: The id of padding. Negative ids are always padding.

    Returns:
        The most documents in any row: the tightest ``max_segments_per_seq`` for this batch, or 0
        if it is all padding.

    Warns:
        UserWarning: The ids are legal, but look like positions, or like ids counted from 0.

    Raises:
        SegmentError: A row is bad, or has an id outside int32, which ``jax.jit`` would truncate.
    """
    limit = scalars.segment_limit(max_segments_per_seq)
    pad_id = scalars.integer("pad_id", pad_id)
    sides = read_sides("segment_ids", segment_ids)
    if not on_host(*sides):
        raise ArgumentTypeError(
            "check_segments needs ids that this host can read. Call it in the data loader, "
            "outside jit; inside, fused_attention marks bad rows with NaN."
        )
    runs = [find_runs(ids) for ids in classify(sides, pad_id, for_jit=True)]
    faults = [fault for side in runs for fault in side.faults(limit)]
    if len(runs) == 2:
        faults += match(runs[0], runs[1], limit).faults()
    for side in sides:
        if suspicion := _suspicion(side, pad_id):
            warnings.warn(suspicion, stacklevel=2)
    find_bad_rows(faults)
    return max(int(side.count.max()) for side in runs)


def _suspicion(ids: np.ndarray, pad_id: int) -> str | None:
    """Legal ids that were probably meant otherwise."""
    if ids.dtype == bool or ids.shape[1] < 3:
        return None
    before, after = ids[:, :-1], ids[:, 1:]
    counts_on, restarts = after == before + 1, after <= 0
    if (counts_on | restarts).all() and 2 * counts_on.sum() > counts_on.size and (ids == 0).any():
        return (
            "These ids count up from token to token, so each token is a document of its own. If "
            "they are positions, convert them with to_segment_ids(positions=...)."
        )
    climbs_from_zero = (ids[:, 0] == 0).all() and (counts_on | (after == before)).all()
    if pad_id == 0 and climbs_from_zero and ids.max() >= 2:
        return (
            "Every row starts with the id 0, which is padding, and none ends with padding. If "
            "documents are numbered from 0, pass pad_id=-1."
        )
    return None
