"""Refusals come at trace time and name a true cause."""

import jax
import jax.numpy as jnp
import pytest

from te_compat import UnsupportedError, fused_attention, segment_descriptor
from te_compat._src.te import loading, signatures
from te_compat._src.testing import native
from tests import checks, gaps, raw_te
from tests.checks import Shape
from tests.environment import current

pytestmark = pytest.mark.te

IDS = [[1] * 4 + [2] * 4] * 2


def trace(shape=None, segments=IDS, backward=False, **options):
    operands, d_output = Shape(batch=2, q_length=8, **(shape or {})).draw()
    passes = checks.both_passes(checks.attention("te", **options), backward)
    return jax.eval_shape(lambda *xs: passes(xs[0], segments, xs[1]), operands, d_output)


def refused(feature, **arguments):
    with pytest.raises(UnsupportedError) as raised:
        trace(**arguments)
    error = raised.value
    assert feature in error.feature
    assert str(current.version) in error.found and 'implementation="xla"' in error.mend
    return error


def test_dtypes_and_head_sizes_that_no_kernel_has():
    assert "bfloat16" in refused("float32", shape=dict(dtype="float32")).needs
    assert "12/12" in refused("head size", shape=dict(qk_dim=12)).found


@pytest.mark.modelled
def test_bias_with_dropout_and_few_queries():
    def call():
        options = dict(dropout_rate=0.1, dropout_key=jax.random.key(0))
        return trace(dict(extras={"bias": (8, 8)}), None, backward=True, **options)

    if not gaps.refusal("te", "bias dropout ragged backward", call):
        assert call()["bias"].shape == (8, 8)


def test_a_window_wider_than_the_row_is_no_window():
    assert trace(local_window_size=(7, 100))["output"].shape == (2, 8, 4, 64)


def test_a_new_required_argument_is_named():
    def fused_attn_fwd(qkv, brand_new, optional=1):
        raise AssertionError("must not be called")

    with pytest.raises(UnsupportedError, match="requires 'brand_new'"):
        signatures.call(fused_attn_fwd, qkv=())


@pytest.mark.modelled
def test_an_a100_runs_unpacked_input_alone(machine):
    machine.compute_capability = 80
    assert "Hopper" in refused("packed input").needs
    assert trace(segments=None, backward=True)["query"].shape == (2, 8, 4, 64)
    lengths = jnp.array([3, 8])
    padded = segment_descriptor(IDS)
    padded = jax.tree.structure(padded).unflatten([lengths] * 2 + [jnp.zeros(0)] * 6)
    assert trace(segments=padded, backward=True)["query"].shape == (2, 8, 4, 64)


@pytest.mark.modelled
def test_packed_input_needs_cudnn_9_3(machine):
    machine.cudnn = (9, 2, 1)
    assert "cuDNN 9.2.1" in refused("packed input").found


@pytest.mark.modelled
def test_faults_of_cudnn_9_19_spare_the_forward_pass(machine, monkeypatch):
    machine.cudnn = (9, 19, 0)
    monkeypatch.setattr(current, "cudnn", machine.cudnn)
    for uses, extras in ("packed", {}), ("packed sinks", {"sinks": (4,)}):
        for backward in False, True:

            def call(extras=extras, backward=backward):
                return trace(dict(extras=extras), backward=backward)

            if not gaps.refusal("te", uses + " backward" * backward, call):
                assert call()["output"].shape == (2, 8, 4, 64)


@pytest.mark.modelled
def test_what_cudnn_raises_while_planning_becomes_a_refusal(machine, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("No valid execution plans built")

    monkeypatch.setattr(native.module, "get_fused_attn_bwd_workspace_sizes", fail)
    error = refused("this fused attention call", backward=True)
    assert "No valid execution plans" in error.found


@pytest.mark.modelled
def test_the_limits_of_ck(machine, monkeypatch, request):
    """NVIDIA's Python under ROCm's flag. The limits are those that CK's source states."""
    from te_compat import detect

    monkeypatch.setattr("transformer_engine.common.te_rocm_build", True, raising=False)
    monkeypatch.setattr(loading.module("cpp_extensions.misc"), "get_cudnn_version", None)
    detect.cache_clear()
    request.addfinalizer(detect.cache_clear)
    assert "cuDNN" not in refused("sinks on ROCm", shape=dict(extras={"sinks": (4,)})).found
    refused("on ROCm", shape=dict(kv_length=16), segments=None, local_window_size=2)
    refused("bias", shape=dict(extras={"bias": (8, 8)}))
    assert trace(backward=True)["query"].shape == (2, 8, 4, 64)


def test_the_guard_is_never_set_nor_read(monkeypatch):
    """It belongs to the process, so touching it would race with the caller's other threads."""

    class Untouchable:
        def __getattr__(self, name):
            raise AssertionError(f"the guard's {name} was read")

    sharding = raw_te.module("sharding")
    monkeypatch.setattr(sharding, "_GLOBAL_MESH_RESOURCE", Untouchable())
    monkeypatch.delattr(sharding, "global_shard_guard")
    x = jax.ShapeDtypeStruct((2, 8, 2, 64), jnp.float16)
    lowered = jax.jit(lambda x: fused_attention(x, x, x, IDS, implementation="te")).lower(x)
    assert lowered.out_info.shape == x.shape
