"""From the arguments of `fused_attention` to a `Call`."""

from dataclasses import replace
from typing import Any

from te_compat._src.arguments import scalars
from te_compat._src.arguments.context import check_context_parallel
from te_compat._src.arguments.holes import fill_holes
from te_compat._src.arguments.implementation import read_implementations
from te_compat._src.arguments.operands import read_operands
from te_compat._src.arguments.options import read_dropout_rate, read_options, with_traced_scale
from te_compat._src.arguments.row_lengths import read_row_lengths
from te_compat._src.call import Call
from te_compat._src.context_parallel import _read_context_parallel
from te_compat._src.segments.arrays import is_traced
from te_compat._src.segments.sources import read_source


def read_call(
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
) -> Call:
    implementations, follows_backend = read_implementations(implementation)
    max_segments = scalars.segment_limit(max_segments_per_seq)
    pad_id = scalars.pad_id(pad_id)
    dropout_rate = read_dropout_rate(dropout_rate)
    operands = read_operands(
        query,
        key,
        value,
        bias=bias,
        mask=mask,
        sinks=sinks,
        dropout_key=dropout_key,
        dropout_rate=dropout_rate,
    )
    if is_traced(scale):
        operands, scale = with_traced_scale(operands, scale), None
    sizes = len(operands.query), operands.query.shape[1], operands.key.shape[1]
    parallel = _read_context_parallel(context_parallel)
    if parallel:
        check_context_parallel(parallel, operands)
    lengths = read_row_lengths(query_seq_lengths, key_value_seq_lengths, *sizes)
    source = None if segments is None else read_source(segments, pad_id, *sizes)
    source, operands = fill_holes(source, operands, parallel._order if parallel else None)
    if parallel and not lengths.are_equal:
        # Steps need the same documents on both sides. Every strategy takes the same order.
        parallel = replace(parallel, strategy="all_to_all")
    if source is None or (parallel and parallel._runs_in_steps):
        # A ring or an all-gather checks at run time that the two sides have the same documents.
        aligned = sizes[1] == sizes[2] and lengths.are_equal
    else:
        aligned = source.is_self_attention and lengths.are_equal
    options = read_options(
        operands,
        is_causal=is_causal,
        causal_alignment=causal_alignment,
        local_window_size=local_window_size,
        scale=scale,
        logits_soft_cap=logits_soft_cap,
        return_residual=return_residual,
        return_max_logit=return_max_logit,
        dropout_rate=dropout_rate,
        checkpoint_name=checkpoint_name,
        aligned=aligned,
    )
    return Call(
        operands=operands,
        segments=source,
        lengths=lengths,
        max_segments=max_segments,
        aligned=aligned,
        options=options,
        context_parallel=parallel,
        implementations=implementations,
        follows_backend=follows_backend,
    )
