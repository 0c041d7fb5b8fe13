"""From the arguments of `fused_attention` to a `Call`."""

from typing import Any

import jax

from te_compat._src.arguments import scalars
from te_compat._src.arguments.context import check_context_parallel
from te_compat._src.arguments.operands import read_operands
from te_compat._src.arguments.options import read_dropout_rate, read_options
from te_compat._src.call import Call
from te_compat._src.context_parallel import _read_context_parallel
from te_compat._src.segments.sources import read_source


def read_call(
    query: Any,
    key: Any,
    value: Any,
    segments: Any,
    *,
    max_segments_per_seq: Any = None,
    pad_id: Any = 0,
    is_causal: Any = False,
    causal_alignment: Any = "top_left",
    local_window_size: Any = None,
    scale: Any = None,
    bias: Any = None,
    sinks: Any = None,
    dropout_rate: Any = 0.0,
    dropout_key: Any = None,
    context_parallel: Any = None,
    implementation: Any = None,
    checkpoint_name: str = "context",  # TransformerEngine's name for its residuals.
) -> Call:
    if implementation is None:
        implementation = "te" if jax.default_backend() == "gpu" else "xla"
    scalars.choice("implementation", implementation, "te", "xla")
    max_segments = scalars.segment_limit(max_segments_per_seq)
    pad_id = scalars.integer("pad_id", pad_id)
    dropout_rate = read_dropout_rate(dropout_rate)
    operands = read_operands(query, key, value, bias, sinks, dropout_key, dropout_rate)
    (batch, q_length), kv_length = operands.query.shape[:2], operands.key.shape[1]
    parallel = _read_context_parallel(context_parallel)
    if parallel:
        check_context_parallel(parallel, operands)
    source = None if segments is None else read_source(segments, pad_id, batch, q_length, kv_length)
    aligned = q_length == kv_length if source is None or parallel else source.is_self_attention
    options = read_options(
        operands,
        is_causal=is_causal,
        causal_alignment=causal_alignment,
        local_window_size=local_window_size,
        scale=scale,
        dropout_rate=dropout_rate,
        checkpoint_name=checkpoint_name,
        aligned=aligned,
    )
    return Call(operands, source, max_segments, aligned, options, parallel, implementation)
