"""Renumbering ids as 1, 2, 3 along each row with 0 at padding, and deriving positions."""

import functools
import operator
from typing import NamedTuple

import numpy as np

from te_compat._src.segments import holes, tags
from te_compat._src.segments.arrays import (
    Array,
    columns,
    cumsum,
    joined,
    namespace,
    on_host,
    previous,
    put,
    take,
)
from te_compat._src.segments.bad_rows import RowFault, find_bad_rows
from te_compat._src.segments.ids import classify, sort_keys
from te_compat._src.segments.matching import has_repeats, match
from te_compat._src.segments.positions import in_order, misordered
from te_compat._src.segments.runs import Runs, find_runs, slots_for


class Numbering(NamedTuple):
    ids: list[Array]
    """int32, for each side. A bad row is all padding."""
    positions: list[Array]
    """int32, for each side. Those of a bad row hold a tag."""
    bad_rows: Array


def renumber(
    sides: tuple[Array, ...],
    positions: tuple[Array, ...] | None,
    *,
    pad_id: int | None,
    limit: int | None,
    unpacked: bool,
    is_restored: bool,
) -> Numbering:
    """With `is_restored`, the arguments were in context parallelism's order and are put back."""
    xp = namespace(*sides, *(positions or ()))
    runs = [find_runs(ids) for ids in classify(sides, pad_id)]
    numbers, counts = [side.number for side in runs], [side.documents for side in runs]
    by_runs: Array = np.ones(len(sides[0]), bool)

    faults, ranks = [], None
    if positions is not None and is_restored:
        for side, at in zip(runs, positions, strict=True):
            extents = side.extents(slots_for(side.documents, side.number.shape[1], limit))
            faults.append(misordered(side, at, has_repeats(side, *extents)))
    elif positions is not None:
        # Striping a row over devices cuts each document into several runs. There the values
        # say which runs belong together, and their order is that of the documents.
        ranks, distinct = _ranks(runs)
        by_runs = functools.reduce(
            operator.and_,
            (
                (side.documents == ids) | in_order(side, at)
                for side, ids, at in zip(runs, distinct, positions, strict=True)
            ),
        )
        counts = [xp.where(by_runs, *both) for both in zip(counts, distinct, strict=True)]

    for side, count in zip(runs, counts, strict=True):
        hole = holes.fault(side)
        # Reordering puts a row's padding between the pieces of its documents.
        faults.append(hole._replace(rows=hole.rows & by_runs))
        faults += side._replace(documents=count).faults(limit)
        if unpacked:
            faults.append(_not_unpacked(side, count, by_runs))
    if len(runs) == 2:
        numbers, crossing = _number_pairs(runs[0], runs[1], limit, by_runs)
        faults += crossing
    if ranks is not None:
        numbers = [xp.where(by_runs[:, None], *both) for both in zip(numbers, ranks, strict=True)]

    bad = find_bad_rows(faults)
    good = ~bad[:, None]
    numbers = [xp.where(good, number, 0) for number in numbers]
    if positions is not None:
        places = [given.astype(np.int32) for given in positions]
    else:
        places = [
            xp.where(number > 0, side.positions(), 0)
            for number, side in zip(numbers, runs, strict=True)
        ]
    if not on_host(good):
        places = [
            xp.where(~good & _marked_tokens(side), tags.BAD_ROW, place)
            for place, side in zip(places, runs, strict=True)
        ]
    return Numbering(numbers, places, bad)


def _marked_tokens(runs: Runs) -> Array:
    """The tokens that say that a row is bad: its real ones, or all if it has none."""
    return runs.may_be_real() | (runs.documents == 0)[:, None]


def _ranks(runs: list[Runs]) -> tuple[list[Array], list[Array]]:
    """For each side, every token's rank among the ids of all sides, and its distinct ids."""
    xp = namespace(*(side.number for side in runs))
    keys = joined(*sort_keys(*(side.ids for side in runs)))
    real = joined(*(side.ids.real for side in runs))
    order = xp.lexsort((keys, ~real), axis=1).astype(np.int32)
    keys, real = take(keys, order), take(real, order)
    is_new, q_length = (keys != previous(keys)) | (columns(keys) == 0), runs[0].number.shape[1]
    ranks = put(keys.shape[1], order, cumsum(is_new), where=real)
    # The sort is stable, so each id's queries stand together, and then its keys.
    is_key = order >= q_length
    is_first = real & (is_new | (is_key != previous(is_key)))
    distinct = [(is_first & side).sum(axis=1) for side in (~is_key, is_key)[: len(runs)]]
    return xp.split(ranks, [q_length], axis=1)[: len(runs)], distinct


def _number_pairs(
    q: Runs, kv: Runs, limit: int | None, rows: Array
) -> tuple[list[Array], list[RowFault]]:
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


def _not_unpacked(runs: Runs, count: Array, by_runs: Array) -> RowFault:
    left_padded = (count == 1) & ~runs.ids.real[:, 0] & by_runs
    return RowFault(
        (count > 1) | left_padded,
        lambda row: (
            ("left padding" if left_padded[row] else f"{count[row]} documents")
            + f"{runs.ids.side}, but layout='bshd' holds one right-padded document a row"
        ),
        "Use layout='thd', and a THD layout in TransformerEngine's layer.",
    )
