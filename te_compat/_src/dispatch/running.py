"""Running checked `Arguments` as a `Call`, under whatever mesh the caller has."""

import math
from dataclasses import replace
from functools import partial

from te_compat._src.arguments.read import Arguments
from te_compat._src.call import Call, Operands, Results
from te_compat._src.dispatch import partial_shard_map
from te_compat._src.dispatch.choosing import on_first_that_serves
from te_compat._src.dispatch.masks import Described, find_mask
from te_compat._src.jax_ext import meshes, placement
from te_compat._src.mask import Mask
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
        mask = replace(find_mask(arguments, Described.by(arguments)), dense=arguments.dense)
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
    mask = meshes.with_auto_axes(partial(find_mask, arguments), Described.by(arguments), like=0)
    mask = replace(mask, dense=arguments.dense)
    on_shard = partial(_run, arguments)
    return partial_shard_map.attend(
        on_shard, arguments.operands, mask, arguments.options, remaining
    )
