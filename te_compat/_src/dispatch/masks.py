"""From checked `Arguments` to the `Mask` of their call."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from te_compat._src.arguments.read import Arguments
from te_compat._src.arguments.structure import Places
from te_compat._src.context_parallel.settings import order_of, runs_in_steps
from te_compat._src.mask import Band, Mask
from te_compat._src.segments import debugging, offsets
from te_compat._src.segments.arrays import namespace, on_host
from te_compat._src.segments.bad_rows import find_bad_rows
from te_compat._src.segments.sources import Source
from te_compat._src.segments.spans import Documents, RowLengths, Sizes, whole_rows
from te_compat._src.segments.structure import find_structure


class Described(NamedTuple):
    """The arrays from which a mask is found."""

    segments: Source | None
    lengths: RowLengths
    places: Places

    @classmethod
    def by(cls, arguments: Arguments) -> "Described":
        return cls(arguments.segments, arguments.lengths, arguments.places)


def find_mask(arguments: Arguments, described: Described) -> Mask:
    """All of the mask but its dense part."""
    source, lengths, places = described
    mask = Mask(arguments.band, is_right_padded=source is None or source.is_right_padded)
    if source is not None or places.are_given:
        # Lengths alone make no row bad.
        checked = described if places.are_given else described._replace(lengths=RowLengths())
        debugging.report_bad_rows(partial(_with_documents, arguments, mask), checked)
        mask = _with_documents(arguments, mask, described)
    if lengths.are_given:
        mask = replace(mask, spans=mask.spans_for(arguments.operands.sizes).cut_to(lengths))
    if places.query_offset is not None:
        mask = _with_simplest_band(mask, arguments.operands.sizes, lengths)
    return mask


def _with_documents(arguments: Arguments, mask: Mask, described: Described) -> Mask:
    source, lengths, places = described
    sizes, offset = arguments.operands.sizes, places.query_offset
    if source is None:  # The debug mode passes one row at a time.
        rows = Sizes(len(jax.tree.leaves(places)[0]), sizes.kv_length, sizes.kv_length)
        found = Documents(whole_rows(rows), None)
    else:
        parallel = arguments.context_parallel
        in_steps = runs_in_steps(parallel) and sizes.q_length == sizes.kv_length
        source = order_of(parallel).restore_descriptor(source) if parallel else source
        found = source.documents(arguments.max_segments, in_steps or places.are_given)
    is_counted = arguments.max_segments is not None or on_host(found.spans.q_start)

    ends = [lengths.key, lengths.query if offset is None else None]
    structure, faults = find_structure(
        found.spans, [end for end in ends if end is not None], places.bidirectional, places.branches
    )
    if faults:
        found = found.without(find_bad_rows(faults), found.spans.covers(sizes.kv_length))
    if offset is not None:
        bad = find_bad_rows([offsets.outside_the_keys(offset, sizes, lengths.query)])
        offset = namespace(offset).clip(offset, 0, sizes.kv_length)[:, None]
        found = offsets.place_queries(found, offset, sizes.q_length)
        found = found.without(bad, np.ones((1, sizes.q_length), bool))
    return replace(
        mask,
        spans=found.spans,
        bad_tokens=found.bad_tokens,
        has_limit=is_counted or found.spans.slots == 1,
        structure=structure,
        query_offset=offset,
    )


def _with_simplest_band(mask: Mask, sizes: Sizes, lengths: RowLengths) -> Mask:
    """Once the keys that no query reaches are cut off, a shifted diagonal is mostly one that the
    kernel knows."""
    band, spans, offset = mask.band, mask.spans, mask.query_offset
    assert spans is not None and offset is not None
    if not band.is_shifted or mask.has_structure:
        return mask
    spans = offsets.within_reach(spans, offset, band.left, band.right)
    mask = replace(mask, spans=spans, is_right_padded=mask.is_right_padded and band.left is None)
    if sizes.q_length == 1 and band.left is None:
        return replace(mask, band=Band())
    if band.causal and lengths.key is None:
        return replace(mask, band=Band(band.left, 0, bottom_right=True))
    return mask
