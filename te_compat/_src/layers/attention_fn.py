"""`attention_fn`: `fused_attention` in the form that flax's multi-head layers call."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from te_compat._src.attention import Keywords, fused_attention
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.layers import flax_masks
from te_compat._src.segments.arrays import as_array
from te_compat._src.segments.sources import is_descriptor
from te_compat._src.segments.spans import Sizes
from te_compat._src.segments.types import SegmentsLike
from te_compat.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Arguments = ParamSpec("_Arguments")


class _BoundKeywords(Keywords, total=False):
    segments: SegmentsLike | None


def make_attention_fn(**options: "Unpack[_BoundKeywords]") -> Callable[..., jax.Array]:
    """`attention_fn` with these options of `fused_attention`, which no layer can override.

    A layer that is called with ``is_causal=True`` is causal, whatever is bound here.
    """

    @functools.wraps(_attention_fn)  # linen passes only the arguments that the signature names.
    def bound(*arrays: Any, **from_layer: Any) -> jax.Array:
        is_causal = from_layer.get("is_causal", False) or options.get("is_causal", False)
        keywords: dict[str, Any] = {**from_layer, **options, "is_causal": is_causal}
        return _attention_fn(*arrays, **keywords)

    return bound


def _guarding_is_causal(
    function: Callable[_Arguments, jax.Array],
) -> Callable[_Arguments, jax.Array]:
    """NNX passes ``is_causal=False`` in every call, which replaces what ``partial`` has bound.

    The bound value is lost. But ``partial`` puts its keywords before the caller's, so nothing was
    bound if ``is_causal`` follows the layer's ``mask``. linen, which alone passes
    ``force_fp32_for_softmax``, never passes ``is_causal``.
    """

    @functools.wraps(function)
    def guarded(*arrays: _Arguments.args, **keywords: _Arguments.kwargs) -> jax.Array:
        names = list(keywords)
        if keywords.get("is_causal") is False and "force_fp32_for_softmax" not in names:
            before = names[: names.index("is_causal")]
            if "mask" not in before or {"dropout_rate", "deterministic"} & {*names} - {*before}:
                raise ArgumentError(
                    "is_causal=False may be meant, or NNX may have put it in place of an "
                    "is_causal=True that functools.partial had bound. Bind the options with "
                    "te_compat.flax.make_attention_fn(is_causal=...), which no layer overrides."
                )
        return function(*arrays, **keywords)

    return guarded


def _attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: ArrayLike | None = None,
    mask: SegmentsLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    *,
    is_causal: bool = False,
    segments: SegmentsLike | None = None,
    **options: Any,
) -> jax.Array:
    """For ``attention_fn=`` of ``MultiHeadDotProductAttention`` and ``nnx.MultiHeadAttention``.

    Bind the options of `fused_attention` with `make_attention_fn`. The softmax is always
    computed in float32, and a query that sees no key gives zero.

    Args:
        query: ``[batch..., q_length, heads, head_dim]``, with any number of batch axes.
        mask: One of flax's masks, in which nonzero keeps. It can also carry the segments through
            the layer, as a descriptor or as ids of shape ``[batch..., length]``.
        segments: As for `fused_attention`. Ids may have the query's batch axes.

    Raises:
        UnsupportedError: The layer asks for what no fused attention has: broadcast dropout, the
            attention weights, its own einsums or input positions.
    """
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
        reading = flax_masks.read(mask, query, key)
        carried, mask, is_bad = reading.segments, reading.keeps, reading.is_bad
        if carried is not None and segments is not None:
            raise ArgumentError("Both mask and segments hold segments. Pass one of them.")
        segments = _with_one_batch_axis(segments if carried is None else carried, batch)
        for name in {"bidirectional", "branches"} & set(options):
            options[name] = _with_one_batch_axis(options[name], batch)
        offset = options.get("query_offset")
        if offset is not None and len(batch) > 1 and np.shape(offset) == batch:
            options["query_offset"] = as_array("query_offset", offset).reshape(-1)
        mask = None if mask is None else _flattened(mask, batch)
        if mask is not None and offset is None and query.shape[-3] == 1 < key.shape[-3]:
            is_causal, sizes = False, Sizes(math.prod(batch), 1, key.shape[-3])
            options = flax_masks.for_decoding(mask, sizes, options)
        query, key, value = (_flattened(x.astype(dtype), batch) for x in (query, key, value))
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
        output = output.reshape(*batch, *output.shape[1:])
        return output if is_bad is None else jnp.where(is_bad, jnp.nan, output)


attention_fn = _guarding_is_causal(_attention_fn)
attention_fn.__name__ = attention_fn.__qualname__ = "attention_fn"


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


def _with_one_batch_axis(segments: Any, batch: tuple[int, ...]) -> Any:
    if segments is None or is_descriptor(segments) or len(batch) == 1:
        return segments
    if isinstance(segments, tuple):
        return tuple(_with_one_batch_axis(side, batch) for side in segments)
    ids = segments if hasattr(segments, "shape") else as_array("segments", segments)
    return ids.reshape(-1, ids.shape[-1])


def _flattened(array: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """`array` with one batch axis before its last three. That axis is 1 if it is broadcast."""
    shape = (1,) * max(len(batch) + 3 - array.ndim, 0) + array.shape
    if len(batch) > 1 and math.prod(shape[:-3]) > 1:
        array = jnp.broadcast_to(array, (*batch, *shape[-3:]))
    return array.reshape(-1, *shape[-3:])
