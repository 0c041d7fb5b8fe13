"""The structure within documents: bidirectional blocks, and branches after a shared prefix."""

from typing import NamedTuple

import numpy as np

from te_compat._src.segments.arrays import (
    Array,
    columns,
    cummax,
    namespace,
    previous,
    put,
    take,
)
from te_compat._src.segments.bad_rows import RowFault
from te_compat._src.segments.ids import Ids
from te_compat._src.segments.runs import runs_that_open_at, slots_for
from te_compat._src.segments.spans import Spans, slot_of_tokens


class _Marks(NamedTuple):
    """All that counts in the values of `bidirectional` or `branches`, as ``bool[batch, keys]``."""

    is_set: Array
    changes: Array
    """The value is not that of the token before."""


class Blocks(NamedTuple):
    """Where the blocks lie among the keys, as ``int32[batch, slots]`` in the order of the row."""

    start: Array
    length: Array


class Branches(NamedTuple):
    """The same for the branches. A prefix has a slot of its own."""

    start: Array
    length: Array
    prefix_stop: Array
    """One past the last key of a branch's prefix. A prefix has its own start here. So the keys that
    lie between this and `start` are those of other branches."""


class Structure(NamedTuple):
    blocks: Blocks | None = None
    branches: Branches | None = None


def find_structure(
    documents: Spans, ends: list[Array], bidirectional: Array | None, of_branches: Array | None
) -> tuple[Structure, list[RowFault]]:
    """Tokens from any of the `ends`, ``int32[batch]``, are padding, and make no row bad."""
    blocks, branches = (
        None if values is None else _Marks(values.astype(bool), values != previous(values))
        for values in (bidirectional, of_branches)
    )
    marks = blocks or branches
    if marks is None:
        return Structure(), []
    length, start = marks.is_set.shape[1], documents.kv_start
    real = documents.of_keys().covers(length)
    opens = put(length, start, np.ones((1, 1), np.int32), where=documents.kv_length > 0) > 0
    found, faults = Structure(), []
    if branches is not None:
        opens_document, opens = opens, real & (opens | branches.changes)
        faults.append(_zero_after_a_branch(opens & ~opens_document & ~branches.is_set, ends))
        found = Structure(branches=_branches(real, opens, opens_document, branches.is_set))
    if blocks is not None:
        inside = real & blocks.is_set
        found = found._replace(blocks=Blocks(*_extents(inside, inside & (opens | blocks.changes))))
    return found, faults


def at_tokens(runs: Blocks | Branches, length: int, tokens: Array) -> list[Array]:
    """The fields of the last run that starts at or before each token, or else of the first slot."""
    slot = take(slot_of_tokens(runs.start, runs.length, length), tokens)
    return [take(field, slot) for field in runs]


def _extents(inside: Array, opens: Array) -> tuple[Array, Array]:
    runs = runs_that_open_at(Ids(inside, inside, [], "", doubts_zero=False), opens)
    return runs.extents(slots_for(runs.documents, inside.shape[1], None))


def _branches(real: Array, opens: Array, opens_document: Array, is_set: Array) -> Branches:
    xp, column = namespace(opens, is_set), columns(opens)
    opens_first = opens & is_set & (opens_document | ~previous(is_set))
    prefix_stop = xp.where(is_set, cummax(xp.where(opens_first, column, 0)), column)
    start, length = _extents(real, opens)
    return Branches(start, length, take(prefix_stop, start))


def _zero_after_a_branch(zeros: Array, ends: list[Array]) -> RowFault:
    for end in ends:
        zeros = zeros & (columns(zeros) < end[:, None])
    return RowFault(
        zeros.any(axis=1),
        lambda row: f"branches is 0 at token {zeros[row].argmax()}, which follows a branch",
        "Only a document's prefix has 0. If that token is padding or opens a document, say so in "
        "segments.",
    )
