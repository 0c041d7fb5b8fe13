"""Padding as loaders really leave it: full of NaN, inside a document, or hidden by a huge bias."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks, gaps
from harness.checks import Shape
from te_compat import SegmentError, check_segments, fused_attention
from tests.context import split

SHAPE = Shape(batch=2, q_length=136, kv_heads=2)
LENGTHS = np.int32([70, 129])
IDS = (np.arange(136) < LENGTHS[:, None]) * (1 + (np.arange(136) >= 40)).astype(np.int32)


def poisoned(operands, d_output, padding=IDS == 0):
    spoil = {name: checks.with_nan_at(padding, array) for name, array in operands.items()}
    return spoil, checks.with_nan_at(padding, d_output)


@pytest.mark.smoke
@pytest.mark.parametrize("is_causal", [False, True])
def test_nan_past_the_lengths_stays_there(implementation, is_causal):
    operands, d_output = SHAPE.draw()
    options = dict(is_causal=is_causal, query_seq_lengths=LENGTHS, key_value_seq_lengths=LENGTHS)
    spoiled, cotangent = poisoned(operands, d_output)
    run = checks.prepared(implementation, spoiled, None, cotangent, **options)
    want = checks.expected(operands, d_output, np.ones_like(IDS), **options)
    checks.assert_right(run(spoiled, None, cotangent), *want)


@pytest.mark.te
@pytest.mark.usefixtures("a100")
def test_nan_in_padding_stays_there_without_a_packed_kernel():
    operands, d_output = SHAPE.draw()
    spoiled, cotangent = poisoned(operands, d_output)
    run = checks.prepared("te", spoiled, IDS, cotangent, max_segments_per_seq=2)
    checks.assert_right(run(spoiled, IDS, cotangent), *checks.expected(operands, d_output, IDS))


def test_nan_in_padding_stays_out_of_a_scales_gradient(implementation):
    operands, d_output = SHAPE.draw()

    @jax.jit
    def gradient(scale, operands):
        def attend(scale):
            options = dict(scale=scale, max_segments_per_seq=2, implementation=implementation)
            return fused_attention(**operands, segments=IDS, **options)

        return jax.vjp(attend, scale)[1](d_output)[0]

    if not gaps.refusal(implementation, "backward", lambda: gradient(0.1, operands)):
        clean = gradient(0.1, operands)
        np.testing.assert_allclose(gradient(0.1, poisoned(operands, d_output)[0]), clean, 0.05)


@pytest.mark.parametrize("huge", [-1e9, jnp.finfo(jnp.bfloat16).min], ids=["1e9", "lowest"])
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.thorough)])
def test_a_huge_bias_on_all_of_a_querys_keys_changes_nothing(implementation, huge, dtype):
    """Hugging Face hides left padding so, and under causality a padded query has no other key."""
    operands, d_output = SHAPE.draw()
    keeps = np.arange(136) >= np.c_[[5, 0]]
    bias = np.where(keeps, 0, float(huge)).astype(jnp.dtype(dtype))[:, None, None]
    attend = checks.attention(implementation, is_causal=True, bias=bias)
    got = jax.jit(checks.both_passes(attend, checks.has_backward(implementation)))(
        operands, None, d_output
    )
    checks.assert_right(got, *checks.expected(operands, d_output, keeps + 1, is_causal=True))


def test_beside_a_huge_bias_the_sink_takes_all_weight(implementation):
    operands, _ = Shape(batch=1, extras={"sinks": (4,)}).draw()
    bias = jnp.full((1, 1, 1, 136), jnp.finfo(jnp.bfloat16).min, jnp.bfloat16)
    options = dict(bias=bias, return_residual=True, implementation=implementation)
    output, lse = fused_attention(**operands, **options)
    assert not checks.as_float(output).any()
    np.testing.assert_allclose(lse, np.broadcast_to(operands["sinks"], lse.shape), atol=1e-3)


HOLES = np.int32([[1, 1, 0, 1, 1, 2, 2, 0], [3, 0, 0, 3, 4, 0, 4, 3]])


@pytest.mark.parametrize(
    "options",
    [
        dict(is_causal=True),
        dict(local_window_size=(2, 1), return_residual=True, return_max_logit=True),
        dict(context_parallel=split("all_to_all", 2, "contiguous")),
    ],
    ids=["causal", "window", "ranks"],
)
def test_equal_ids_with_padding_between_are_one_document(implementation, options):
    operands, d_output = Shape(batch=2, q_length=8).draw()
    filled = np.int32([[1, 1, 1, 1, 1, 2, 2, 0], [3, 3, 3, 3, 4, 4, 4, 3]])
    real = (HOLES > 0)[:, None, :, None] & (HOLES > 0)[:, None, None]
    attend = checks.attention(implementation, max_segments_per_seq=3, **options)
    passes = checks.both_passes(lambda x, _: attend(x, HOLES), checks.has_backward(implementation))
    spoiled, cotangent = poisoned(operands, d_output, HOLES == 0)
    want = checks.expected(operands, d_output, filled, mask=real, **options)
    checks.assert_right(jax.jit(passes)(spoiled, None, cotangent), *want)


@pytest.mark.parametrize("sides", [1, 2])
def test_a_traced_hole_is_a_bad_row_that_names_mask(sides):
    ids = np.int32([[1, 1, 0, 1, 1], [1, 1, 2, 2, 0]])
    segments = ids if sides == 1 else (np.ones_like(ids), ids)
    with pytest.raises(SegmentError, match=r"row 0: padding inside a document.* mask="):
        check_segments(segments)
    operands, _ = Shape(batch=2, q_length=5).draw()
    output = checks.as_float(jax.jit(checks.attention("xla"))(operands, segments))
    assert np.isnan(output[0]).all() and np.isfinite(output[1]).all()
