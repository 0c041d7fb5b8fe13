"""``fused_attn``, ``fused_attn_thd`` and the gate. Each has the parameters of all releases."""

from typing import Any

import jax
import jax.numpy as jnp

from te_compat._src import scalars
from te_compat._src.dispatch.running import attend
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.layers import te_call, te_fields
from te_compat._src.patch import translation
from te_compat._src.patch.descriptor import SequenceDescriptor
from te_compat.errors import ArgumentError, UnsupportedError


@standard_flags()
def fused_attn(
    *,
    qkv: Any,
    bias: Any,
    sequence_descriptor: Any,
    seed: Any,
    attn_bias_type: Any,
    attn_mask_type: Any,
    qkv_layout: Any,
    softmax_type: Any = None,
    scaling_factor: Any,
    dropout_probability: Any,
    is_training: Any,
    max_segments_per_seq: Any = 1,
    window_size: Any = None,
    context_parallel_strategy: Any = "default",
    context_parallel_causal_load_balanced: Any = False,
    context_parallel_axis: Any = "",
    context_checkpoint_name: str = "context",
    softmax_offset: Any = None,
    stripe_size: Any = None,
    return_max_logit: Any = False,
) -> Any:
    layout = te_fields.layout(qkv_layout)
    count = 4 - (te_fields.stacked(layout) or 1)
    if not isinstance(qkv, tuple | list) or len(qkv) != count:
        raise ArgumentError(f"With qkv_layout={layout!r}, qkv must be a tuple of {count} arrays.")
    query, key, value = te_fields.unpack(layout, *qkv, *[None] * (3 - count))
    rate = scalars.real("dropout_probability", dropout_probability) if is_training else 0.0
    results = translation.attend(
        (query, key, value),
        sequence_descriptor,
        layout=layout,
        mask=te_fields.mask_options(attn_mask_type, window_size),
        limit=max_segments_per_seq,
        parallel=translation.context_parallel(
            context_parallel_axis,
            context_parallel_strategy,
            bool(context_parallel_causal_load_balanced),
            layout,
            query,
            stripe_size=stripe_size,
        ),
        scale=scaling_factor,
        bias=te_fields.post_scale_bias(attn_bias_type, bias, scaling_factor),
        sinks=_sinks(softmax_type, softmax_offset, query.shape[2]),
        dropout_rate=rate,
        dropout_key=_dropout_key(seed) if rate else None,
        return_max_logit=return_max_logit,
        checkpoint_name=context_checkpoint_name,
    )
    return (results.output, results.max_logit) if return_max_logit else results.output


def fused_attn_thd(
    *,
    qkv: Any,
    bias: Any,
    q_seq_lens: Any,
    kv_seq_lens: Any,
    q_seq_offsets: Any,
    kv_seq_offsets: Any,
    seed: Any,
    attn_bias_type: Any,
    attn_mask_type: Any,
    qkv_layout: Any,
    scaling_factor: Any,
    dropout_probability: Any,
    is_training: Any,
    max_segments_per_seq: Any = 1,
    window_size: Any = None,
    context_parallel_strategy: Any = "default",
    context_parallel_causal_load_balanced: Any = False,
    context_parallel_axis: Any = "",
    softmax_offset: Any = None,
    return_max_logit: Any = False,
) -> Any:
    return fused_attn(
        qkv=qkv,
        bias=bias,
        sequence_descriptor=SequenceDescriptor(
            (q_seq_lens, kv_seq_lens), (q_seq_offsets, kv_seq_offsets)
        ),
        seed=seed,
        attn_bias_type=attn_bias_type,
        attn_mask_type=attn_mask_type,
        qkv_layout=qkv_layout,
        scaling_factor=scaling_factor,
        dropout_probability=dropout_probability,
        is_training=is_training,
        max_segments_per_seq=max_segments_per_seq,
        window_size=window_size,
        context_parallel_strategy=context_parallel_strategy,
        context_parallel_causal_load_balanced=context_parallel_causal_load_balanced,
        context_parallel_axis=context_parallel_axis,
        softmax_offset=softmax_offset,
        return_max_logit=return_max_logit,
    )


