"""From the arguments of `fused_attention` to checked `Arguments`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from te_compat._src import scalars
from te_compat._src.arguments.documents import filled, find_holes, hiding_holes, read_row_lengths
from te_compat._src.arguments.operands import read_dense_mask, read_operands
from te_compat._src.arguments.options import (
    read_band,
    read_dropout_rate,
    read_options,
    with_traced_scale,
)
from te_compat._src.arguments.structure import (
    Places,
    read_marks,
    read_query_offset,
    require_causal_self_attention,
)
from te_compat._src.call import Operands, Options
from te_compat._src.context_parallel import sharding
from te_compat._src.context_parallel.settings import (
    ContextParallel,
    order_of,
    read_context_parallel,
    runs_in_steps,
)
from te_compat._src.implementations import Choice, read_implementations
from te_compat._src.mask import Band
from te_compat._src.segments.arrays import is_traced
from te_compat._src.segments.sources import Segments, Source, is_descriptor, read_source
from te_compat._src.segments.spans import RowLengths


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["operands", "segments", "lengths", "places", "dense"],
    meta_fields=["max_segments", "band", "options", "context_parallel", "choice"],
)
@dataclass(frozen=True)
class Arguments:
    """Checked, but the documents are not found yet: that must run under the compiler's sharding."""

    operands: Operands
    segments: Source | None
    lengths: RowLengths
    places: Places
    dense: jax.Array | None
    max_segments: int | None
    band: Band
    options: Options
    context_parallel: ContextParallel | None
    choice: Choice


def read_arguments(
    query: Any,
    key: Any,
    value: Any,
    segments: Any,
    *,
    max_segments_per_seq: Any = None,
    pad_id: Any = None,
    is_causal: Any = False,
    causal_alignment: Any = None,
    local_window_size: Any = None,
    bidirectional: Any = None,
    branches: Any = None,
    query_offset: Any = None,
    scale: Any = None,
    bias: Any = None,
    mask: Any = None,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    logits_soft_cap: Any = None,
    sinks: Any = None,
    dropout_rate: Any = 0.0,
    dropout_key: Any = None,
    context_parallel: Any = None,
    return_residual: Any = False,
    return_max_logit: Any = False,
    implementation: Any = None,
    checkpoint_name: str = "context",  # TransformerEngine's name for its residuals.
    stacked: int = 0,
) -> Arguments:
    choice = read_implementations(implementation)
    max_segments = scalars.segment_limit(max_segments_per_seq)
    pad_id = scalars.pad_id(pad_id)
    dropout_rate = read_dropout_rate(dropout_rate)
    operands = read_operands(
        query,
        key,
        value,
        bias=bias,
        sinks=sinks,
        dropout_key=dropout_key,
        dropout_rate=dropout_rate,
    )
    dense = read_dense_mask(mask, operands)
    if is_traced(scale):
        operands, scale = with_traced_scale(operands, scale), None
    sizes, parallel = operands.sizes, read_context_parallel(context_parallel)
    if parallel:
        sharding.check(parallel, operands)
    lengths = read_row_lengths(query_seq_lengths, key_value_seq_lengths, sizes)
    offset = read_query_offset(query_offset, sizes, segments)
    has_offset = offset is not None
    marks = {
        name: read_marks(name, value, sizes, has_offset=has_offset)
        for name, value in [("bidirectional", bidirectional), ("branches", branches)]
    }
    described = sizes._replace(q_length=sizes.kv_length) if has_offset else sizes
    source = None if segments is None else read_source(segments, pad_id, described)
    if isinstance(source, Segments) and (holes := find_holes(source)):
        source = source._replace(sides=tuple(map(filled, source.sides, holes)))
        marks = jax.tree.map(lambda values: filled(values, holes[-1]), marks)
        real = hiding_holes(holes, sizes.q_length, offset, order_of(parallel) if parallel else None)
        dense = real if dense is None else real & dense
    places = Places(**marks, query_offset=offset)
    if parallel and (places.are_given or not lengths.are_equal):
        # Steps need plain documents, the same on both sides. Every strategy takes the same order.
        parallel = replace(parallel, strategy="all_to_all")
    is_square = sizes.q_length == sizes.kv_length and lengths.are_equal and not has_offset
    # These calls check at run time that the two sides have the same documents.
    checks_sides = places.are_given or runs_in_steps(parallel)
    aligned = is_square and (source is None or checks_sides or source.is_self_attention)
    band = read_band(
        sizes,
        is_causal,
        causal_alignment,
        local_window_size,
        aligned=aligned,
        has_offset=has_offset,
    )
    if is_descriptor(segments) and any(map(is_traced, jax.tree.leaves(source))):
        band = replace(band, is_likely_aligned=is_square and not aligned)
    for name, values in marks.items():
        require_causal_self_attention(name, values, band)
    return Arguments(
        operands=operands,
        segments=source,
        lengths=lengths,
        places=places,
        dense=dense,
        max_segments=max_segments,
        band=band,
        options=read_options(
            operands,
            scale=scale,
            logits_soft_cap=logits_soft_cap,
            return_residual=return_residual,
            return_max_logit=return_max_logit,
            dropout_rate=dropout_rate,
            checkpoint_name=checkpoint_name,
            stacked=stacked,
        ),
        context_parallel=parallel,
        choice=choice,
    )
