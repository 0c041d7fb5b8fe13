"""Documents given as lengths, with or without start offsets."""

from typing import Any, NamedTuple

import numpy as np

from te_compat._src.segments.arrays import (
    Array,
    as_array,
    cummax,
    cumsum,
    namespace,
    on_host,
    previous,
    put,
)
from te_compat._src.segments.bad_rows import RowFault, find_bad_rows, over_limit, unequal_sides
from te_compat._src.segments.ids import KEY_SIDE, QUERY_SIDE
from te_compat._src.segments.runs import slots_for
from te_compat._src.segments.spans import Documents, Sizes, Spans, without_bad_rows
from te_compat.errors import ArgumentError, ArgumentTypeError


class Lengths(NamedTuple):
    """Each pair is (query, key). A length of 0 or less is an unused slot."""

    lengths: tuple[Array, Array]
    starts: tuple[Array, Array] | None
    """None for one right-padded document a row."""
    row_lengths: tuple[int, int]

    @property
    def is_self_attention(self) -> bool:
        return self.row_lengths[0] == self.row_lengths[1] and all(
            q is kv or (on_host(q, kv) and np.array_equal(q, kv))
            for q, kv in filter(None, (self.lengths, self.starts))
        )

    @property
    def is_right_padded(self) -> bool:
        return self.starts is None

    def documents(self, limit: int | None, same_sides: bool) -> Documents:
        xp = namespace(*self.lengths, *(self.starts or ()))
        starts = self.starts or (xp.zeros_like(self.lengths[0]), xp.zeros_like(self.lengths[1]))
        faults = [unequal_sides(self.lengths, starts)] if same_sides else []
        for start, length, row_length, side in zip(
            starts, self.lengths, self.row_lengths, (QUERY_SIDE, KEY_SIDE), strict=True
        ):
            faults.append(_misplaced(start, length, row_length, side))
            faults += over_limit((length > 0).sum(axis=1), limit, side)
        bad = find_bad_rows(faults)

        used = (self.lengths[0] > 0) & (self.lengths[1] > 0)
        number = cumsum(used)
        slots = slots_for(number[:, -1], used.shape[1], limit)
        fields = starts[0], self.lengths[0], starts[1], self.lengths[1]
        spans = Spans(*(put(slots, number - 1, field, where=used) for field in fields))

        start = xp.where(self.lengths[0] > 0, starts[0], self.row_lengths[0]).min(axis=1)
        end = xp.where(self.lengths[0] > 0, starts[0] + self.lengths[0], 0).max(axis=1)
        column = xp.arange(self.row_lengths[0], dtype=np.int32)
        return without_bad_rows(spans, bad, (start[:, None] <= column) & (column < end[:, None]))


def _misplaced(start: Array, length: Array, row_length: int, side: str) -> RowFault:
    xp, used = namespace(start, length), length > 0
    taken = previous(cummax(xp.where(used, start + length, 0)))
    outside = (start < taken) | (start > row_length) | (length > row_length - start)
    return RowFault(
        (used & outside).any(axis=1),
        lambda _: f"documents{side} overlap, are out of order or leave the {row_length} tokens",
        "Give each positive length its start in the same slot, counted from the row's start.",
    )


def as_int32(name: str, array: Array) -> Array:
    """A value outside int32 is an error if it is known. If it is traced, it saturates."""
    if array.dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} must hold integers, not {array.dtype}.")
    if np.can_cast(array.dtype, np.int32):
        return array.astype(np.int32)
    int32 = np.iinfo(np.int32)
    clipped = namespace(array).clip(array, max(int32.min, np.iinfo(array.dtype).min), int32.max)
    if on_host(array) and (clipped != array).any():
        raise ArgumentError(
            f"{name} holds {array[clipped != array][0]}, which is outside int32. Count tokens "
            "from the start of each row."
        )
    return clipped.astype(np.int32)


def read_lengths(lengths: Any, offsets: Any, sizes: Sizes) -> Lengths:
    """Read a descriptor's ``seqlens`` and ``seq_offsets`` pairs."""
    q, kv = _read_pair("seqlens", lengths, sizes.batch)
    counts = [q.shape[1], kv.shape[1]]
    starts = _read_pair("seq_offsets", offsets, sizes.batch) if np.size(offsets[0]) else None
    offered = [side.shape[1] for side in starts] if starts else [1, 1]
    if offered[0] < counts[0] or offered[1] < counts[1]:
        raise ArgumentError(
            "A descriptor needs one length a row, or an offset for each length. Found lengths of "
            f"shape {q.shape} and {kv.shape}, and offsets of shape {np.shape(offsets[0])} and "
            f"{np.shape(offsets[1])}."
        )
    slots = max(counts)
    return Lengths(
        _with_slots((q, kv), slots),
        starts and _with_slots(starts, slots),
        (sizes.q_length, sizes.kv_length),
    )


def _with_slots(pair: tuple[Array, Array], slots: int) -> tuple[Array, Array]:
    """The sides are paired slot by slot, so the one with fewer gets unused ones."""

    def fit(side: Array) -> Array:
        return namespace(side).pad(side[:, :slots], ((0, 0), (0, max(slots - side.shape[1], 0))))

    q = fit(pair[0])
    return q, q if pair[1] is pair[0] else fit(pair[1])


def _read_pair(field: str, pair: Any, batch: int) -> tuple[Array, Array]:
    def read(value: Any) -> Array:
        array = as_int32(f"segments.{field}", as_array(f"segments.{field}", value))
        if array.ndim not in (1, 2) or len(array) != batch or not array.size:
            raise ArgumentError(
                f"segments.{field} must have shape [{batch}] or [{batch}, documents], "
                f"not {array.shape}."
            )
        return array.reshape(batch, -1)

    q = read(pair[0])
    return q, q if pair[1] is pair[0] else read(pair[1])
