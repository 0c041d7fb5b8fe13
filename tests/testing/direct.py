"""Calls TransformerEngine's public `fused_attn`, from 2.1, with any layout, mask and option."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np

from harness import checks, raw_te


def attend(operands, spans=None, *, mask="NO_MASK", layout="BSHD_BSHD_BSHD", **options):
    """`spans` has the documents' lengths, and for packed input their offsets too."""
    te = raw_te.module()
    query, key, value = (operands[name] for name in ("query", "key", "value"))
    qkv = query, key, value
    if "3HD" in layout:
        qkv = (jnp.stack(qkv, axis=2),)
    elif "2HD" in layout:
        qkv = query, jnp.stack(qkv[1:], axis=2)
    if layout.startswith("T"):
        lengths, offsets = map(jnp.asarray, spans)
        described = te.SequenceDescriptor.from_seqlens_and_offsets(lengths, offsets)
        options.setdefault("max_segments_per_seq", lengths.shape[1])
    else:
        full = tuple(jnp.full(len(x), x.shape[1], jnp.int32) for x in (query, key))
        described = te.SequenceDescriptor.from_seqlens(full if spans is None else spans)
    if "softmax_type" in inspect.signature(te.fused_attn).parameters:
        options["softmax_type"] = te.AttnSoftmaxType.VANILLA_SOFTMAX
    defaults = dict(seed=None, dropout_probability=0.0, is_training=True)
    return te.fused_attn(
        qkv,
        operands.get("bias"),
        described,
        attn_bias_type=te.AttnBiasType["POST_SCALE_BIAS" if "bias" in operands else "NO_BIAS"],
        attn_mask_type=te.AttnMaskType[mask],
        qkv_layout=te.QKVLayout[layout],
        scaling_factor=query.shape[-1] ** -0.5,
        **defaults | options,
    )


def packed(operands, spans, layout="THD_THD_THD", **options):
    return attend(operands, spans, mask="PADDING_CAUSAL_MASK", layout=layout, **options)


def spans_of(lengths):
    """Documents of these lengths, laid end to end from the start of each row."""
    lengths = np.int32(lengths)
    offsets = np.where(lengths > 0, lengths.cumsum(axis=1) - lengths, -1).astype(np.int32)
    return lengths, np.pad(offsets, ((0, 0), (0, 1)), constant_values=-1)


def ids_of(lengths, row_length):
    rows = [np.repeat(np.arange(len(row)) + 1, row) for row in lengths]
    return np.int32([np.pad(row, (0, row_length - len(row))) for row in rows])


def both_passes(function, operands, spans, d_output, **options):
    passes = checks.both_passes(lambda operands, spans: function(operands, spans, **options))
    return jax.jit(passes)(operands, spans, d_output)
