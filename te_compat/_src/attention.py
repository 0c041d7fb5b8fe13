"""`fused_attention`: read the arguments and run them."""

from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from te_compat._src.arguments.read import read_arguments
from te_compat._src.context_parallel.settings import ContextParallel
from te_compat._src.dispatch.running import attend
from te_compat._src.implementations import Names
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.segments.types import SegmentsLike

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Keywords(TypedDict, total=False):
    """The keywords of `fused_attention` that leave the type of its result alone."""

    max_segments_per_seq: int | None
    pad_id: int | None
    is_causal: bool
    causal_alignment: Literal["top_left", "bottom_right"] | None
    local_window_size: int | tuple[int | None, int | None] | None
    bidirectional: ArrayLike | None
    branches: ArrayLike | None
    query_offset: ArrayLike | None
    scale: ArrayLike | None
    bias: ArrayLike | None
    mask: ArrayLike | None
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    dropout_rate: float
    dropout_key: ArrayLike | None
    context_parallel: ContextParallel | None
    implementation: Names | None


@overload
def fused_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    segments: SegmentsLike | None = None,
    *,
    return_residual: Literal[False] = False,
    return_max_logit: Literal[False] = False,
    **keywords: "Unpack[Keywords]",
) -> jax.Array: ...
@overload
def fused_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    segments: SegmentsLike | None = None,
    *,
    return_residual: Literal[True],
    return_max_logit: Literal[False] = False,
    **keywords: "Unpack[Keywords]",
) -> tuple[jax.Array, jax.Array]: ...
@overload
def fused_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    segments: SegmentsLike | None = None,
    *,
    return_residual: Literal[False] = False,
    return_max_logit: Literal[True],
    **keywords: "Unpack[Keywords]",
) -> tuple[jax.Array, jax.Array]: ...
@overload
def fused_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    segments: SegmentsLike | None = None,
    *,
    return_residual: Literal[True],
    return_max_logit: Literal[True],
    **keywords: "Unpack[Keywords]",
) -> tuple[jax.Array, jax.Array, jax.Array]: ...
@overload
def fused_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    segments: SegmentsLike | None = None,
    *,
    return_residual: bool = False,
    return_max_logit: bool = False,
    **keywords: "Unpack[Keywords]",
) -> jax.Array | tuple[jax.Array, ...]: ...
@standard_flags()
def fused_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    segments: SegmentsLike | None = None,
    *,
    max_segments_per_seq: int | None = None,
    pad_id: int | None = None,
    is_causal: bool = False,
    causal_alignment: Literal["top_left", "bottom_right"] | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    bidirectional: ArrayLike | None = None,
    branches: ArrayLike | None = None,
    query_offset: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    context_parallel: ContextParallel | None = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
    implementation: Names | None = None,
) -> jax.Array | tuple[jax.Array, ...]:
    """Attention within each document of a packed batch.

    A query sees a key if the segments, the lengths, the mask, causality and the window all allow
    it. Output and gradients are exactly zero at padding, and for a query that sees no key. Any
    sharding of any operand gives the same result: batch and heads follow `query`. Where
    ``jax.nn.dot_product_attention`` has an argument of the same name, the meaning is the same.

    Args:
        query: ``[batch, q_length, heads, head_dim]``. All three may leave out the batch.
        key: ``[batch, kv_length, kv_heads, head_dim]``; `kv_heads` divides `heads`.
        value: ``[batch, kv_length, kv_heads, value_dim]``.
        segments: ``[batch, length]`` ids, in which a document is a run of equal ids; a
            ``(q_ids, kv_ids)`` tuple for cross-attention, matched by id; a descriptor from
            `segment_descriptor` or from TransformerEngine; or None for one document a row.
        max_segments_per_seq: The most documents that a row may hold. None allows any number,
            which is slower if the ids are traced.
        pad_id: The id of padding in plain ids. Negative ids are always padding. None is 0, but a
            row that starts with 0 and has two more documents is then bad.
        is_causal: A query sees no key after its diagonal.
        causal_alignment: Where a document's diagonal lies if it has more or fewer keys than
            queries: through its first query and key, or through its last. Windows follow it. None
            is ``"top_left"``, but one query over several keys must say which it means.
        local_window_size: ``(left, right)``, or one integer for both: a query sees so many keys
            on each side of its diagonal, so ``(w, 0)`` sees ``w + 1``. A side may be None.
        bidirectional: ``[batch, kv_length]`` integers or bools. Within a document, a run of equal
            non-zero values is a block whose tokens all see each other, whatever causality and the
            window say: an image, the prefix of a prefix-LM, or a frame of video. It needs causal
            self-attention.
        branches: ``[batch, kv_length]`` integers. A document's leading zeros are a shared prefix,
            and each run of equal non-zero values after it is a branch. A branch sees what it would
            in a document of the prefix and itself alone. It needs causal self-attention.
        query_offset: An integer or ``[batch]``, which may be traced: the index among the keys of
            each row's first query, as in a cache. Causality and the window follow it. `segments`
            then describes the keys, and each query has the id of the key at its own index.
        scale: Multiplies the logits, and may be traced. The default is ``1 / sqrt(head_dim)``.
        bias: Added to the scaled logits; broadcasts to ``[batch, heads, q_length, kv_length]``.
        mask: Bools that broadcast like `bias`. True keeps.
        query_seq_lengths: ``[batch]``. The queries from this index on are padding.
        key_value_seq_lengths: ``[batch]``. The keys from this index on are padding.
        logits_soft_cap: The scaled logits become ``cap * tanh(logits / cap)``, before the bias.
            Only ``"xla"`` has it.
        sinks: ``[heads]`` logits; ``exp(sink)`` joins the softmax's denominator.
        dropout_rate: The share of attention weights to drop.
        dropout_key: A typed or raw JAX key; needed if `dropout_rate` is not 0.
        context_parallel: Shards the tokens over a mesh axis. Query, key, value, bias, mask, the
            results and a descriptor's ids are in its order. Plain ids, lengths,
            `bidirectional` and `branches` are not.
        return_residual: Also return the log-sum-exp of each query's logits and sink, as
            ``float32[batch, q_length, heads]``. It is ``-inf`` for a query that sees no key.
        return_max_logit: Also return the largest visible logit with its bias, ``float32[heads]``.
            It has no gradient.
        implementation: ``"te"`` runs TransformerEngine's fused kernel or raises. ``"xla"`` is
            plain JAX. ``("te", "xla")`` takes the first that can serve both passes. None is
            ``TE_COMPAT_IMPLEMENTATION`` if that is set, else ``"xla"`` without a GPU. On a GPU or
            over `te_compat.testing` it is ``"te"``, and what that cannot serve runs on ``"xla"``
            with one `FallbackWarning`.

    Returns:
        ``[batch, q_length, heads, value_dim]`` in the dtype of `query`. If the ids are traced, a
        bad row has NaN at every real token, and other rows are unaffected. If extra results are
        asked for, a tuple: the output, then the log-sum-exp, then the largest logit.

    Raises:
        SegmentError: A row is bad, and the arrays that show it are concrete.
        UnsupportedError: ``"te"`` was asked for and cannot compute this call right, or
            TransformerEngine is missing or broken.
        ArgumentError: An argument has the wrong type, shape or value.
    """
    is_one_row = all(getattr(array, "ndim", None) == 3 for array in (query, key, value))
    if is_one_row:
        query, key, value = (jnp.expand_dims(array, 0) for array in (query, key, value))
        segments, bidirectional, branches = _as_one_row((segments, bidirectional, branches))
    arguments = read_arguments(
        query,
        key,
        value,
        segments,
        max_segments_per_seq=max_segments_per_seq,
        pad_id=pad_id,
        is_causal=is_causal,
        causal_alignment=causal_alignment,
        local_window_size=local_window_size,
        bidirectional=bidirectional,
        branches=branches,
        query_offset=query_offset,
        scale=scale,
        bias=bias,
        mask=mask,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        context_parallel=context_parallel,
        return_residual=return_residual,
        return_max_logit=return_max_logit,
        implementation=implementation,
    )
    results = attend(arguments)
    if is_one_row:
        results = results.by_token(lambda array: array[0])
    extras = [result for result in (results.lse, results.max_logit) if result is not None]
    return (results.output, *extras) if extras else results.output


def _as_one_row(ids: Any) -> Any:
    """Ids of shape ``[length]`` with a batch axis."""
    if type(ids) is tuple:
        return tuple(map(_as_one_row, ids))
    if isinstance(ids, list):
        return ids if ids and hasattr(ids[0], "__len__") else [ids]
    return ids[None] if getattr(ids, "ndim", None) == 1 else ids
