"""Bad rows: raised when the ids are concrete, flagged when they are traced."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from te_compat._src.segments.arrays import Array, on_host
from te_compat.errors import SegmentError


class RowFault(NamedTuple):
    rows: Array
    """Which rows have this fault, ``bool[batch]``."""
    cause: Callable[[int], str]
    """Describes the fault in one row. Called on concrete ids only."""
    suggestion: str


def find_bad_rows(faults: Iterable[RowFault]) -> Array:
    """Raise for the first row that is known to be bad; for traced ids, return the flags."""
    faults = list(faults)
    known = [fault for fault in faults if on_host(fault.rows) and fault.rows.any()]
    if known:
        first = min(known, key=lambda fault: fault.rows.argmax())
        row = int(first.rows.argmax())
        raise SegmentError(row, first.cause(row), first.suggestion)
    return functools.reduce(operator.or_, (fault.rows for fault in faults))


def over_limit(count: Array, limit: int | None, side: str) -> list[RowFault]:
    if limit is None:
        return []
    return [
        RowFault(
            count > limit,
            lambda row: f"{count[row]} documents, limit {limit}{side}",
            "Raise max_segments_per_seq (check_segments returns the value that a batch needs), "
            "or pack fewer documents in a row.",
        )
    ]


def unequal_sides(*pairs: tuple[Array, Array]) -> RowFault:
    """Some calls need self-attention, which traced sides show only at run time."""
    return RowFault(
        functools.reduce(operator.or_, ((q != kv).any(axis=1) for q, kv in pairs)),
        lambda _: "queries and keys have different documents, in a call that needs self-attention",
        'Cross-attention needs strategy="all_to_all" under context parallelism, and takes no '
        "bidirectional, branches or query_offset.",
    )
