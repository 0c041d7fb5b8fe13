"""Refusals come at trace time and name a true cause."""

import jax
import jax.numpy as jnp
import pytest

from harness import checks, raw_te
from harness.checks import Shape
from harness.environment import current
from te_compat import UnsupportedError, fused_attention
from te_compat._src.te import shard, signatures
from te_compat._src.testing import native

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


def test_what_no_kernel_has():
    assert "bfloat16" in refused("float32", shape=dict(dtype="float32")).needs
    assert "520/520" in refused("head size", shape=dict(qk_dim=520), backward=True).found
    refused("logits_soft_cap", logits_soft_cap=30)


@pytest.mark.thorough
def test_a_tuple_takes_the_first_implementation_that_serves(caplog):
    caplog.set_level("INFO", "te_compat")
    operands, _ = Shape(batch=2, q_length=8).draw()
    for cap in None, 30:
        attend = checks.attention(("te", "xla"), logits_soft_cap=cap)
        text = jax.jit(attend).lower(operands, jnp.asarray(IDS)).compile().as_text()
        assert ("te_fused_attn" in text) == (cap is None and checks.has_backward("te"))
    assert len(caplog.messages) == 2
    assert 'on "xla", because "te" does not support logits_soft_cap' in caplog.messages[1]


def test_a_bug_of_ours_is_not_blamed_on_the_gpu(monkeypatch):
    def fail(*arguments):
        raise ValueError("our own bug")

    monkeypatch.setattr(shard, "_with_both_sides", fail)
    with pytest.raises(ValueError, match=r"^our own bug"):
        trace(scale=0.123)


def test_a_window_wider_than_the_row_is_no_window():
    assert trace(local_window_size=(7, 100))["output"].shape == (2, 8, 4, 64)


def test_a_new_required_argument_is_named():
    def fused_attn_fwd(qkv, brand_new, optional=1):
        raise AssertionError("must not be called")

    with pytest.raises(UnsupportedError, match="requires 'brand_new'"):
        signatures.call(fused_attn_fwd, qkv=())


@pytest.mark.modelled
def test_what_cudnn_raises_while_planning_becomes_a_refusal(machine, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("No valid execution plans built")

    monkeypatch.setattr(native.module, "get_fused_attn_bwd_workspace_sizes", fail)
    error = refused("this fused attention call", backward=True)
    assert "No valid execution plans" in error.found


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
