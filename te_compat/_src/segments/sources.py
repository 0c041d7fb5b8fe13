"""The forms in which a caller can describe documents, and how each becomes spans."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from te_compat._src.segments import holes, tags
from te_compat._src.segments.arrays import (
    Array,
    are_known_equal,
    as_array,
    columns,
    namespace,
    take,
)
from te_compat._src.segments.bad_rows import RowFault, find_bad_rows, unequal_sides
from te_compat._src.segments.ids import classify, read_sides
from te_compat._src.segments.lengths import Lengths, read_lengths
from te_compat._src.segments.matching import Matching, has_repeats, match
from te_compat._src.segments.positions import misordered, reordered
from te_compat._src.segments.runs import find_runs, slots_for
from te_compat._src.segments.spans import Documents, Sizes, Spans, without_bad_rows
from te_compat.errors import ArgumentError

DESCRIPTOR_FIELDS = ("seqlens", "seq_offsets", "segment_ids", "segment_pos")


class Segments(NamedTuple):
    """Segment ids: one array for self-attention, two for cross-attention."""

    sides: tuple[Array, ...]
    positions: Array | None = None
    """The query positions, if the ids came in a descriptor."""
    pad_id: int | None = None
    is_right_padded: bool = False
    """Each row is known to hold one document, which starts at its first token."""
    is_restored: bool = False
    """The ids and positions came reordered for context parallelism, and have been put back."""

    @property
    def is_self_attention(self) -> bool:
        return len(self.sides) == 1

    def documents(self, limit: int | None, same_sides: bool) -> Documents:
        """With `same_sides`, a row whose queries and keys have different documents is bad."""
        sides, positions = self.sides, self.positions
        limit = 1 if self.is_right_padded else limit
        runs = [find_runs(ids) for ids in classify(sides, self.pad_id)]
        faults = [fault for side in runs for fault in side.faults(limit)]
        q, kv = runs[0], runs[-1]
        real = q.may_be_real()
        if positions is not None:
            real = real | (positions.astype(np.int32) == tags.BAD_ROW)
            faults.append(_tagged(real & ~q.ids.real))
        check = misordered if self.is_restored else reordered

        if q is kv or same_sides:
            extents = q.extents(slots_for(q.documents, q.number.shape[1], limit))
            spans = Spans(*extents, *extents)
            faults.insert(0, holes.fault_from_extents(q, *extents))
            if q is not kv:
                faults.append(unequal_sides((q.ids.values, kv.ids.values)))
            if positions is not None:
                faults.insert(0, check(q, positions, has_repeats(q, *extents)))
            return without_bad_rows(spans, find_bad_rows(faults), real)

        matching = match(q, kv, limit)
        faults[:0] = matching.holes
        crossing: Array = np.ones(len(q.documents), bool)
        if positions is not None and q.number.shape == kv.number.shape:
            # A descriptor always has two sides, so only equal ids show self-attention.
            crossing = (q.ids.values != kv.ids.values).any(axis=1)
        if positions is not None:
            faults.insert(0, check(q, positions, matching.repeated & ~crossing))
        faults += matching.faults(crossing)
        return without_bad_rows(_paired(matching, crossing), find_bad_rows(faults), real)


def _tagged(tokens: Array) -> RowFault:
    return RowFault(
        tokens.any(axis=1),
        lambda _: "segment_descriptor found it bad while its ids were traced",
        "Call check_segments on the ids for the cause, or set TE_COMPAT_DEBUG=1.",
    )


def _paired(matching: Matching, crossing: Array) -> Spans:
    """In a row that is not `crossing`, each document is its own partner."""
    xp = namespace(matching.partner, crossing)
    partner = xp.where(crossing[:, None], matching.partner, columns(matching.partner))
    return Spans(
        matching.q_start,
        matching.q_length,
        take(matching.kv_start, partner),
        xp.where(partner >= 0, take(matching.kv_length, partner), 0),
    )


Source: TypeAlias = Segments | Lengths


def is_descriptor(value: Any) -> bool:
    return all(hasattr(value, field) for field in DESCRIPTOR_FIELDS)


def read_source(segments: Any, pad_id: int | None, sizes: Sizes) -> Source:
    """Check `segments` against the operands' shapes. Concrete arrays come to the host."""
    if not is_descriptor(segments):
        _refuse_other_arguments(segments, sizes.batch, sizes.q_length)
        source = Segments(read_sides("segments", segments), pad_id=pad_id)
    elif (pad_id or 0) > 0 and (tags.layout_of(segments) or np.size(segments.segment_ids[0]) == 0):
        raise ArgumentError(
            f"pad_id={pad_id} applies to plain ids; a descriptor pads with 0. "
            "Pass pad_id to segment_descriptor alone."
        )
    elif np.size(segments.segment_ids[0]) == 0:
        return read_lengths(segments.seqlens, segments.seq_offsets, sizes)
    else:
        source = _read_descriptor(segments, pad_id)

    found = [side.shape for side in source.sides]
    wanted = [(sizes.batch, sizes.q_length), (sizes.batch, sizes.kv_length)]
    if [found[0], found[-1]] != wanted:
        raise ArgumentError(
            f"segments has shape {' and '.join(map(str, found))}, but [batch, length] is "
            f"{wanted[0]} for query and {wanted[1]} for key. Give one id a token, and a tuple "
            "(q_ids, kv_ids) for cross-attention."
        )
    return source


def _refuse_other_arguments(segments: Any, batch: int, q_length: int) -> None:
    """Name the things that other attention functions take in this place."""
    shape, dtype = getattr(segments, "shape", ()), getattr(segments, "dtype", np.dtype(int))
    is_rows = shape == (batch, q_length)
    if "float" in str(dtype) and len(shape) >= 2 and not is_rows:
        found, suggestion = "a bias", "Pass it by name, as bias=."
    elif str(dtype) == "bool" and len(shape) >= 2 and shape[:-1] != (batch,):
        found, suggestion = "a mask", "Pass it by name, as mask=."
    elif len(shape) == 1 and shape != (q_length,):
        found = "cu_seqlens or lengths"
        suggestion = "Make ids of them with to_segment_ids, or pass query_seq_lengths."
    else:
        return
    raise ArgumentError(
        f"segments, the fourth argument, must have shape [batch, length] = {(batch, q_length)}. "
        f"Found {dtype}{list(shape)}, which looks like {found}. {suggestion}"
    )


def _read_descriptor(descriptor: Any, pad_id: int | None) -> Segments:
    sides = read_sides("segments.segment_ids", tuple(descriptor.segment_ids))
    positions = as_array("segments.segment_pos", descriptor.segment_pos[0])
    if positions.shape != sides[0].shape:
        raise ArgumentError(
            f"The descriptor has ids of shape {sides[0].shape} and positions of shape "
            f"{positions.shape}. Give one position a token."
        )
    same = are_known_equal(*sides)
    layout = tags.layout_of(descriptor)  # If there is one, the ids are renumbered already.
    pad_id = 0 if layout else pad_id
    return Segments(sides[:1] if same else sides, positions, pad_id, layout == "bshd")
