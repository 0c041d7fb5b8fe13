"""Calls of TransformerEngine's own names, as a program makes them."""

from functools import partial

import numpy as np

from harness import checks, raw_te

SHAPE = checks.Shape(batch=2, q_length=128)
OPERANDS, D_OUTPUT = SHAPE.draw()
PACKED = np.int32([np.repeat([1, 2, 3, 0], [50, 30, 40, 8]), np.repeat([0, 7, 4], [8, 60, 60])])
"""With left padding, and ids that TransformerEngine misreads."""
PADDED = np.int32(np.arange(128) < np.c_[[100, 128]])
WHOLE = np.ones_like(PADDED)


def hidden(ids, **options):
    """TransformerEngine's dense mask for these documents."""
    return ~checks.visibility(ids, **options)


def by_ids(ids, **keywords):
    return raw_te.module().SequenceDescriptor.from_segment_ids_and_pos(ids, **keywords)


def fused_attn(operands, described, mask_type="PADDING_CAUSAL", layout="BSHD_BSHD_BSHD", **others):
    te = raw_te.module()
    arguments = dict(
        qkv=(operands["query"], operands["key"], operands["value"]),
        bias=None,
        sequence_descriptor=described,
        seed=None,
        attn_bias_type=te.AttnBiasType.NO_BIAS,
        attn_mask_type=getattr(te.AttnMaskType, f"{mask_type}_MASK"),
        qkv_layout=te.QKVLayout[layout],
        scaling_factor=0.125,
        dropout_probability=0.0,
        is_training=True,
    )
    return te.fused_attn(**arguments | others)


packed_attn = partial(fused_attn, layout="THD_THD_THD", max_segments_per_seq=3)


def layer(**fields):
    heads = dict(head_dim=64, num_attention_heads=4, num_gqa_groups=4)
    fields = heads | dict(transpose_batch_sequence=False) | fields
    return raw_te.module("flax").DotProductAttention(**fields)


def through(layer, variables=None):
    def attend(operands, described):
        return layer.apply(
            variables or {}, *map(operands.get, ("query", "key", "value")), described
        )

    return attend


def check(attend, given, ids, *, operands=OPERANDS, on="te", uses="", **options):
    """``attend(operands, given)`` is right for `ids` in both passes, and has no callback."""
    backward = checks.has_backward(on, uses)
    function = checks.both_passes(attend, backward)
    program = checks.compiled(on, function, operands, given, D_OUTPUT, backward=backward)
    want, visible = checks.expected(operands, D_OUTPUT, ids, **{"is_causal": True} | options)
    checks.assert_right(program(operands, given, D_OUTPUT), want, visible)
