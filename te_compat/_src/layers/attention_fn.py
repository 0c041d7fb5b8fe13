"""`attention_fn`: `fused_attention` in the form that flax's multi-head layers call."""

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp

from te_compat._src.attention import fused_attention
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.segments.sources import is_descriptor
from te_compat.errors import ArgumentError, UnsupportedError


def attention_fn(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    *,
    is_causal: bool = False,
    segments: Any = None,
    **options: Any,
) -> jax.Array:
    """For ``attention_fn=`` of ``MultiHeadDotProductAttention`` and ``nnx.MultiHeadAttention``.

    Bind the options of `fused_attention` with ``functools.partial``. The softmax is always
    computed in float32, and a query that sees no key gives zero.

    Args:
        query: ``[batch..., q_length, heads, head_dim]``, with any number of batch axes.
        mask: One of flax's masks, in which nonzero keeps. It can also carry the segments through
            the layer, as a descriptor or as integer ids of shape ``[batch, length]``.
        segments: As for `fused_attention`. Ids may have the query's batch axes.

    Raises:
        UnsupportedError: The layer asks for what no fused attention has: broadcast dropout, the
            attention weights, its own einsums or input positions.
    """
    # NNX passes is_causal in every call, which would silently override one that partial has bound.
    layer = sys._getframe(1).f_locals.get("self")
    bound = getattr(getattr(layer, "attention_fn", None), "keywords", {})
    is_causal = is_causal or bound.get("is_causal", False)
    rate = 0.0 if deterministic else dropout_rate
    einsums = qk_attn_weights_einsum, attn_weights_value_einsum
    _refuse(rate and broadcast_dropout, "broadcast dropout", "Set broadcast_dropout=False")
    _refuse(module is not None, "sow_weights", "Use flax's own attention to look at the weights")
    _refuse(einsums != (None, None), "custom einsums", "Leave both einsum classes out")
    _refuse(
        options.pop("input_positions", None) is not None,
        "input_positions",
        "Wrap attention_fn in a function that applies them to query and key",
    )
    if options.get("return_residual") or options.get("return_max_logit"):
        raise ArgumentError("flax's layers take the output alone. Call fused_attention for more.")

    with standard_flags():
        dtype = dtype or jnp.result_type(query, key, value)
        _refuse(
            not _has_precision(precision, dtype),
            f"precision={precision} for float32",
            "Leave precision out, and set jax_default_matmul_precision for the whole step",
        )
        batch = query.shape[:-3]
        if _carries_segments(mask, query, key):
            if segments is not None:
                raise ArgumentError("Both mask and segments hold segments. Pass one of them.")
            mask, segments = None, mask
        if mask is not None:
            mask = _flattened(jnp.asarray(mask) != 0, batch)
        if mask is not None and query.shape[-3] == 1 < key.shape[-3] and is_causal:
            mask, is_causal = _for_decoding(mask, options.pop("local_window_size", None)), False
        query, key, value = (_flattened(x.astype(dtype), batch) for x in (query, key, value))
        if hasattr(segments, "shape") and len(batch) != 1:
            segments = segments.reshape(-1, segments.shape[-1])
        output = fused_attention(
            query,
            key,
            value,
            segments,
            bias=None if bias is None else _flattened(jnp.asarray(bias), batch),
            mask=mask,
            is_causal=is_causal,
            dropout_rate=rate,
            dropout_key=dropout_rng if rate else None,
            **options,
        )
        return output.reshape(*batch, *output.shape[1:])


def _refuse(is_asked_for: Any, feature: str, suggestion: str) -> None:
    if is_asked_for:
        found = f"te_compat.flax.attention_fn with {feature}"
        raise UnsupportedError(feature, "flax's own attention", found, f"{suggestion}.")


def _has_precision(precision: Any, dtype: Any) -> bool:
    """Products of 16-bit numbers are exact, and a CPU has one precision."""
    if precision is None or jnp.dtype(dtype).itemsize <= 2 or jax.default_backend() == "cpu":
        return True
    is_highest = jax.config.jax_default_matmul_precision in ("highest", "float32")
    return is_highest or precision in ("default", jax.lax.Precision.DEFAULT)


def _carries_segments(mask: Any, query: Any, key: Any) -> bool:
    if mask is None or is_descriptor(mask):
        return mask is not None
    shape = getattr(mask, "shape", None)
    if shape != query.shape[:-2] or len(shape) != 2 or mask.dtype.kind not in "iu":
        return False
    if shape == (query.shape[-3], key.shape[-3]):
        raise ArgumentError(
            f"An integer mask of shape {shape} could be segment ids or a dense mask. Pass "
            "segment_descriptor(ids), or a bool mask."
        )
    return True


def _for_decoding(mask: jax.Array, window: Any) -> jax.Array:
    """While a layer decodes, its mask is the causal one, and its last key is the diagonal."""
    left = window[0] if isinstance(window, tuple | list) else window
    if left is None:
        return mask
    keys = jnp.arange(mask.shape[-1])
    return mask & (keys >= jnp.where(mask, keys, 0).max(axis=-1, keepdims=True) - left)


def _flattened(array: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """`array` with one batch axis before its last three. That axis is 1 if it is broadcast."""
    shape = (1,) * max(len(batch) + 3 - array.ndim, 0) + array.shape
    if len(batch) > 1 and math.prod(shape[:-3]) > 1:
        array = jnp.broadcast_to(array, (*batch, *shape[-3:]))
    return array.reshape(-1, *shape[-3:])
