"""What ``DotProductAttention`` runs under the patch. TE's other attention layers call that one."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from te_compat._src import scalars
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.layers import softmax_offset, te_fields
from te_compat._src.patch import enums, spellings, translation
from te_compat._src.patch.defaults import Habits
from te_compat._src.te import loading, signatures

NEWER_FIELDS: dict[str, Any] = {
    "window_size": None,
    "max_segments_per_seq": 1,
    "context_parallel_causal_load_balanced": False,
    "context_parallel_axis": "",
    "context_parallel_strategy": "DEFAULT",
    "context_checkpoint_name": "context",
    "softmax_type": "vanilla",
    "score_mod": None,
    "score_mod_bprop": None,
    "return_max_logit": False,
}
"""Those that came after 1.10, with their defaults."""
SERVED_FIELDS = {
    *("head_dim", "num_attention_heads", "num_gqa_groups", "attention_dropout", "attn_mask_type"),
    *("attn_bias_type", "dtype", "dropout_rng_name", "float32_logits", "qkv_layout"),
    *("scale_factor", "transpose_batch_sequence", "parent", "name"),
    *(name for name in NEWER_FIELDS if name not in spellings.SCORE_MOD),
}


def served_call(
    installed: dict[str, Any], habits: Habits, theirs: Callable[..., Any]
) -> Callable[..., Any]:
    """The layer's ``__call__``. `installed` has the fields of the release, with their defaults."""
    fields = NEWER_FIELDS | installed
    unserved = {name: default for name, default in fields.items() if name not in SERVED_FIELDS}

    def DotProductAttention(
        *,
        self: Any,
        query: Any,
        key: Any = None,
        value: Any = None,
        sequence_descriptor: Any = None,
        bias: Any = None,
        deterministic: Any = False,
        mask: Any = None,
    ) -> Any:
        described = te_fields.descriptor_or_mask(sequence_descriptor, mask)
        return _attend(self, habits, (query, key, value), described, bias, deterministic)

    ours = spellings.served_by(DotProductAttention, theirs, spellings.SCORE_MOD[2:])

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if used := spellings.in_use({name: getattr(self, name) for name in unserved}, unserved):
            spellings.leave_to_te("DotProductAttention", used, installed)
            return theirs(self, *args, **kwargs)
        return ours(self, *args, **kwargs)

    return call


@standard_flags()
def _attend(
    layer: Any,
    habits: Habits,
    arrays: tuple[Any, ...],
    described: Any,
    bias: Any,
    deterministic: Any,
) -> Any:
    def swapped(array: Any) -> Any:
        return array.swapaxes(0, 1) if layer.transpose_batch_sequence else array

    layout = te_fields.layout(layer.qkv_layout)
    query, key, value = map(swapped, te_fields.unpack(layout, *arrays))
    is_fused = cache(partial(_te_fuses, layer, habits, query, key, value, bias, deterministic))
    mask = te_fields.mask_options(layer.attn_mask_type, layer.window_size)
    if hasattr(described, "shape"):
        mask = _as_te_reads_it(mask, layer.window_size, query.shape[1], is_fused)
    # With a stacked layout, every release goes by the field.
    by_field = habits.scales_by_field or te_fields.stacked(layout)
    size = layer.head_dim if by_field else query.shape[3]
    scale = size**-0.5 if layer.scale_factor is None else layer.scale_factor
    rate = 0.0 if deterministic else scalars.real("attention_dropout", layer.attention_dropout)
    results = translation.attend(
        (query, key, value),
        described,
        layout=layout,
        mask=mask,
        limit=layer.max_segments_per_seq,
        parallel=translation.context_parallel(
            layer.context_parallel_axis,
            layer.context_parallel_strategy,
            bool(layer.context_parallel_causal_load_balanced),
            layout,
            query,
            is_init=layer.is_initializing(),
        ),
        is_init=layer.is_initializing(),
        scale=scale,
        bias=te_fields.post_scale_bias(layer.attn_bias_type, bias, scale),
        sinks=softmax_offset.sinks(layer, layer.softmax_type, query.shape[2], is_fused),
        dropout_rate=rate,
        dropout_key=layer.make_rng(layer.dropout_rng_name) if rate else None,
        return_max_logit=layer.return_max_logit,
        implementation=None if _wants_kernel(default=True) else "xla",
        checkpoint_name=layer.context_checkpoint_name,
    )
    output = swapped(results.output)
    return (output, results.max_logit) if layer.return_max_logit else output


def _as_te_reads_it(
    mask: te_fields.MaskOptions, window_size: Any, q_length: int, is_fused: Callable[[], bool]
) -> te_fields.MaskOptions:
    """TE's unfused attention follows a dense mask in three calls where its kernel does not."""
    is_top_left = mask.alignment == "top_left"
    if mask.is_causal and not mask.has_padding and (window_size is not None or not is_top_left):
        return mask._replace(has_padding=not is_fused())
    is_step = q_length == 1 and mask.has_padding and is_top_left and mask.window == (None, 0)
    return te_fields.mask_options("padding", None) if is_step and not is_fused() else mask


def _wants_kernel(default: bool) -> bool:
    return bool(int(os.getenv("NVTE_FUSED_ATTN", int(default))))


def _te_fuses(
    layer: Any, habits: Habits, query: Any, key: Any, value: Any, bias: Any, deterministic: Any
) -> bool:
    """Whether TE's own layer would run this call on its kernel."""
    if not _wants_kernel(habits.fuses):
        return False
    te, dtype = loading.module("attention"), query.dtype
    if habits.chooses_by_dtype:
        dtype = layer.dtype or "float32"
    bias_type = layer.attn_bias_type or ("no_bias" if bias is None else "post_scale_bias")
    question = dict(
        is_training=not deterministic,
        batch_size=len(query),
        q_dtype=dtype,
        kv_dtype=dtype,
        qkv_layout=te.QKVLayout[te_fields.layout(layer.qkv_layout).upper()],
        attn_bias_type=te.AttnBiasType[te_fields.bias_type(bias_type).upper()],
        attn_mask_type=enums.canonicalize_attn_mask_type(layer.attn_mask_type),
        softmax_type=te.AttnSoftmaxType.from_str(te_fields.softmax_type(layer.softmax_type)),
        dropout_probability=layer.attention_dropout,
        q_num_heads=query.shape[2],
        kv_num_heads=key.shape[2],
        q_max_seqlen=query.shape[1],
        kv_max_seqlen=key.shape[1],
        head_dim=query.shape[3],
        head_dim_qk=query.shape[3],
        head_dim_v=value.shape[3],
        window_size=layer.window_size and tuple(layer.window_size),
        max_segments_per_seq=layer.max_segments_per_seq,
    )
    if bias is not None:
        names = "bias_batch", "bias_heads", "bias_seqlen_q", "bias_seqlen_kv"
        question |= zip(names, ((1,) * 4 + bias.shape)[-4:], strict=True)
    try:
        return bool(
            signatures.call(loading.unpatched(te.is_fused_attn_kernel_available), **question)
        )
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return False  # The release cannot even ask about this call.
