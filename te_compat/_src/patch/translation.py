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
from te_compat._src.layers import te_call, te_fields
from te_compat._src.layers.dense_masks import either
from te_compat._src.patch import ignored, unpacked
from te_compat._src.segments.arrays import as_array
from te_compat._src.segments.sources import Segments, is_descriptor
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
    sizes, order = (
        Sizes(len(query), query.shape[1], key.shape[1]),
        order_of(parallel) if parallel else None,
    )
    is_packed = layout.startswith("t")
    # TE documents 0 as padding, and its limit applies to packed layouts alone.
    keywords |= dict(pad_id=0, max_segments_per_seq=limit if is_packed else None)
    keywords["context_parallel"] = parallel
    if described is not None and not is_descriptor(described):
        described = as_array("mask", described) != 0
    if is_init and not te_fields.fit(query, key, described, parallel):
        return te_call.stand_ins(te_call.reader(query, key, value, mask, **keywords))
    if described is not None and not (mask.has_padding or is_packed):
        query, described = ignored.checked(query, described, mask, sizes, order), None
    read = te_call.reader(query, key, value, mask, **keywords)
    run: Any = _attend_unpacked if is_descriptor(described) and not is_packed else te_call.attend
    if parallel and runs_in_steps(parallel) and read(None).choice.first.is_kernel:
        try:
            return run(partial(read, implementation="te"), described, mask)
        except UnsupportedError as refusal:  # Every strategy takes the same order of the tokens.
            _logger.info("The patch takes an all-to-all in place of %s.", refusal.feature)
            read = partial(read, context_parallel=replace(parallel, strategy="all_to_all"))
    return run(read, described, mask)


def _attend_unpacked(read: te_call.Reader, described: Any, _: te_fields.MaskOptions) -> Results:
    arguments = read(described)
    source, parallel = arguments.segments, arguments.context_parallel
    if not isinstance(source, Segments):
        return attend_plainly(arguments)
    order = order_of(parallel) if parallel else None
    # Nearly all such rows are one document with right padding, which the unpacked kernel takes.
    rows = meshes.with_auto_axes(partial(unpacked.rows, order=order), source, like=0)
    keys = rows.q_length if source.is_self_attention else rows.kv_length
    by_lengths = read(None, query_seq_lengths=rows.q_length, key_value_seq_lengths=keys)
    return either(
        rows.irregular, partial(attend_plainly, arguments), partial(attend_plainly, by_lengths)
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
