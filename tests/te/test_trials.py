"""A kernel is used only once a small call of its kind has come out right on this machine."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from harness import checks
from harness.checks import Shape
from harness.environment import current
from matrix import ROOT
from te_compat import ContextParallel, FallbackWarning, UnsupportedError, testing
from te_compat._src.dispatch import fallback
from te_compat._src.te import known_faults
from te_compat._src.te.trials import running, verdicts
from tests import meshes
from tests.te import planted_faults as planted
from tests.te.planted_faults import IDS, SMALL

pytestmark = pytest.mark.te
LIMIT = dict(max_segments_per_seq=3)


@pytest.fixture(autouse=True)
def tried(monkeypatch, tmp_path):
    """Turns trials on, with no verdict known. Gives the list of the kinds that are then tried."""
    if not checks.has_backward("te"):
        pytest.skip("this installation has no backward pass to try")
    kinds, run = [], running.run
    monkeypatch.setenv("TE_COMPAT_VERIFY", "1")
    monkeypatch.setenv("TE_COMPAT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "known", {})
    monkeypatch.setattr(fallback, "_already_said", set())
    monkeypatch.setattr(running, "run", lambda kind, at: kinds.append(kind) or run(kind, at))
    return kinds


def check(shape=SMALL, ids=IDS, options=(), implementation="te"):
    options, (operands, d_output) = dict(options, **LIMIT), shape.draw()
    passes = checks.both_passes(checks.attention(implementation, **options))
    got = jax.jit(passes)(operands, ids, d_output)
    segments = shape.unpacked_ids() if ids is None else ids
    segments = segments[1] if "query_offset" in options else segments
    checks.assert_right(got, *checks.expected(operands, d_output, segments, **options))


def trace(shape=SMALL, backward=False, **options):
    """An unpacked call, whose trial is the quickest."""
    operands, d_output = shape.draw()
    passes = checks.both_passes(checks.attention("te", is_causal=True, **options), backward)
    return jax.eval_shape(passes, operands, None, d_output)


def assert_wrong_without_trials(monkeypatch, fault):
    monkeypatch.setenv("TE_COMPAT_VERIFY", "0")
    with pytest.raises(
        Exception, match=r"is off by|not zero at padding|Not equal|EXECUTION_FAILED"
    ):
        check(fault.shape, fault.ids, fault.options)
    monkeypatch.setenv("TE_COMPAT_VERIFY", "1")


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.parametrize("name", planted.AVOIDED)
def test_a_fault_that_no_table_lists_is_avoided(monkeypatch, plans, name):
    fault = planted.AVOIDED[name]
    fault.plant(monkeypatch)
    if name == "determinism":
        check()
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    assert_wrong_without_trials(monkeypatch, fault)
    check(fault.shape, fault.ids, fault.options)
    if name == "pieces of a cache":  # They are only faster, so the call can do without them.
        assert plans[0].polyfills and plans[-1].is_native
    else:
        assert plans[-1].reason.startswith("the kernel failed a trial: ")


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.parametrize("name", planted.REFUSED)
def test_a_fault_with_no_way_round_is_refused_and_the_default_leaves_the_kernel(monkeypatch, name):
    fault = planted.REFUSED[name]
    fault.plant(monkeypatch)
    assert_wrong_without_trials(monkeypatch, fault)
    with pytest.raises(UnsupportedError, match=r"failed a trial: the .* is off by"):
        check(fault.shape, fault.ids, fault.options)
    with pytest.warns(FallbackWarning, match="failed a trial"):
        check(fault.shape, fault.ids, fault.options, implementation=None)


@pytest.mark.modelled
@pytest.mark.thorough
def test_wrong_gradients_leave_the_forward_pass_in_use(monkeypatch):
    planted.EVERY_GRADIENT.plant(monkeypatch)
    assert trace()["output"].shape == (2, 24, 2, 16)
    with pytest.raises(UnsupportedError, match=r"the gradient of the query is off by (49|50)"):
        trace(backward=True)


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.parametrize("name", planted.DROPOUT)
def test_dropout_is_tried_by_the_mask_that_it_drew(monkeypatch, name):
    planted.DROPOUT[name].plant(monkeypatch)
    with pytest.raises(UnsupportedError, match="failed a trial"):
        trace(dropout_rate=0.1, dropout_key=jax.random.key(0))


@pytest.mark.modelled
@pytest.mark.thorough
def test_a_fault_that_needs_low_logits_shows(monkeypatch, caplog):
    planted.LOW_LOGITS.plant(monkeypatch)
    check()
    assert "the gradient of the query is not finite" in caplog.text


@pytest.mark.modelled
@pytest.mark.thorough
def test_each_step_of_a_ring_is_tried(monkeypatch):
    planted.RING_STEP.plant(monkeypatch)
    x = jax.ShapeDtypeStruct((2, 32, 2, 16), jnp.bfloat16)
    attend = checks.attention(
        "te",
        is_causal=True,
        context_parallel=ContextParallel("x", 2, strategy="ring", layout="bshd"),
    )
    with pytest.raises(UnsupportedError, match="failed a trial"):
        jax.eval_shape(checks.both_passes(attend), dict(query=x, key=x, value=x), None, x)


@pytest.fixture
def forget_fault(monkeypatch, fresh_plans):
    """Then only the trial stands between a call and that fault."""

    def forget(words):
        others = [x for x in known_faults.KNOWN_FAULTS if words not in x.feature]
        assert len(others) == len(known_faults.KNOWN_FAULTS) - 1
        monkeypatch.setattr(known_faults, "KNOWN_FAULTS", others)

    return forget


@pytest.mark.thorough
def test_a_lone_query_has_finite_gradients_without_its_known_fault(forget_fault):
    forget_fault("a single query with no mask")
    operands, d_output = Shape(batch=1, q_length=1, kv_length=128, heads=2).draw()
    operands["query"][..., 0], operands["key"][..., 0] = 32, -32
    got = checks.prepared("te", operands, None, d_output)(operands, None, d_output)
    assert all(np.isfinite(checks.as_float(array)).all() for array in got.values())


@pytest.mark.thorough
def test_packed_heads_of_256_are_right_without_their_known_fault(forget_fault):
    forget_fault("a head size over 128")
    ids = np.int32([np.repeat([1, 2], [300, 212]), np.repeat([1, 2, 0], [100, 400, 12])])
    check(replace(SMALL, q_length=512, heads=4, kv_heads=2, qk_dim=256), ids, dict(is_causal=True))


def test_a_sound_kernel_passes_and_its_program_stays_the_same(monkeypatch, tried):
    operands, d_output = SMALL.draw()

    def lowered():
        passes = checks.both_passes(checks.attention("te", is_causal=True, **LIMIT))
        return jax.jit(passes).lower(operands, IDS, d_output).as_text()

    with testing.kernel_calls() as calls:
        with_trials = lowered()
    assert len(tried) == 1 and not any(map(any, verdicts.known.values())) and not calls
    monkeypatch.setenv("TE_COMPAT_VERIFY", "0")
    assert lowered() == with_trials


def test_trials_are_on_for_the_real_kernel_alone(monkeypatch, tried):
    monkeypatch.setenv("TE_COMPAT_VERIFY", "0")
    trace()
    assert not tried
    monkeypatch.delenv("TE_COMPAT_VERIFY")
    trace()
    assert len(tried) == (current.kernel == "real")


@pytest.mark.thorough
def test_calls_of_one_kind_share_a_trial(tried):
    trace(replace(SMALL, q_length=128, heads=4, kv_heads=2), local_window_size=(5, 0))
    trace(replace(SMALL, batch=3, q_length=512, heads=8, kv_heads=4), local_window_size=(90, 0))
    assert len(tried) == 1
    trace(replace(SMALL, q_length=128, heads=4, kv_heads=2))
    assert len(tried) == 2


@pytest.mark.thorough
def test_a_verdict_is_stored_for_this_machine_alone(monkeypatch, tried, tmp_path):
    def trials_of_a_new_process():
        verdicts.known.clear()
        tried.clear()
        trace()
        return len(tried)

    assert [trials_of_a_new_process() for _ in range(2)] == [1, 0]
    (path,) = (tmp_path / "trials").iterdir()
    record = json.loads(path.read_text())
    assert str(current.version) in record["key"]["transformer_engine"]
    assert current.device in record["key"]["gpu"] and str(current.cudnn) == record["key"]["cudnn"]

    monkeypatch.setattr(running, "_judge", lambda *_: running.Verdict())  # The rest is about files.
    foreign, mistyped = (json.dumps(record | x).encode() for x in ({"key": {}}, {"backward": 1}))
    for damaged in b"", b"\xff\x00{", path.read_bytes()[:-9], b"[]", b"null", foreign, mistyped:
        path.write_bytes(damaged)
        assert [trials_of_a_new_process() for _ in range(2)] == [1, 0]
    for name, value in ("__version__", "99"), ("_libraries", lambda: ["rebuilt"]):
        monkeypatch.setattr(verdicts, name, value)
        assert trials_of_a_new_process() == 1
    monkeypatch.setenv("TE_COMPAT_CACHE_DIR", str(path))  # Not even root can write beneath a file.
    assert [trials_of_a_new_process() for _ in range(2)] == [1, 1]


@pytest.mark.modelled
@pytest.mark.thorough
def test_a_failure_is_stored_but_not_an_exception(monkeypatch, tmp_path):
    for fault, failures in (planted.AVOIDED["an exception"], 0), (planted.PACKED_GRADIENT, 1):
        verdicts.known.clear()
        with monkeypatch.context() as patch:
            fault.plant(patch)
            check()
        stored = [json.loads(path.read_text()) for path in (tmp_path / "trials").iterdir()]
        assert sum(bool(record["backward"]) for record in stored) == failures


@pytest.mark.thorough
def test_lack_of_memory_is_no_verdict(monkeypatch, caplog, tried, tmp_path):
    def exhausted(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    caplog.set_level("INFO", "te_compat")
    with monkeypatch.context() as patch:
        patch.setattr(running, "_compiled", exhausted)
        trace(backward=True)
    assert "its trial was skipped, as memory is short" in caplog.text
    assert not verdicts.known and not list(tmp_path.rglob("*.json"))
    trace()
    assert len(tried) == 2 and len(verdicts.known) == 1


def test_without_a_gpu_the_trial_is_skipped(monkeypatch, caplog, tried):
    def unknown(backend=None):
        if backend is None:
            return jax.devices()
        raise RuntimeError(f"Unknown backend {backend}")

    caplog.set_level("INFO", "te_compat")
    monkeypatch.setattr(jax, "local_devices", unknown)
    trace(backward=True)
    assert not tried and "its trial was skipped, as JAX has no GPU here" in caplog.text


@pytest.mark.thorough
def test_a_trial_runs_inside_any_transformation_and_mesh(tried):
    operands, d_output = SMALL.draw()
    mesh = Mesh(np.array(jax.devices()[:2]), ("x",))
    attend = checks.attention("te", **LIMIT)

    def layer(operands, ids):
        def step(_, scale):
            scaled = operands | {"value": operands["value"] * scale}
            return None, jax.vmap(lambda _: attend(scaled, ids))(scale[None])[0]

        return jax.lax.scan(jax.checkpoint(step), None, jnp.ones(1, jnp.bfloat16))[1][0]

    mapped = meshes.shard_map(layer, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    with meshes.modern_context(mesh):
        got = jax.jit(checks.both_passes(mapped))(operands, IDS, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, IDS))
    assert len(tried) == 1 and not any(map(any, verdicts.known.values()))


@pytest.mark.thorough
def test_settings_of_the_whole_process_give_no_false_alarm(tried):
    settings = dict(jax_enable_x64=True, jax_debug_nans=True, jax_debug_infs=True)
    settings |= dict(jax_transfer_guard="disallow", jax_numpy_rank_promotion="raise")
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        trace(return_residual=True, query_seq_lengths=np.int32([3, 24]))
    assert len(tried) == 1 and not any(map(any, verdicts.known.values()))


@pytest.mark.thorough
def test_threads_share_a_trial(tried):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: trace(replace(SMALL, batch=batch)), range(1, 5)))
    assert len(tried) == 1


@pytest.mark.thorough
def test_processes_write_at_once(tmp_path):
    script = "import te_compat.testing as t\n" + "t.install()\n" * (current.kernel == "modelled")
    script += "from tests.te.test_trials import trace\ntrace()"
    variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = sys.executable, "-c", script
    workers = [subprocess.Popen(command, cwd=ROOT, env=variables) for _ in range(2)]
    assert [worker.wait(300) for worker in workers] == [0, 0]
    (path,) = (tmp_path / "trials").iterdir()
    assert json.loads(path.read_text())["backward"] == ""
