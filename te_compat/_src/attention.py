"""`fused_attention`: read the arguments into a `Call`, choose an implementation, and run it."""

from dataclasses import replace
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from te_compat._src.arguments.read import read_call
from te_compat._src.call import Call, Operands
from te_compat._src.context_parallel import ContextParallel
from te_compat._src.jax_ext import meshes
from te_compat._src.segments.sources import Source
from te_compat._src.xla import attention as xla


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
    call = read_call(
        query,
        key,
        value,
        segments,
        max_segments_per_seq=max_segments_per_seq,
        pad_id=pad_id,
        is_causal=is_causal,
        causal_alignment=causal_alignment,
        local_window_size=local_window_size,
        scale=scale,
        bias=bias,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        context_parallel=context_parallel,
        implementation=implementation,
    )
    return attend(call)


def attend(call: Call) -> jax.Array:
    """Run `call`, leaving any explicit mesh axes to the compiler."""

    def run(arrays: tuple[Operands, Source | None]) -> jax.Array:
        operands, segments = arrays
        return _dispatch(replace(call, operands=operands, segments=segments))

    return meshes.with_auto_axes(run, (call.operands, call.segments), like=call.operands.query)


def _dispatch(call: Call) -> jax.Array:
    spans = None if call.segments is None else call.segments.spans(call.max_segments, call.order)
    if call.implementation == "xla":
        return xla.attend(call.operands, spans, call.options, call.order)
    # Imported here, so that a change in the JAX internals that it uses cannot break "xla".
    from te_compat._src.te import attention as te

    return te.attend(call, spans)
