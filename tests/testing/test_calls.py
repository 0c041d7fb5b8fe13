"""`kernel_calls` lists the kernels that run while its block is open."""

import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from te_compat import fused_attention
from te_compat._src.testing import barrier, calls, passes
from te_compat._src.testing.calls import kernel_calls

pytestmark = [pytest.mark.te, pytest.mark.modelled]

X = np.ones((4, 8, 2, 16), np.float16)
IDS = np.int32([[1, 1, 1, 2, 2, 2, 0, 0]] * 4)


@jax.jit
def attend(x, ids=IDS):
    return fused_attention(x, x, x, ids, implementation="te")


def over(devices):
    return NamedSharding(Mesh(np.array(devices), "data"), PartitionSpec("data"))


def test_a_call_says_what_ran():
    with kernel_calls() as listed:
        jax.jit(jax.grad(lambda x: attend(x).sum()))(X)
        attend(X, None)
    assert [(call.packed, call.backward) for call in listed] == [
        (True, False),
        (True, True),
        (False, False),
    ]
    assert listed[0] == calls.RecordedCall(True, False, "THD_THD_THD", "PADDING_MASK", X.shape)


def test_only_calls_that_run_inside_the_block_are_listed():
    attend(X)
    with kernel_calls() as listed:
        jax.eval_shape(attend, X)
        attend.lower(X[:1], IDS[:1]).compile()
        assert listed == []
        attend(X)  # Compiled before the block.
        assert len(listed) == 1
        jax.jit(lambda x: jax.lax.scan(lambda x, _: (attend(x), None), x, length=3))(X)
    attend(X).block_until_ready()
    assert len(listed) == 4


@pytest.mark.thorough
def test_blocks_nest_and_close_after_an_exception():
    with kernel_calls() as outer:
        with pytest.raises(KeyError), kernel_calls() as empty:
            raise KeyError
        attend(X)
        with kernel_calls() as inner:
            attend(X)
        attend(X)
    assert (len(outer), len(empty), len(inner)) == (3, 0, 1)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "devices", [slice(1), slice(3, 4), slice(2, 6)][: 2 if jax.__version_info__ < (0, 5) else 3]
)
def test_slow_programs_whose_results_are_dropped_fall_on_the_right_side(devices, monkeypatch):
    devices = jax.devices()[devices]
    x, forward = jax.device_put(X, over(devices)), passes.forward
    # The product makes the program costly enough for XLA to run it in the background.
    run = jax.jit(lambda x, w: (attend(x), w @ w))
    weights = np.ones((64, 64), np.float32)
    jax.block_until_ready(run(x, weights))
    monkeypatch.setattr(passes, "forward", lambda *x: (time.sleep(0.05), forward(*x)))
    run(x, weights)
    with kernel_calls() as listed:
        run(x, weights)
        run(x, weights)
    assert [call.query_shape[0] for call in listed] == [4 // len(devices)] * 2 * len(devices)


def test_a_block_inside_a_mesh_waits_for_the_slowest_device(monkeypatch):
    sharding = over(jax.devices()[:2])
    mesh, forward, delays = sharding.mesh, passes.forward, iter([0.2, 0])
    monkeypatch.setattr(passes, "forward", lambda *x: (time.sleep(next(delays)), forward(*x)))
    barrier._trivial_programs.cache_clear()
    with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh, kernel_calls() as listed:
        # JAX 0.4 can wait for a sharded program only through its result.
        _output = attend(jax.device_put(X, sharding))
    assert len(listed) == 2


def test_a_block_may_lie_inside_a_trace():
    @jax.jit
    def traced(x):
        with kernel_calls() as listed:
            output = attend(x)
        assert listed == []
        return output

    attend(X)  # Until a program holds the kernel, a block does not wait.
    barrier._trivial_programs.cache_clear()
    traced(jnp.asarray(X))


@pytest.mark.thorough
def test_a_process_that_ends_with_kernels_still_queued_runs_them_and_exits():
    script = """
import sys, time
from te_compat import testing
from te_compat._src.testing import calls
testing.install()
with calls.kernel_calls():
    assert "jax" not in sys.modules
import jax, numpy as np, te_compat
calls.listeners.append(lambda call: (time.sleep(0.1), print(call.packed)))
attend = lambda x: te_compat.fused_attention(x, x, x, implementation="te")
run = jax.jit(lambda x, w: (attend(x), w @ w))
for _ in range(3):
    run(np.ones((1, 8, 2, 8), np.float16), np.ones((64, 64), np.float32))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout.split()) == (0, ["False"] * 3), done.stderr
