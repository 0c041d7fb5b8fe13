"""`fused_attention`: normalise, validate, dispatch."""

from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from te_compat._src.arguments import context as _spreading
from te_compat._src.arguments import operands as _arguments
from te_compat._src.arguments import scalars
from te_compat._src.call import Operands
from te_compat._src.context_parallel import ContextParallel, _read_context_parallel
from te_compat._src.jax_ext import versions as _jax
from te_compat._src.segments.lengths import Lengths
from te_compat._src.segments.sources import Source, read_source
from te_compat._src.te import attention as engine
from te_compat._src.xla import attention as portable


def fused_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    segments: Any = None,
    *,
    max_segments_per_seq: int | None = None,
    pad_id: int = 0,
    is_causal: bool = False,
    causal_alignment: Literal["top_left", "bottom_right"] = "top_left",
    local_window_size: int | tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    bias: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    context_parallel: ContextParallel | None = None,
    implementation: Literal["te", "xla"] | None = None,
) -> jax.Array:
    """Attention within each document of a packed batch.

    Output and gradients are exactly zero at padding, and for a query that sees no key. Any
    sharding of any operand gives the same result: batch and heads follow `query`.

    Args:
        query: ``[batch, q_length, heads, head_dim]``.
        key: ``[batch, kv_length, kv_heads, head_dim]``; `kv_heads` divides `heads`.
        value: ``[batch, kv_length, kv_heads, value_dim]``.
        segments: ``[batch, length]`` ids, in which a document is a run of equal ids; a
            ``(q_ids, kv_ids)`` tuple for cross-attention, matched by id; a descriptor from
            `segment_descriptor` or from TransformerEngine; or None for one document a row.
        max_segments_per_seq: The most documents that a row may hold. None allows any number,
            which is slower if the ids are traced.
        pad_id: The id of padding in plain ids. Negative ids are always padding.
        is_causal: A query sees no key after its diagonal.
        causal_alignment: Where a document's diagonal lies if it has more or fewer keys than
            queries: through its first query and key, or through its last. Windows follow it.
        local_window_size: ``(left, right)``, or one integer for both: a query sees so many keys
            on each side of its diagonal, so ``(w, 0)`` sees ``w + 1``. A side may be None.
        scale: Multiplies the logits. The default is ``1 / sqrt(head_dim)``.
        bias: Added to the scaled logits; broadcasts to ``[batch, heads, q_length, kv_length]``.
        sinks: ``[heads]`` logits; ``exp(sink)`` joins the softmax's denominator.
        dropout_rate: The share of attention weights to drop.
        dropout_key: A typed or raw JAX key; needed if `dropout_rate` is not 0.
        context_parallel: Shards the tokens over a mesh axis. Query, key, value, the output and a
            descriptor's ids are in its order; plain ids, like lengths, in their original order.
        implementation: ``"te"`` runs TransformerEngine's fused kernel or raises. ``"xla"`` is
            plain JAX. None is ``"te"`` if JAX's default backend is a GPU, else ``"xla"``.

    Returns:
        ``[batch, q_length, heads, value_dim]`` in the dtype of `query`. If the ids are traced, a
        bad row has NaN at its first and last real token, and other rows are unaffected.

    Raises:
        SegmentError: The ids are concrete and a row is bad.
        UnsupportedError: TransformerEngine, cuDNN or the GPU cannot compute this call right.
        ArgumentError: An argument has the wrong type, shape or value.
    """
    return _named_attention(**locals(), checkpoint_name="context")  # TransformerEngine's name.


def _named_attention(
    query: Any,
    key: Any,
    value: Any,
    segments: Any,
    *,
    max_segments_per_seq: Any,
    is_causal: Any,
    causal_alignment: Any,
    local_window_size: Any,
    scale: Any,
    bias: Any,
    sinks: Any,
    dropout_rate: Any,
    dropout_key: Any,
    context_parallel: Any,
    implementation: Any,
    checkpoint_name: str,
    pad_id: Any = 0,
) -> jax.Array:
    """`fused_attention`, with the name under which remat policies find what it keeps."""
    if implementation is None:
        implementation = "te" if jax.default_backend() == "gpu" else "xla"
    scalars.choice("implementation", implementation, "te", "xla")
    limit = scalars.segment_limit(max_segments_per_seq)
    pad_id = scalars.integer("pad_id", pad_id)
    dropout_rate = _arguments.read_dropout_rate(dropout_rate)
    operands = _arguments.read_operands(query, key, value, bias, sinks, dropout_key, dropout_rate)
    (batch, q_length), kv_length = operands.query.shape[:2], operands.key.shape[1]
    spread = _read_context_parallel(context_parallel)
    order = spread._order if spread else None
    if spread:
        _spreading.check(spread, operands)
    source = None if segments is None else read_source(segments, pad_id, batch, q_length, kv_length)
    aligned = q_length == kv_length if source is None or spread else source.is_self_attention
    right_padded = isinstance(source, Lengths) and source.starts is None
    options = _arguments.read_options(
        operands,
        is_causal=is_causal,
        causal_alignment=causal_alignment,
        local_window_size=local_window_size,
        scale=scale,
        dropout_rate=dropout_rate,
        checkpoint_name=checkpoint_name,
        sides_align=aligned,
    )

    def attend(arguments: tuple[Operands, Source | None]) -> jax.Array:
        operands, source = arguments
        spans = None if source is None else source.spans(pad_id, limit, order)
        if implementation == "xla":
            return portable.attend(operands, spans, options, order)
        return engine.attend(
            _spreading.sharded(spread, operands) if spread else operands,
            spans,
            options,
            aligned=aligned,
            right_padded=right_padded,
            limit=limit,
            order=order,
            gathers=spread is not None and spread.strategy == "all_gather",
        )

    output: jax.Array = _jax.with_auto_axes(attend, (operands, source), like=operands.query)
    return output
