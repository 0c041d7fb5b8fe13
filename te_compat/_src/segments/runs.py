"""The documents of one side: runs of equal ids, found in linear time."""

from typing import NamedTuple

import numpy as np

from te_compat._src.segments.arrays import (
    Array,
    columns,
    cummax,
    cumsum,
    following,
    namespace,
    on_host,
    previous,
    put,
)
from te_compat._src.segments.bad_rows import RowFault, over_limit
from te_compat._src.segments.ids import Ids


class Runs(NamedTuple):
    ids: Ids
    opens: Array
    """True at the first token of a document."""
    number: Array
    """Each token's document, counted from 1 along the row; 0 at padding."""
    documents: Array
    """How many each row holds."""

    def faults(self, limit: int | None) -> list[RowFault]:
        from_zero = RowFault(
            self._counts_from_zero(),
            lambda _: (
                f"it starts with the id 0 and has more documents{self.ids.side}, so 0 may be left "
                "padding or the first document"
            ),
            "Pass pad_id=-1 if documents are numbered from 0, or pad_id=0 if 0 is padding. For a "
            "layer, pass it to segment_descriptor.",
        )
        faults = [*self.ids.faults, *[from_zero] * self.ids.doubts_zero]
        return faults + over_limit(self.documents, limit, self.ids.side)

    def may_be_real(self) -> Array:
        """The tokens that are not known to be padding. In a bad row, a 0 may be a document."""
        is_zero = self.ids.values == 0
        if not self.ids.doubts_zero:
            return self.ids.real
        is_in_doubt = self._counts_from_zero() | (self.ids.values < 0).any(axis=1)
        return self.ids.real | (is_zero & is_in_doubt[:, None])

    def _counts_from_zero(self) -> Array:
        return (self.ids.values[:, 0] == 0) & (self.documents > 1)

    def positions(self) -> Array:
        """Each token's place in its document; 0 at padding."""
        xp, column = namespace(self.opens), columns(self.opens)
        return xp.where(self.ids.real, column - cummax(xp.where(self.opens, column, 0)), 0)

    def extents(self, slots: int) -> tuple[Array, Array]:
        """The start and length of a row's first `slots` documents; 0 in unused slots."""
        xp, slot = namespace(self.opens), self.number - 1
        closes = self.ids.real & (following(self.number) != self.number)
        # One scatter fills in both starts and ends, which saves a kernel launch. They are stacked
        # on a new axis, because JAX 0.4 miscompiles a concatenation along sharded tokens.
        is_end = xp.arange(2, dtype=np.int32)[None, None]
        edges = put(
            2 * slots,
            2 * slot[..., None] + is_end,
            columns(slot)[..., None] + is_end,
            where=xp.where(is_end, closes[..., None], self.opens[..., None]),
        ).reshape(-1, slots, 2)
        return edges[..., 0], edges[..., 1] - edges[..., 0]


def find_runs(ids: Ids) -> Runs:
    goes_on = previous(ids.real) & (previous(ids.values) == ids.values)
    return runs_that_open_at(ids, ids.real & ~goes_on)


def runs_that_open_at(ids: Ids, opens: Array) -> Runs:
    opened = cumsum(opens)
    return Runs(ids, opens, namespace(opens).where(ids.real, opened, 0), opened[:, -1])


def slots_for(count: Array, most: int, limit: int | None) -> int:
    """How many documents to make room for in each row. No row can hold more than `most`."""
    if limit is None and on_host(count):
        # A power of two, so that a stream of batches compiles few programs.
        limit = 1 << max(int(count.max()) - 1, 0).bit_length()
    return most if limit is None else min(limit, most)
