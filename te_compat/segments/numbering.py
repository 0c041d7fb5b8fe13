"""Renumbering ids as 1, 2, 3 along each row with 0 at padding, and deriving positions."""

import functools
import operator

import numpy as np

from te_compat.segments.arrays import Array, columns, cumsum, namespace, previous, put, take
from te_compat.segments.faults import Fault, bad_rows
from te_compat.segments.ids import classify, sort_keys
from te_compat.segments.matching import match
from te_compat.segments.runs import Runs, find_runs


def renumber(
    sides: tuple[Array, ...],
    positions: tuple[Array, ...] | None,
    *,
    pad_id: int,
    limit: int | None,
    unpacked: bool,
) -> tuple[list[Array], list[Array]]:
    """The int32 ids and positions of each side. A traced bad row becomes all padding."""
    xp = namespace(*sides, *(positions or ()))
    runs = [find_runs(ids) for ids in classify(sides, pad_id)]
    numbers, counts = [side.number for side in runs], [side.count for side in runs]
    by_runs: Array = np.ones(len(sides[0]), bool)

    if positions is not None:
        # Striping a row over devices cuts each document into several runs. There the values
        # say which runs belong together, and their order is that of the documents.
        ranks, distinct = _ranks(runs)
        by_runs = functools.reduce(
            operator.and_,
            (
                (side.count == ids) | positions_in_order(side, at)
                for side, ids, at in zip(runs, distinct, positions, strict=True)
            ),
        )
        counts = [xp.where(by_runs, *both) for both in zip(counts, distinct, strict=True)]

    faults = []
    for side, count in zip(runs, counts, strict=True):
        faults += side._replace(count=count).faults(limit)
        if unpacked:
            faults.append(_not_unpacked(side, count, by_runs))
    if len(runs) == 2:
        numbers, crossing = _number_pairs(runs[0], runs[1], limit, by_runs)
        faults += crossing
    if positions is not None:
        numbers = [xp.where(by_runs[:, None], *both) for both in zip(numbers, ranks, strict=True)]

    good = ~bad_rows(faults)[:, None]
    numbers = [xp.where(good, number, 0) for number in numbers]
    if positions is not None:
        return numbers, [given.astype(np.int32) for given in positions]
    return numbers, [
        xp.where(number > 0, side.positions(), 0)
        for number, side in zip(numbers, runs, strict=True)
    ]


def positions_in_order(runs: Runs, positions: Array) -> Array:
    """The rows whose positions restart with each run, or count straight along the row.

    A reordered row that splits a document does neither: only one of the pieces starts at 0.
    The token in column 0 may continue a document from the row before, so it may start anywhere.
    """
    xp, real = namespace(runs.opens, positions), runs.ids.real
    column, positions = columns(positions), positions.astype(np.int32)
    restarts = ~(runs.opens & (column > 0) & (positions != 0)).any(axis=1)
    shift = positions - column
    straight = ~(real & (shift != take(shift, xp.argmax(real, axis=1)[:, None]))).any(axis=1)
    return restarts | straight


def _ranks(runs: list[Runs]) -> tuple[list[Array], list[Array]]:
    """For each side, every token's rank among the ids of all sides, and its distinct ids."""
    xp = namespace(*(side.number for side in runs))
    keys = xp.concatenate(sort_keys(*(side.ids for side in runs)), axis=1)
    real = xp.concatenate([side.ids.real for side in runs], axis=1)
    order = xp.lexsort((keys, ~real), axis=1).astype(np.int32)
    keys, real = take(keys, order), take(real, order)
    rank = cumsum((keys != previous(keys)) | (columns(keys) == 0))
    width = keys.shape[1]
    ranks = put(width, order, rank, where=real)
    sides = xp.split(ranks, [runs[0].number.shape[1]], axis=1)[: len(runs)]
    return sides, [put(width, side - 1, np.ones(1), where=side > 0).sum(axis=1) for side in sides]


def _number_pairs(
    q: Runs, kv: Runs, limit: int | None, rows: Array
) -> tuple[list[Array], list[Fault]]:
    """Give both documents of a pair one number. A document with no partner becomes padding."""
    xp = namespace(q.number, kv.number)
    matching = match(q, kv, limit)
    paired = matching.partner >= 0
    q_slots = xp.where(paired, cumsum(paired), 0)
    kv_slots = put(matching.kv_start.shape[1], matching.partner, q_slots, where=paired)
    numbers = [
        xp.where(side.ids.real, take(slots, side.number - 1), 0)
        for side, slots in ((q, q_slots), (kv, kv_slots))
    ]
    return numbers, matching.faults(rows)


def _not_unpacked(runs: Runs, count: Array, in_order: Array) -> Fault:
    left_padded = (count == 1) & ~runs.ids.real[:, 0] & in_order
    return Fault(
        (count > 1) | left_padded,
        lambda row: (
            ("left padding" if left_padded[row] else f"{count[row]} documents")
            + f"{runs.ids.side}, but layout='bshd' holds one right-padded document a row"
        ),
        "Use layout='thd', and a THD layout in TransformerEngine's layer.",
    )
