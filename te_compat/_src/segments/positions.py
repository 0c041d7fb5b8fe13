"""What positions say about the order of a row's tokens."""

import numpy as np

from te_compat._src.segments.arrays import (
    Array,
    columns,
    last_before,
    namespace,
    on_host,
    previous,
    take,
)
from te_compat._src.segments.bad_rows import RowFault
from te_compat._src.segments.holes import repeats_last_id
from te_compat._src.segments.runs import Runs


def in_order(runs: Runs, positions: Array, *, with_holes: bool = True) -> Array:
    """The rows whose positions restart with each run, count straight along the row, or skip holes.

    A reordered row that splits a document does neither: only one of the pieces starts at the
    first position, which is 0 or 1. The token in column 0 may continue a document from the row
    before, so it may start anywhere.
    """
    xp, real = namespace(runs.opens, positions), runs.ids.real
    column, positions = columns(positions), positions.astype(np.int32)
    first = xp.where((real & (positions == 0)).any(axis=1), 0, 1)[:, None]
    restarts = ~(runs.opens & (column > 0) & (positions != first)).any(axis=1)
    shift = positions - column
    straight = ~(real & (shift != take(shift, xp.argmax(real, axis=1)[:, None]))).any(axis=1)
    plain = restarts | straight
    return plain | _skip_holes(runs, positions, first) if with_holes else plain


def _skip_holes(runs: Runs, positions: Array, first: Array) -> Array:
    """The rows whose positions count the real tokens of each document, with padding inside one.

    Reordering a short document gives that too. But then each piece is one token, or the second
    starts after a whole number of chunks.
    """
    xp, real, before = namespace(runs.opens, positions), runs.ids.real, last_before(runs.ids.real)
    goes_on = repeats_last_id(runs.ids)
    wanted = xp.where(goes_on, take(positions, before) + 1, first)
    counts = ~(real & (before >= 0) & (positions != wanted)).any(axis=1)
    resumes = xp.maximum(xp.argmax(goes_on & runs.opens, axis=1), 1)
    return counts & (2 * real.shape[1] % resumes != 0) & (goes_on & ~runs.opens).any(axis=1)


def reordered(runs: Runs, positions: Array, repeats: Array) -> RowFault:
    """For calls without context parallelism: rows in which a reordering has split a document.

    `repeats` flags the rows in which an id forms several runs.
    """
    # A hole makes a bad row too. Telling the two apart only chooses the message, and traced rows
    # get none, so they are spared that scan.
    return RowFault(
        repeats & ~in_order(runs, positions, with_holes=on_host(positions, repeats)),
        lambda _: "its positions show that it was reordered for context parallelism",
        "Pass context_parallel, or q, k, v and the ids in their original order.",
    )


def misordered(runs: Runs, positions: Array, repeats: Array) -> RowFault:
    """For calls with context parallelism: rows that are still out of order once restored."""
    positions = positions.astype(np.int32)
    jumps = runs.ids.real & ~runs.opens & (positions != previous(positions) + 1)
    return RowFault(
        jumps.any(axis=1) | reordered(runs, positions, repeats).rows,
        lambda _: "its positions show that it is not in the order that context_parallel takes",
        "Count positions along each document first, and then pass ids and positions through "
        "context_parallel.reorder. If TransformerEngine reordered them, give ContextParallel the "
        "same size, layout and stripe_size.",
    )
