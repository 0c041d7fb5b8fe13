"""TransformerEngine's public calls as a user makes them, with nothing of te_compat in between."""

import inspect
from importlib import import_module

from harness.environment import current


def module(name="attention"):
    return import_module(f"transformer_engine.jax.{name}")


def has_descriptor():
    return current.kernel != "none" and hasattr(module(), "SequenceDescriptor")


def _call(function, **offered):
    names = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in names})


def make_descriptor(factory, **fields):
    function = getattr(module().SequenceDescriptor, factory)
    return _call(function, is_thd=True, is_segment_ids_reordered=False, **fields)


def guard(**resources):
    sharding = module("sharding")
    return sharding.global_shard_guard(sharding.MeshResource(**resources))


def fused_attn(operands, descriptor, limit, *, window=None, layout="THD_THD_THD", **others):
    """Causal attention with padding. From 2.7 to 2.11 it needs a `guard`, lowering included."""
    te = module()
    softmax = "LEARNABLE_SOFTMAX" if "sinks" in operands else "VANILLA_SOFTMAX"
    return _call(
        te.fused_attn,
        qkv=(operands["query"], operands["key"], operands["value"]),
        bias=None,
        sequence_descriptor=descriptor,
        seed=None,
        attn_bias_type=te.AttnBiasType.NO_BIAS,
        attn_mask_type=te.AttnMaskType.PADDING_CAUSAL_MASK,
        qkv_layout=te.QKVLayout[layout],
        softmax_type=hasattr(te, "AttnSoftmaxType") and te.AttnSoftmaxType[softmax],
        softmax_offset=operands["sinks"].reshape(1, -1, 1, 1) if "sinks" in operands else None,
        scaling_factor=operands["query"].shape[-1] ** -0.5,
        dropout_probability=0.0,
        is_training=True,
        max_segments_per_seq=limit,
        window_size=window,
        **others,
    )


def flax_layer(operands, descriptor, limit, *, window=None, layer=None):
    """The same through the layer. Before 2.10 it fuses only with NVTE_FUSED_ATTN=1."""
    _, _, heads, size = operands["query"].shape
    typed = {"dtype": operands["query"].dtype} if current.before("2.12") else {}
    layer = (layer or module("flax").DotProductAttention)(
        head_dim=size,
        num_attention_heads=heads,
        num_gqa_groups=operands["key"].shape[2],
        window_size=window,
        attn_mask_type="padding_causal",
        qkv_layout="thd_thd_thd",
        transpose_batch_sequence=False,
        max_segments_per_seq=limit,
        **typed,
    )
    return layer.apply({}, operands["query"], operands["key"], operands["value"], descriptor)