def _sinks(softmax_type: Any, offset: Any, heads: int) -> Any:
    kind = None if softmax_type is None else te_fields.softmax_type(softmax_type)
    has_offset = offset is not None and offset.size > 0
    if kind != "vanilla" and has_offset != (kind == "learnable"):
        raise ArgumentError(
            f"softmax_type is {kind or 'not given'}, but the call has "
            f"{'a' if has_offset else 'no'} softmax_offset. For sinks, pass both it and "
            "AttnSoftmaxType.LEARNABLE_SOFTMAX to fused_attn. Otherwise pass neither."
        )
    if kind == "learnable":
        return offset.reshape(-1)
    return jnp.zeros(heads, jnp.float32) if kind == "off_by_one" else None


def _dropout_key(seed: Any) -> jax.Array:
    """TE takes one key, or one for each device. The first is enough here."""
    if seed is None:
        raise ArgumentError("Dropout needs a seed, such as jax.random.PRNGKey(0).")
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed.reshape(-1)[0]
    words = jnp.asarray(seed).astype(jnp.uint32).reshape(-1)
    # Every word of an rbg key counts: those of its small seeds begin alike.
    return words[: 4 if seed.shape[-1:] == (4,) else 2]


def is_fused_attn_kernel_available(
    *,
    is_training: Any = True,
    batch_size: int = 1,
    q_dtype: Any,
    kv_dtype: Any,
    qkv_layout: Any,
    attn_bias_type: Any,
    attn_mask_type: Any,
    softmax_type: Any = "vanilla",
    dropout_probability: Any,
    q_num_heads: int,
    kv_num_heads: int | None,
    q_max_seqlen: int,
    kv_max_seqlen: int,
    head_dim_qk: int,
    head_dim_v: int | None = None,
    window_size: Any = None,
    return_max_logit: Any = False,
    bottom_right_diagonal: Any = None,
    bias_batch: int | None = None,
    bias_heads: int | None = None,
    bias_seqlen_q: int | None = None,
    bias_seqlen_kv: int | None = None,
    max_segments_per_seq: int | None = None,
    is_context_parallel: Any = False,
) -> bool:
    """Whether such a call runs on the fused kernel under the patch, with or without polyfills.

    Context parallelism, which 1.12 asks about, takes what one device takes.
    """
    if jnp.dtype(q_dtype) != jnp.dtype(kv_dtype):
        return False
    shape: Any = jax.ShapeDtypeStruct
    mask = te_fields.mask_options(attn_mask_type, window_size)
    if bottom_right_diagonal is not None:
        mask = mask._replace(alignment="bottom_right" if bottom_right_diagonal else "top_left")
    keys = batch_size, kv_max_seqlen, kv_num_heads or q_num_heads
    floats = dict(
        query=shape((batch_size, q_max_seqlen, q_num_heads, head_dim_qk), q_dtype),
        key=shape((*keys, head_dim_qk), q_dtype),
        value=shape((*keys, head_dim_v or head_dim_qk), q_dtype),
    )
    if te_fields.bias_type(attn_bias_type) != "no_bias":
        logits = bias_seqlen_q or q_max_seqlen, bias_seqlen_kv or kv_max_seqlen
        floats["bias"] = shape((bias_batch or 1, bias_heads or q_num_heads, *logits), q_dtype)
    if te_fields.softmax_type(softmax_type) != "vanilla":
        floats["sinks"] = shape((q_num_heads,), jnp.float32)
    is_packed = te_fields.is_packed(te_fields.layout(qkv_layout))
    slots = (max_segments_per_seq or 2) if is_packed else 1
    rate = dropout_probability if is_training else 0.0

    def call(floats: dict[str, Any], lengths: Any, offsets: Any) -> jax.Array:
        read = te_call.reader(
            **floats,
            mask=mask,
            max_segments_per_seq=slots,
            dropout_rate=rate,
            dropout_key=jax.random.key(0),
            # Without head_dim_v, this is where 1.12 has is_context_parallel.
            return_max_logit=bool(return_max_logit and head_dim_v),
            implementation="te",
        )
        described = SequenceDescriptor(lengths, offsets if is_packed else None)
        return attend(read(described if is_packed or mask.has_padding else None)).output.sum()

    counts = (shape((batch_size, slots), jnp.int32),) * 2
    try:
        te_fields.check_lone_query(mask, q_max_seqlen, kv_max_seqlen)
    except ArgumentError:
        return False
    try:
        with standard_flags():
            jax.eval_shape(jax.grad(call) if is_training else call, floats, counts, counts)
    except UnsupportedError:
        return False
    return True
