"""Running checked `Arguments` as a `Call`, under whatever mesh the caller has."""

import math
from dataclasses import replace
from functools import partial

from te_compat._src.arguments.read import Arguments
from te_compat._src.call import Call, Operands, Results
from te_compat._src.context_parallel.settings import order_of, runs_in_steps
from te_compat._src.dispatch import partial_shard_map
from te_compat._src.dispatch.choosing import on_first_that_serves
from te_compat._src.jax_ext import meshes, placement
from te_compat._src.mask import Mask
from te_compat._src.segments import debugging
from te_compat._src.segments.arrays import on_host
from te_compat._src.segments.sources import Source
from te_compat._src.segments.spans import Documents, RowLengths
from te_compat.errors import UnsupportedError


def attend(arguments: Arguments) -> Results:
    """Explicit mesh axes are left to the compiler while the call runs."""
    operands, options, parallel = arguments.operands, arguments.options, arguments.context_parallel
    query, is_kernel = operands.query, arguments.choice.first.is_kernel
    if not (is_kernel or parallel) and meshes.shows_sharded_tokens(query):
        placement.say_that_rows_are_gathered()
    remaining, no_kernel = meshes.remaining_axes(), None
    if remaining and (is_kernel or meshes.explicit_axes()):
        no_kernel = partial_shard_map.refusal(remaining)
        if no_kernel is None:
            return _attend_in_partial_shard_map(arguments, remaining)
        if meshes.explicit_axes():
            raise no_kernel
    axes = meshes.axes_that_scan_needs_shown(operands._replace(seed=None))
    if axes and not parallel:
        return _attend_in_partial_shard_map(arguments, axes)

    def run(arguments: Arguments) -> Results:
        mask = replace(_find_mask(arguments), dense=arguments.dense)
        return _run(arguments, arguments.operands, mask, no_kernel)

    like = Results._make(
        [
            query,
            meshes.Axes(query, slice(3)) if options.returns_lse else None,
            meshes.Axes(query, slice(2, 3)) if options.returns_max_logit else None,
        ]
    )
    return meshes.with_auto_axes(run, arguments, like=like)


def make_call(arguments: Arguments, operands: Operands, mask: Mask) -> Call:
    devices = math.prod(meshes.automatic_axes(operands.query).values())
    return Call(operands, mask, arguments.options, devices)


def _run(
    arguments: Arguments, operands: Operands, mask: Mask, no_kernel: UnsupportedError | None = None
) -> Results:
    call = make_call(arguments, operands, mask)
    return on_first_that_serves(arguments.choice, call, arguments.context_parallel, no_kernel)


def _attend_in_partial_shard_map(arguments: Arguments, remaining: dict[str, int]) -> Results:
    def find(arrays: tuple[Source | None, RowLengths]) -> Mask:
        segments, lengths = arrays
        return _find_mask(replace(arguments, segments=segments, lengths=lengths))

    mask = meshes.with_auto_axes(find, (arguments.segments, arguments.lengths), like=0)
    mask = replace(mask, dense=arguments.dense)
    on_shard = partial(_run, arguments)
    return partial_shard_map.attend(
        on_shard, arguments.operands, mask, arguments.options, remaining
    )


def _find_mask(arguments: Arguments) -> Mask:
    """All of the mask but its dense part."""
    source, sizes = arguments.segments, arguments.operands.sizes
    parallel, limit = arguments.context_parallel, arguments.max_segments
    same_sides = runs_in_steps(parallel) and sizes.q_length == sizes.kv_length

    def documents(source: Source) -> Documents:
        source = order_of(parallel).restore_descriptor(source) if parallel else source
        return source.documents(limit, same_sides)

    mask = Mask(arguments.band, is_right_padded=source is None or source.is_right_padded)
    if source is not None:
        debugging.report_bad_rows(documents, source)
        found = documents(source)
        has_limit = limit is not None or found.spans.slots == 1 or on_host(found.spans.q_start)
        mask = replace(mask, spans=found.spans, bad_tokens=found.bad_tokens, has_limit=has_limit)
    if arguments.lengths.are_given:
        mask = replace(mask, spans=mask.spans_for(sizes).cut_to(arguments.lengths))
    return mask
