"""Padding as loaders really leave it: full of NaN, inside a document, or hidden by a huge bias."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks, gaps
from harness.checks import Shape
from harness.environment import current
from te_compat import SegmentError, check_segments, fused_attention, testing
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
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kv_length", "options"),
    [
        (400, dict(is_causal=True)),
        (400, dict(local_window_size=(40, 0))),
        (400, dict(dropout_rate=0.5, dropout_key=np.uint32([1, 2]))),
        (530, dict(is_causal=True)),
        (270, {}),
    ],
    ids=["causal", "window", "dropout", "more keys", "fewer keys"],
)
def test_one_odd_number_anywhere_in_padding_stays_there(kv_length, options):
    """Only the ends of a row's results are looked at, so each token of padding must show there."""
    shape, rng = Shape(2, 400, kv_length, heads=2, kv_heads=1), np.random.default_rng(0)
    operands, d_output = shape.draw()

    def attend(operands, ends):
        lengths = dict(query_seq_lengths=ends[0], key_value_seq_lengths=ends[kv_length != 400])
        return fused_attention(**operands, **lengths, **options, implementation="te")

    run = jax.jit(checks.both_passes(attend, checks.has_backward("te")))
    for name in [*operands, "d_output"] * (2 if current.kernel == "modelled" else 40):
        ends = np.int32([rng.integers(0, 399, 2), rng.integers(0, kv_length - 1, 2)])
        ends[1] = ends[int(kv_length != 400)]
        arrays = operands | {"d_output": d_output}
        odd = arrays[name] = arrays[name].copy()
        token = min(
            ends[int(name in ("key", "value")), 0] + rng.geometric(0.02) - 1, len(odd[0]) - 1
        )
        odd[0, token, 0, rng.integers(64)] = rng.choice([np.nan, np.inf, 1e4])
        cotangent = arrays.pop("d_output")
        got = run(arrays, tuple(ends), cotangent)
        assert all(np.isfinite(checks.as_float(x)).all() for x in got.values())
        if "dropout_rate" not in options:
            lengths = dict(query_seq_lengths=ends[0], key_value_seq_lengths=ends[1])
            want = checks.expected(operands, d_output, shape.unpacked_ids(), **lengths, **options)
            checks.assert_right(got, *want)


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.thorough
def test_finite_padding_takes_one_run_of_each_pass():
    options = dict(is_causal=True, query_seq_lengths=LENGTHS, key_value_seq_lengths=LENGTHS)
    operands, d_output = SHAPE.draw()
    run = checks.prepared("te", operands, None, d_output, **options)
    with testing.kernel_calls() as calls:
        jax.block_until_ready(run(operands, None, d_output))
    assert [call.backward for call in calls] == [False, True][: 1 + checks.has_backward("te")]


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
