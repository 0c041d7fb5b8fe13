"""The modelled kernel computes attention, is strict, and has the real one's faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks, raw_te
from harness.checks import Shape
from harness.environment import current
from te_compat._src.jax_ext import versions
from te_compat._src.testing.faults import KernelFault
from tests import needs
from tests.testing import direct

pytestmark = [pytest.mark.te, pytest.mark.modelled]

OPERANDS, D_OUTPUT = Shape(batch=2, q_length=8, qk_dim=8).draw()
SPANS = direct.spans_of([[4, 4], [3, 2]])


@pytest.fixture(autouse=True)
def _guard():
    with raw_te.guard():
        yield


def has_nan(array):
    return np.isnan(checks.as_float(array)).any()


def with_low_logits(shape):
    """Every logit is near -128."""
    operands, d_output = shape.draw()
    operands["query"][..., 0], operands["key"][..., 0] = 32, -4 * shape.qk_dim**0.5
    return operands, d_output


@pytest.mark.parametrize("layout", ["THD_THD_THD", "THD_T2HD", "T3HD"])
@needs.descriptor
def test_documents_longer_than_a_block_of_queries_in_each_layout(layout):
    lengths = [[300, 1, 70], [0, 0, 0], [5, 0, 0]]
    shape = Shape(q_length=384, qk_dim=8, kv_heads=None if layout == "T3HD" else 2)
    operands, d_output = shape.draw()
    spans = direct.spans_of(lengths)
    got = direct.both_passes(direct.packed, operands, spans, d_output, layout=layout)
    ids = direct.ids_of(lengths, 384)
    checks.assert_right(got, *checks.expected(operands, d_output, ids, is_causal=True))


@needs.descriptor
def test_the_unpacked_kernel_writes_zeros_at_padding_in_both_passes():
    lengths = np.int32([3, 0])
    got = direct.both_passes(direct.attend, OPERANDS, lengths, D_OUTPUT, mask="PADDING_MASK")
    ids = direct.ids_of(lengths[:, None], 8)
    checks.assert_right(got, *checks.expected(OPERANDS, D_OUTPUT, ids))


@needs.descriptor
def test_spans_that_overlap_or_leave_the_buffer_spoil_every_result():
    run = jax.jit(direct.packed)
    offsets = np.int32([[0, 4, -1], [0, 4, -1]])
    for lengths, is_valid in ([4, 4, 4, 4], True), ([5, 3, 4, 4], False), ([4, 4, 4, 5], False):
        output = checks.as_float(run(OPERANDS, (np.int32(lengths).reshape(2, 2), offsets)))
        assert np.isfinite(output).all() if is_valid else np.isnan(output).all()


@needs.descriptor
def test_a_buffer_of_the_wrong_size_or_dtype_raises():
    with pytest.raises(KernelFault, match="q_cu_seqlen must hold 7 values"):
        jax.jit(lambda: direct.packed(OPERANDS, SPANS, max_segments_per_seq=3)).lower()
    with versions.enable_x64(True), pytest.raises(KernelFault, match="must be int32"):
        jax.jit(direct.packed).lower(OPERANDS, tuple(x.astype(np.int64) for x in SPANS))
    with pytest.raises(KernelFault, match=r"Broadcast it to \(1, 4, 8, 8\)"):
        jax.jit(direct.attend).lower(OPERANDS | {"bias": jnp.zeros((1, 4, 1, 8), "bfloat16")})


@needs.descriptor
def test_an_exception_in_the_kernel_reaches_the_caller(monkeypatch):
    monkeypatch.setattr("te_compat._src.testing.passes.forward", lambda *arguments: 1 / 0)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        jax.jit(direct.packed)(OPERANDS, SPANS).block_until_ready()


def _dropout_mismatch(wrap):
    """The output is linear in v, so under one mask <d_output, output> equals <d_v, v>."""

    def attend(operands, spans):
        seed = jnp.uint32([1, 2])
        return direct.packed(operands, spans, seed=seed, dropout_probability=0.5)

    got = direct.both_passes(wrap(attend), OPERANDS, SPANS, D_OUTPUT)
    sides = (got["output"], D_OUTPUT), (got["value"], OPERANDS["value"])
    left, right = ((checks.as_float(a) * checks.as_float(b)).sum((1, 3)) for a, b in sides)
    return np.abs(left - right).max() / np.abs(left).max()


@needs.descriptor
def test_a_forward_pass_that_runs_again_draws_another_dropout_mask():
    assert _dropout_mismatch(lambda attend: attend) < 0.02
    assert _dropout_mismatch(jax.checkpoint) > 0.1


@needs.descriptor
def test_each_run_of_one_program_draws_another_dropout_mask():
    options = dict(seed=jnp.uint32([1, 2]), dropout_probability=0.5)
    run = jax.jit(lambda operands: direct.packed(operands, SPANS, **options))
    assert (run(OPERANDS) != run(OPERANDS)).any()


@needs.descriptor
def test_a_query_whose_bias_hides_every_key_gets_zeros():
    shape = Shape(batch=1, q_length=128, qk_dim=8, extras={"bias": (1, 4, 128, 128)})
    operands, d_output = shape.draw()
    operands["bias"][:, :, 5] = -np.inf
    got = direct.both_passes(direct.attend, operands, None, d_output)
    assert not any(map(has_nan, got.values()))
    assert not got["output"][:, 5].any() and not got["query"][:, 5].any()


@pytest.mark.nvidia
@pytest.mark.parametrize(
    ("keys", "mask", "is_faulty"),
    [
        (192, "NO_MASK", True),
        (256, "NO_MASK", False),
        (192, "CAUSAL_MASK", False),
        (192, "PADDING_MASK", False),
    ],
)
@needs.descriptor
def test_low_logits_give_nan_query_gradients_at_64_keys_past_a_tile(keys, mask, is_faulty):
    operands, d_output = with_low_logits(Shape(batch=1, q_length=128, kv_length=keys, qk_dim=8))
    got = direct.both_passes(direct.attend, operands, None, d_output, mask=mask)
    assert [name for name in got if has_nan(got[name])] == ["query"] * is_faulty


@pytest.mark.nvidia
@pytest.mark.parametrize(
    ("batch", "keys", "is_faulty"), [(1, 128, True), (2, 128, False), (1, 73, False)]
)
@needs.descriptor
def test_low_logits_give_a_lone_query_nan_key_gradients(batch, keys, is_faulty):
    operands, d_output = with_low_logits(Shape(batch, 1, keys, qk_dim=8))
    mask = "NO_MASK"
    if current.release.release[:2] == (2, 9):  # There, one unmasked query has another fault.
        mask, is_faulty = "PADDING_MASK", False
    got = direct.both_passes(direct.attend, operands, None, d_output, mask=mask)
    assert [name for name in got if has_nan(got[name])] == ["key", "value"] * is_faulty


@pytest.mark.nvidia
@pytest.mark.parametrize(
    ("cudnn", "kv_heads", "is_faulty"),
    [((9, 15, 1), 1, True), ((9, 15, 1), 2, False), ((9, 26, 0), 1, False)],
)
@needs.descriptor
def test_keys_without_queries_get_nan_gradients(machine, cudnn, kv_heads, is_faulty):
    machine.cudnn = (9, 26, 0) if current.release.release[:2] == (2, 17) else cudnn
    operands, d_output = Shape(1, 8, heads=2, kv_heads=kv_heads, qk_dim=16).draw()
    lengths, offsets = zip(direct.spans_of([[3, 0]]), direct.spans_of([[3, 4]]), strict=True)

    def attend(operands, spans):
        fields = dict(zip(("seqlens", "seq_offsets"), spans, strict=True))
        descriptor = raw_te.make_descriptor("from_seqlens_and_offsets", **fields)
        return raw_te.fused_attn(operands, descriptor, 2)

    got = direct.both_passes(attend, operands, (lengths, offsets), d_output)
    is_faulty &= machine.cudnn == cudnn
    assert [name for name in got if has_nan(got[name])] == ["key", "value"] * is_faulty


@needs.descriptor
def test_packed_heads_of_256_train_on_a_late_cudnn_alone(machine):
    operands, d_output = Shape(batch=2, q_length=8, heads=1, qk_dim=256).draw()
    got = direct.both_passes(direct.packed, operands, SPANS, d_output)
    ids = direct.ids_of(SPANS[0], 8)
    checks.assert_right(got, *checks.expected(operands, d_output, ids, is_causal=True))
    machine.cudnn = 9, 15, 1
    assert (jax.jit(lambda: direct.packed(operands, SPANS))() == got["output"]).all()
    with pytest.raises((KernelFault, RuntimeError), match=r"size over 128|2.17's backward"):
        direct.both_passes(direct.packed, operands, SPANS, d_output)


@pytest.mark.nvidia
@needs.descriptor
def test_65536_rows_have_a_forward_pass_and_no_backward_pass():
    x = jax.ShapeDtypeStruct((2**16, 128, 1, 8), jnp.bfloat16)
    operands = dict(query=x, key=x, value=x)
    assert "te_fused_attn_forward" in jax.jit(direct.attend).lower(operands).as_text()
    with pytest.raises(KernelFault, match="room for 65536 documents"):
        jax.jit(checks.both_passes(direct.attend)).lower(operands, None, x)


@needs.descriptor
def test_one_query_on_blackwell_raises_in_the_forward_pass(machine):
    machine.compute_capability, machine.cudnn = 100, (9, 19, 0)
    operands, _ = Shape(batch=1, q_length=1, kv_length=128, qk_dim=8).draw()
    with pytest.raises(KernelFault, match="a single query"):
        jax.jit(direct.attend).lower(operands)


@pytest.mark.nvidia
@needs.descriptor
def test_the_gradient_of_a_shared_bias_is_written_from_2_13():
    shape = Shape(batch=2, q_length=128, qk_dim=8, extras={"bias": (1, 1, 128, 128)})
    operands, d_output = shape.draw()
    got = direct.both_passes(direct.attend, operands, None, d_output)
    want, _ = checks.expected(operands, d_output, shape.unpacked_ids())
    if current.before("2.13"):
        assert (got.pop("bias") == 77).all()
    checks.assert_right(got, want)


@pytest.mark.nvidia
@needs.descriptor
def test_the_older_short_kernel_takes_a_bias_beside_padding():
    shape = Shape(batch=1, q_length=64, heads=2, extras={"bias": (1, 2, 64, 64)})
    operands, d_output = shape.draw()

    def run():
        return direct.both_passes(direct.attend, operands, None, d_output, mask="PADDING_MASK")

    if current.before("2.16") or not current.before("2.20"):
        checks.assert_right(run(), checks.expected(operands, d_output, shape.unpacked_ids())[0])
    else:
        with pytest.raises(ValueError, match="Unsupported"):
            run()


@pytest.mark.parametrize(("gpu", "first_release"), [(80, "2.20"), (89, "2.20"), (120, "2.14")])
@needs.descriptor
def test_statistics_by_slot_overflow_their_buffer_loudly(machine, gpu, first_release):
    machine.compute_capability = gpu
    error = (ValueError, RuntimeError) if current.before(first_release) else KernelFault
    with pytest.raises(error, match=r"Unsupported|sm120 needs|for 4 rows.* of 2 rows"):
        direct.both_passes(direct.packed, OPERANDS, SPANS, D_OUTPUT)
    # With one document in a row, they fit. Before 2.18, sm120 has another fault.
    if not (current.before(first_release) or current.before("2.18")):
        got = direct.both_passes(direct.packed, OPERANDS, direct.spans_of([[8], [5]]), D_OUTPUT)
        ids = direct.ids_of([[8], [5]], 8)
        checks.assert_right(got, *checks.expected(OPERANDS, D_OUTPUT, ids, is_causal=True))


@needs.descriptor
def test_the_model_runs_under_the_strict_flags():
    operands, spans, d_output = jax.device_put((OPERANDS, np.int32([8, 3]), D_OUTPUT))
    run = jax.jit(lambda operands, spans: direct.attend(operands, spans, mask="PADDING_MASK"))
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
        jax.transfer_guard("disallow"),
    ):
        # Outside `jit`, the statistics of the padding are a result that JAX checks for NaN.
        _, pull_back = jax.vjp(lambda operands: run(operands, spans), operands)
        (gradients,) = pull_back(d_output)
    want, _ = checks.expected(OPERANDS, D_OUTPUT, direct.ids_of([[8], [3]], 8))
    checks.assert_right({"output": run(operands, spans), **gradients}, want)


@pytest.mark.nvidia
@needs.te_from("2.20", "a reason from the gate")
def test_the_gate_gives_its_reason():
    operands, _ = Shape(batch=2, q_length=8, qk_dim=12).draw()
    with pytest.raises(ValueError, match="no kernel has these head sizes"):
        jax.jit(direct.attend).lower(operands)


@pytest.mark.nvidia
@pytest.mark.parametrize("is_packed", [False, True])
@needs.te_from("2.19", "the largest logit")
def test_the_largest_logit(is_packed):
    function, spans = (direct.packed, SPANS) if is_packed else (direct.attend, None)
    _, got = jax.jit(lambda: function(OPERANDS, spans, return_max_logit=True))()
    ids = direct.ids_of(SPANS[0] if is_packed else [[8], [8]], 8)
    _, visible = checks.expected(OPERANDS, D_OUTPUT, ids, is_causal=is_packed)
    query, key = (checks.as_float(OPERANDS[name]) for name in ("query", "key"))
    logits = np.einsum("bqhd,bkhd->hbqk", query, key) / 8**0.5
    np.testing.assert_allclose(checks.as_float(got), logits[:, visible].max(1), rtol=1e-2)
