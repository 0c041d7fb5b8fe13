"""Each known fault is avoided or refused. The model raises on a call that has one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks, gaps
from harness.checks import Shape
from harness.environment import current
from te_compat import UnsupportedError, fused_attention, testing
from te_compat._src.te import bindings
from tests.te import planted_faults
from tests.te.planted_faults import IDS, SMALL

pytestmark = pytest.mark.te

LONG_IDS = np.int32([[1] * 1000 + [2] * 30])
LONG_WINDOW = dict(local_window_size=(9, 0), max_segments_per_seq=2)


def check(shape, ids, **options):
    operands, d_output = shape.draw()
    got = checks.prepared("te", operands, ids, d_output, **options)(operands, ids, d_output)
    segments = shape.unpacked_ids() if ids is None else ids
    checks.assert_right(got, *checks.expected(operands, d_output, segments, **options))


def trace(shape, ids=None, backward=True, **options):
    """Any size is cheap, because no array is made."""
    sizes = shape.batch, shape.q_length, shape.heads, shape.qk_dim
    x = jax.ShapeDtypeStruct(sizes, jnp.bfloat16)
    passes = checks.both_passes(checks.attention("te", **options), backward)
    return jax.eval_shape(passes, dict(query=x, key=x, value=x), ids, x)


@pytest.mark.modelled
@pytest.mark.parametrize("gpu", [80, 89, 120])
def test_packed_input_never_reaches_a_kernel_that_writes_statistics_by_slot(machine, gpu):
    machine.compute_capability = gpu
    with testing.kernel_calls() as calls:
        check(SMALL, IDS, is_causal=True)
    assert calls and not any(call.packed for call in calls)


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("cudnn", "shape", "ids", "options"),
    [
        ((9, 15, 0), SMALL, None, dict(is_causal=True)),
        ((9, 15, 0), Shape(2, 24, heads=2, extras={"bias": (24, 24)}), None, dict(is_causal=True)),
        ((9, 16, 0), Shape(2, 24, heads=2, extras={"sinks": (2,)}), IDS, {}),
        ((9, 19, 0), Shape(2, 24, heads=2, qk_dim=32, extras={"sinks": (2,)}), IDS, {}),
        ((9, 14, 0), Shape(1, 1030, heads=1, qk_dim=16), LONG_IDS, LONG_WINDOW),
        ((9, 9, 0), SMALL, IDS, dict(local_window_size=(3, None))),
        (
            (9, 9, 0),
            Shape(2, 1, 24, heads=2),
            None,
            dict(is_causal=True, causal_alignment="top_left"),
        ),
        ((9, 26, 0), Shape(2, 1, 24, heads=2, extras={"sinks": (2,)}), None, {}),
        ((9, 26, 0), Shape(2, 1, 1, heads=2), None, {}),
        ((9, 26, 0), Shape(2, 24, heads=2, qk_dim=256, v_dim=128), IDS, {}),
        ((9, 17, 1), Shape(2, 24, heads=2, qk_dim=256), IDS, {}),
        ((9, 15, 1), Shape(2, 24, heads=2, qk_dim=32, v_dim=144), IDS, {}),
    ],
    ids=[
        *("freed-lengths", "freed-lengths-bias", "packed-sinks", "sink-gradient"),
        *("long-window", "open-window", "one-query", "one-query-sinks", "one-token", "256-and-128"),
        *("packed-256", "packed-32-and-144"),
    ],
)
def test_a_fault_of_one_cudnn_is_avoided(machine, monkeypatch, cudnn, shape, ids, options):
    machine.cudnn = cudnn
    monkeypatch.setattr(current, "cudnn", cudnn)
    check(shape, ids, **options)


@pytest.mark.modelled
@pytest.mark.thorough
def test_a_cudnn_that_cannot_skip_an_unused_slot_gets_no_packed_call(machine, monkeypatch):
    machine.cudnn = (9, 2, 1)
    monkeypatch.setattr(current, "cudnn", machine.cudnn)
    with testing.kernel_calls() as calls:
        check(SMALL, IDS, max_segments_per_seq=4)
    assert calls and not any(call.packed for call in calls)


@pytest.mark.modelled
def test_on_cudnn_9_19_only_the_backward_pass_of_2_17_is_refused(machine, monkeypatch):
    machine.cudnn = (9, 19, 0)
    monkeypatch.setattr(current, "cudnn", machine.cudnn)
    assert trace(SMALL, IDS, backward=False)["output"].shape == (2, 24, 2, 16)
    if not gaps.refusal("te", "backward", lambda: trace(SMALL, IDS)):
        assert trace(SMALL, IDS)["query"].shape == (2, 24, 2, 16)


@pytest.mark.modelled
def test_the_withdrawn_cudnn_is_refused_with_its_link(machine):
    machine.cudnn = (9, 10, 1)
    with pytest.raises(UnsupportedError, match=r"(?s)pull/1937.*cuDNN 9.10.2 or later"):
        trace(SMALL, backward=False)


@pytest.mark.modelled
def test_offsets_that_overflow_are_refused(machine):
    machine.cudnn = (9, 4, 0)
    shape = Shape(batch=8, q_length=2**15, heads=64, qk_dim=128)
    ids = (jax.ShapeDtypeStruct((8, 2**15), jnp.int32),) * 2  # Self-attention would be halved.
    with pytest.raises(UnsupportedError, match="offsets overflow"):
        trace(shape, ids, backward=False, max_segments_per_seq=8)


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.parametrize(("gpu", "cudnn"), [(100, (9, 22, 0)), (89, (9, 26, 0)), (120, (9, 26, 0))])
def test_decoding_is_right_where_its_kernel_is_not(machine, gpu, cudnn):
    machine.compute_capability, machine.cudnn = gpu, cudnn
    lengths = dict(key_value_seq_lengths=np.int32([24, 7]), causal_alignment="bottom_right")
    with testing.kernel_calls() as calls:
        check(Shape(2, 1, 24, heads=4, kv_heads=1), None, is_causal=True, **lengths)
    assert calls and not any(x.query_shape[1] == 1 and "PADDING" in x.mask for x in calls)
    assert gpu == 100 or not any("BOTTOM_RIGHT" in call.mask for call in calls)


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.parametrize("cudnn", [(9, 22, 0), (9, 26, 0)], ids=str)
def test_one_query_keeps_cudnns_own_way_of_decoding_where_it_has_one(machine, plans, cudnn):
    machine.cudnn = cudnn
    check(Shape(2, 1, 1100, heads=4, kv_heads=1), None, key_value_seq_lengths=np.int32([1090, 7]))
    assert plans[-1].is_native == (cudnn < (9, 24) or current.before("2.18"))


@pytest.mark.parametrize("by", ["ids", "lengths"])
def test_keys_without_queries_get_zero_gradients(request, monkeypatch, by):
    """Before cuDNN 9.18, grouped heads would get NaN if the kernel had a slot for such keys."""
    if current.kernel == "modelled" and current.release.release[:2] != (2, 17):
        request.getfixturevalue("machine").cudnn = 9, 15, 1
        monkeypatch.setattr(current, "cudnn", current.cudnn and (9, 15, 1))
    shape, ids = Shape(1, 24, heads=4, kv_heads=2, qk_dim=128), np.int32([[1] * 7 + [2] * 17])
    if by == "ids":
        check(shape, (np.int32([[1] * 5 + [0] * 19]), ids), max_segments_per_seq=3)
    else:
        check(shape, ids, query_seq_lengths=np.int32([7]), max_segments_per_seq=3)


@pytest.mark.parametrize("keys", [128, 384])
def test_low_logits_of_a_single_unmasked_query(keys):
    shape = Shape(batch=1, q_length=1, kv_length=keys, heads=2)
    operands, d_output = shape.draw()
    operands["query"][..., 0], operands["key"][..., 0] = 32, -32
    got = checks.prepared("te", operands, None, d_output)(operands, None, d_output)
    want, _ = checks.expected(operands, d_output, shape.unpacked_ids())
    checks.assert_right({name: got[name] for name in got.keys() - {"query"}}, want)


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("gpu", "options"), [(80, {}), (120, {}), (100, {"mask": np.tri(24, dtype=bool)})]
)
def test_a_refusal_for_determinism_names_the_variable(machine, monkeypatch, gpu, options):
    machine.compute_capability = gpu
    trace(SMALL, **options)
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    trace(SMALL, backward=False, **options)
    with pytest.raises(UnsupportedError) as raised:
        trace(SMALL, **options)
    assert "NVTE_ALLOW_NONDETERMINISTIC_ALGO" in raised.value.mend
    if gpu != 80 and not current.before("2.20"):
        assert "deterministic" in raised.value.found.partition("it said")[2]


@pytest.mark.modelled
@pytest.mark.thorough
def test_deterministic_packed_training_takes_no_terabytes(machine, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    shape, ids = Shape(4, 32768, heads=32, qk_dim=128), jax.ShapeDtypeStruct((4, 32768), jnp.int32)
    with pytest.raises(UnsupportedError, match="set CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT=0"):
        trace(shape, ids, max_segments_per_seq=16)
    monkeypatch.setenv("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT", "0")
    assert trace(shape, ids, max_segments_per_seq=16)["key"].shape == (4, 32768, 32, 128)


@pytest.mark.parametrize("extras", [{}, {"bias": (1, 192)}], ids=["plain", "bias"])
def test_low_logits_over_192_unmasked_keys(extras):
    shape = Shape(batch=1, q_length=128, kv_length=192, heads=2, extras=extras)
    operands, d_output = shape.draw()
    operands["query"][..., 0], operands["key"][..., 0] = 32, -32
    got = checks.prepared("te", operands, None, d_output)(operands, None, d_output)
    want, _ = checks.expected(operands, d_output, shape.unpacked_ids())
    assert all(np.isfinite(checks.as_float(array)).all() for array in got.values())
    # The two large coordinates magnify the rounding in the gradients of query and key.
    checks.assert_right({name: got[name] for name in got.keys() - {"query", "key"}}, want)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "ids", "options"),
    [
        (Shape(2, 73, 201, heads=2, qk_dim=16, extras={"bias": (73, 201)}), None, {}),
        (Shape(q_length=128, extras={"bias": (128, 128)}), None, dict(is_causal=True)),
        (Shape(2, 24, heads=2, dtype="float16"), IDS, {}),
    ],
    ids=["ragged bias", "causal bias", "packed fp16"],
)
def test_the_kernel_never_gets_a_negative_scale(monkeypatch, fresh_plans, shape, ids, options):
    """With a bias over ragged rows, the real kernel would give the keys NaN gradients."""
    forward, scales = bindings.forward, []

    def spy(call, inputs):
        scales.append(call.options.scale)
        return forward(call, inputs)

    monkeypatch.setattr(bindings, "forward", spy)
    check(shape, ids, scale=-0.2, **options)
    assert min(scales) > 0


@pytest.mark.gpu
def test_packed_heads_of_72_take_linear_memory():
    x = jax.ShapeDtypeStruct((4, 2048, 16, 72), jnp.bfloat16)
    arguments = dict(query=x, key=x, value=x), jax.ShapeDtypeStruct((4, 2048), jnp.int32), x
    program = checks.prepared("te", *arguments, is_causal=True)
    assert program.memory_analysis().temp_size_in_bytes < 2**29


@pytest.mark.modelled
def test_unpacked_padding_is_zero_whatever_the_kernel_leaves_there(monkeypatch):
    forward, backward = (
        planted_faults.spoiling(name, lambda x: np.where(x == 0, 3, x)) for name in ("output", "dk")
    )
    planted_faults.Fault(lambda config: True, forward, backward).plant(monkeypatch)
    lengths = np.int32([9, 24])
    check(SMALL, None, query_seq_lengths=lengths, key_value_seq_lengths=lengths)


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.usefixtures("gfx942")
def test_the_faults_of_ck(plans):
    """The faults are those that CK's source shows."""
    trace(SMALL, backward=False, sinks=np.zeros(2))
    query, key = (np.zeros((2, length, 2, 16), "float16") for length in (8, 16))
    jax.eval_shape(
        lambda: fused_attention(query, key, key, local_window_size=2, implementation="te")
    )
    sinks, window = plans
    assert sinks.polyfills[-1].endswith("log-sum-exp") and "on ROCm" in sinks.reason
    assert window.polyfills[-1] == "a dense mask as the bias"


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.usefixtures("gfx942")
def test_ck_gets_no_call_whose_scratch_memory_is_quadratic(monkeypatch):
    shape, ids = Shape(2, 8192, heads=32, qk_dim=128), jax.ShapeDtypeStruct((2, 8192), jnp.int32)
    ids = ids, ids  # Self-attention would be halved.
    trace(shape, ids)
    monkeypatch.setenv("NVTE_CK_IS_V3_ATOMIC_FP32", "0")
    trace(shape, ids, max_segments_per_seq=16)
    with pytest.raises(UnsupportedError, match=r"(?s)ATOMIC_FP32=0.*Pass max_segments_per_seq"):
        trace(shape, ids)


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.usefixtures("gfx942")
@pytest.mark.parametrize("name", ["NVTE_FUSED_ATTN", "NVTE_FUSED_ATTN_CK"])
def test_a_refusal_names_the_variable_that_turns_amds_kernel_off(monkeypatch, name):
    trace(SMALL, IDS)
    monkeypatch.setenv(name, "0")
    with pytest.raises(UnsupportedError, match=f"ruled out by {name}=0: unset") as raised:
        trace(SMALL, IDS)
    assert "doctor" not in str(raised.value)
