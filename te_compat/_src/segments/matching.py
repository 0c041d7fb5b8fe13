"""Cross-attention: pairing the documents of the two sides by id."""

from typing import NamedTuple

import numpy as np

from te_compat._src.segments import holes
from te_compat._src.segments.arrays import (
    Array,
    columns,
    cummax,
    joined,
    namespace,
    previous,
    put,
    take,
)
from te_compat._src.segments.bad_rows import RowFault
from te_compat._src.segments.ids import sort_keys
from te_compat._src.segments.runs import Runs, slots_for


class Matching(NamedTuple):
    q_start: Array
    q_length: Array
    kv_start: Array
    kv_length: Array
    partner: Array
    """For each query slot, the key slot with the same id, or -1."""
    repeated: Array
    """Rows in which an id forms several runs on one side."""
    crossed: Array
    """Rows whose shared ids come in different orders."""
    holes: list[RowFault]

    def faults(self, rows: Array | bool = True) -> list[RowFault]:
        """The faults of the pairing, in `rows` alone."""
        return [
            RowFault(
                self.repeated & rows,
                lambda _: "an id forms more than one run on one side of cross-attention",
                "The sides are matched by id: give each document of a row an id of its own.",
            ),
            RowFault(
                self.crossed & rows,
                lambda _: "the query and key sides have their shared ids in different orders",
                "Pack the documents in the same order on both sides.",
            ),
        ]


def has_repeats(runs: Runs, start: Array, length: Array) -> Array:
    """The rows in which an id forms several of the runs with these extents."""
    xp, (keys,) = namespace(start), sort_keys(runs.ids)
    # Unused slots sort last, where they are left out.
    keys = xp.sort(xp.where(length > 0, take(keys, start), ~keys.dtype.type(0)), axis=1)
    return ((keys == previous(keys)) & (columns(keys) > 0) & (length > 0)).any(axis=1)


def match(q: Runs, kv: Runs, limit: int | None) -> Matching:
    """Pair the documents. This sorts slots, never tokens."""
    xp = namespace(q.number, kv.number)
    q_slots, kv_slots = (slots_for(r.documents, r.number.shape[1], limit) for r in (q, kv))
    q_start, q_length = q.extents(q_slots)
    kv_start, kv_length = kv.extents(kv_slots)

    q_keys, kv_keys = sort_keys(q.ids, kv.ids)
    keys = joined(take(q_keys, q_start), take(kv_keys, kv_start))
    unused = joined(q_length, kv_length) == 0
    # The sort is stable, so a query slot lands just before the key slot that has its id.
    order = xp.lexsort((keys, unused), axis=1).astype(np.int32)
    keys, unused = take(keys, order), take(unused, order)
    left, right = order[:, :-1], order[:, 1:]
    equal = (keys[:, :-1] == keys[:, 1:]) & ~unused[:, 1:]
    paired = equal & (left < q_slots) & (right >= q_slots)

    partner = put(q_slots, left, right - q_slots, where=paired, fill=-1)
    return Matching(
        q_start,
        q_length,
        kv_start,
        kv_length,
        partner,
        repeated=(equal & ~paired).any(axis=1),
        crossed=((partner >= 0) & (partner < cummax(partner))).any(axis=1),
        holes=[
            holes.fault_from_extents(q, q_start, q_length),
            holes.fault_from_extents(kv, kv_start, kv_length),
        ],
    )
