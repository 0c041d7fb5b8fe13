"""What TransformerEngine's function and its layer have in common, once their arrays are apart."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from te_compat._src.call import Results
from te_compat._src.context_parallel.settings import (
    ContextParallel,
    order_of,
    read_context_parallel,
    runs_in_steps,
)
from te_compat._src.dispatch.running import attend as attend_plainly
from te_compat._src.jax_ext import meshes
from te_compat._src.jax_ext.control_flow import either
from te_compat._src.layers import te_call, te_fields
from te_compat._src.patch import ignored, unpacked
from te_compat._src.segments.arrays import as_array
from te_compat._src.segments.sources import Segments, is_descriptor, read_source
from te_compat._src.segments.spans import Sizes
from te_compat._src.te import loading
from te_compat.errors import UnsupportedError

_logger = logging.getLogger("te_compat")


def attend(
    qkv: tuple[Any, Any, Any],
    described: Any,
    *,
    layout: str,
    mask: te_fields.MaskOptions,
    limit: int | None,
    parallel: ContextParallel | None,
    is_init: bool = False,
    **keywords: Any,
) -> Results:
    """`described` is a descriptor, a dense mask or None. `keywords` are `fused_attention`'s."""
    query, key, value = qkv
    is_packed = te_fields.is_packed(layout)
    # TE documents 0 as padding, and its limit applies to packed layouts alone.
    keywords |= dict(pad_id=0, max_segments_per_seq=limit if is_packed else None)
    keywords |= dict(context_parallel=parallel, stacked=te_fields.stacked(layout))
    if described is not None and not is_descriptor(described):
        described = as_array("mask", described)
        if described.ndim == 2 or described.dtype.kind not in "biu":
            described = described != 0  # Whatever it looks like, all but zero hides a key.
    if is_init and not te_fields.fit(query, key, described, parallel):
        return te_call.stand_ins(te_call.reader(query, key, value, mask, **keywords))
    if described is not None and not (mask.has_padding or is_packed):
        sizes = Sizes(len(query), query.shape[1], key.shape[1])
        order = order_of(parallel) if parallel else None
        query, described = ignored.checked(query, described, mask, sizes, order), None
    read = te_call.reader(query, key, value, mask, **keywords)
    run = te_call.attend if is_packed or described is None else _attend_unpacked
    if parallel and runs_in_steps(parallel) and read(None).choice.first.is_kernel:
        try:
            return run(partial(read, implementation="te"), described, mask)
        except UnsupportedError as refusal:  # Every strategy takes the same order of the tokens.
            _logger.info("The patch takes an all-to-all in place of %s.", refusal.feature)
            read = partial(read, context_parallel=replace(parallel, strategy="all_to_all"))
    return run(read, described, mask)


def _attend_unpacked(read: te_call.Reader, described: Any, mask: te_fields.MaskOptions) -> Results:
    """Nearly all such rows are one document with right padding, which is quick to prove."""
    in_general, plain = partial(te_call.attend, read, described, mask), read(None)
    sizes, parallel = plain.operands.sizes, plain.context_parallel
    if is_descriptor(described):
        arrays = read_source(described, 0, sizes)
        if not isinstance(arrays, Segments):
            return in_general()
        find = partial(unpacked.of_descriptor, order=order_of(parallel) if parallel else None)
    elif (
        parallel or mask.alignment != "top_left" or not unpacked.is_one_mask_a_row(described, sizes)
    ):
        return in_general()
    else:
        arrays, find = described, partial(unpacked.of_mask, band=plain.band, sizes=sizes)
    queries, keys, irregular = meshes.with_auto_axes(find, arrays, like=0)
    if sizes.q_length == sizes.kv_length and (plain.band.has_window or runs_in_steps(parallel)):
        keys, irregular = queries, irregular | (keys != queries)  # These need equal sides.
    by_lengths = read(None, query_seq_lengths=queries, key_value_seq_lengths=keys)
    has_dropout = plain.options.dropout_rate > 0
    return either(
        irregular, in_general, partial(attend_plainly, by_lengths), has_dropout=has_dropout
    )


def context_parallel(
    axis: str | None,
    strategy: Any,
    load_balanced: Any,
    layout: str,
    query: Any,
    *,
    stripe_size: int | None = None,
    is_init: bool = False,
) -> ContextParallel | None:
    """As in TE, the guard's ``cp_resource`` stands in for an axis that is not named."""
    if not axis:
        guard = getattr(loading.module("sharding"), "_GLOBAL_MESH_RESOURCE", None)
        axis = getattr(guard, "cp_resource", None)
    if not axis or meshes.is_mapped_over(axis):
        te_fields.strategy(strategy)
        return None
    parallel = te_fields.context_parallel(axis, strategy, load_balanced, layout, query, is_init)
    if parallel and stripe_size is not None and parallel.load_balanced and parallel.layout == "thd":
        parallel = replace(parallel, stripe_size=stripe_size)
    return read_context_parallel(parallel)
