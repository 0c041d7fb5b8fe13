"""``te-compat doctor`` on broken installations, and on a release with its kernel."""

import json
import subprocess
import sys
from pathlib import Path

import packaging
import pytest

import te_compat
from harness import checks, gaps
from harness.environment import current
from te_compat import testing
from te_compat._src import cli
from te_compat._src.doctor import examine as doctor
from te_compat._src.doctor import features, inventory, probe, report
from te_compat._src.te.trials import verdicts
from tests.doctor.stand_ins import first_about_te
from tests.te import planted_faults

LIBRARIES = {"wheel_lib/libtransformer_engine.so": "", "transformer_engine_jax.abi3.so": ""}
WHOLE = dict.fromkeys(["transformer_engine" + part for part in ("", "_cu13", "_jax")], "2.13.0")
INSTALL = "pip install 'transformer-engine[core-cu13]==2.13.0'"
JAX = "__version__ = '0.6.2'\ndefault_backend = lambda: 'cpu'"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def examine(tmp_path):
    """Runs the command where only the given stand-ins for TransformerEngine and JAX exist."""

    def examine(init, *options, files=LIBRARIES, distributions=WHOLE):
        for package in (packaging, te_compat):
            (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
        files = files | ({} if init is None else {"__init__.py": init})
        write(tmp_path / "transformer_engine", files)
        write(tmp_path, {"jax.py": JAX})
        for name, version in distributions.items():
            metadata = f"Name: {name}\nVersion: {version}\n"
            write(tmp_path, {f"{name}-{version}.dist-info/METADATA": metadata})
        environment = {"PYTHONPATH": str(tmp_path), "PYTHONWARNINGS": "error"}
        command = sys.executable, "-S", "-m", "te_compat", "doctor", "--json", *options
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True)
        assert (done.returncode, done.stderr) == (1, b"")
        return json.loads(done.stdout)

    return examine


def test_the_json_is_pinned(examine):
    found = examine(None, "--run", files={}, distributions={})
    in_order = ["absent", "no-gpu"] if inventory.take().has_driver else ["no-gpu", "absent"]
    assert [problem.pop("id") for problem in found["problems"]] == in_order
    assert list(found.pop("problems")[0]) == ["cause", "mend", "error", "traceback"]
    assert found == {
        **dict(version=1, ok=False, te_compat=te_compat.__version__, status="absent", jax="0.6.2"),
        **dict(transformer_engine=None, backend=None, cudnn=None, distributions={}),
        **dict(python=found["python"], driver=found["driver"], gpus=[], libraries=[], features=[]),
        **dict(modelled=False, known_faults=[], trials=[]),
        "run": dict(passed=False, tolerance=None, errors={}),
    }


def raising(error):
    return f"raise OSError({error!r})"


@pytest.mark.parametrize(
    ("init", "layout", "problem", "fix"),
    [
        (
            raising("undefined symbol: cublasLtGroupedMatrixLayoutInit_internal"),
            {},
            "old-cublas",
            "pip install --upgrade 'nvidia-cublas<14'",
        ),
        (
            raising("Multiple libcudart libraries found: libcudart.so.12 and libcudart.so.13"),
            dict(distributions=WHOLE | {"nvidia_cuda_runtime_cu12": "12.9"}),
            "two-cuda-runtimes",
            "pip uninstall -y nvidia-cuda-runtime-cu12",
        ),
        (
            "import os, types\nnvidia = types.SimpleNamespace(__file__=None)\n"
            "os.fspath(nvidia.__file__)",
            {},
            "nvidia-namespace",
            "export NVTE_CUDA_INCLUDE_DIR=",
        ),
        (raising("libcudnn.so.9: cannot open shared"), {}, "missing-library", "nvidia-cudnn-cu13"),
        (raising("libcuda.so.1: cannot open shared"), {}, "no-driver", "nvidia-smi"),
        (raising("requires cuDNN 9.12.0 or later"), {}, "old-cudnn", "cudnn-cu13>=9.12.0"),
        (raising("No module named 'flax'"), {}, "missing-package", "pip install flax"),
        ("from jax import gone", {}, "jax-mismatch", "jax[cuda13]"),
        (raising("new"), {}, "unknown", INSTALL),
        (
            raising("mismatch"),
            dict(distributions=WHOLE | {"transformer_engine_jax": "2.12.0"}),
            "version-mismatch",
            "--no-cache-dir transformer-engine-jax==2.13.0",
        ),
        ("", dict(files={"libtransformer_engine.so": ""}), "no-extension", INSTALL),
        ("", dict(files={}), "no-core", INSTALL),
        (None, {}, "no-package", INSTALL),
        (
            raising("libcudnn.so: cannot open"),
            dict(distributions={"transformer_engine_rocm7": "2.8"}),
            "wrong-vendor",
            "AMD",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_broken_import_gets_its_cause_its_error_and_its_fix(examine, init, layout, problem, fix):
    found = examine(init, **layout)
    first = first_about_te(found)
    assert (found["status"], first["id"]) == ("broken", problem) and fix in first["mend"]
    assert first["error"] in first["traceback"]
    lines = [first["cause"], first["error"], *first["mend"].splitlines()]
    assert all(f" {line}\n" in report.render(found) for line in lines)


@pytest.mark.parametrize(
    ("ending", "options", "problem", "words"),
    [
        ("os.kill(os.getpid(), 11)", [], "crash", "signal 11"),
        ("os._exit(0)", [], "crash", "status 0"),
        ("time.sleep(60)", ["--timeout=3"], "hang", "after 3 s"),
    ],
)
def test_it_survives_an_import_that_does_not_return(examine, ending, options, problem, words):
    no_core = "import os, resource, time\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    found = examine(no_core + f"os.write(1, b'last \\x1b\\xff words')\n{ending}", *options)
    first = first_about_te(found)
    assert first["id"] == problem and words in first["error"] and "last" in first["error"]
    assert (found["status"], found["transformer_engine"]) == ("broken", "2.13.0")
    assert "\x1b" not in report.render(found) and found["jax"] == "0.6.2"


@pytest.mark.te
@pytest.mark.modelled
def test_the_real_meta_wheel_alone(monkeypatch):
    monkeypatch.delenv("NVTE_PROJECT_BUILDING")
    seen = doctor._in_another_process([probe.IMPORTING], 120)
    (problem,) = doctor.conclude(inventory.take(), seen, run=False)["problems"]
    assert problem["id"] == "meta-wheel-alone" and problem["error"]
    assert f"=={current.release}" in problem["mend"]


@pytest.fixture
def examine_here(monkeypatch):
    """The doctor's steps in this process, for some of the features."""
    if current.kernel == "modelled":
        whole = inventory.Inventory({"transformer-engine-cu13": "2.17.1"})
        monkeypatch.setattr(inventory, "take", lambda: whole)

    def examine_here(*names, run=False, as_real=False):
        monkeypatch.setattr(features, "FEATURES", [x for x in features.FEATURES if x.name in names])
        *_, observed = probe.observe(probe.all_steps(run))
        if as_real:
            observed.modelled, observed.gpus = False, [dict(kind="H100", architecture="9.0")]
        return doctor.conclude(inventory.take(), observed, run)

    return examine_here


@pytest.mark.te
def test_a_working_release_passes_and_says_which_features_it_has(examine_here):
    # The other tests run each release's passes; modelled, once is enough for the doctor's.
    run = current.kernel == "real" or current.release.public == testing.RELEASES[-1]
    found = examine_here("packed attention", "sinks", run=run)
    packed, sinks = found["features"]
    assert found["ok"] == packed["backward"] == checks.has_backward("te")
    assert sinks["forward"] == (not gaps.gaps_of("te", "packed sinks"))
    assert found["modelled"] == (current.kernel == "modelled")
    is_real_and_right = found["ok"] and run and not found["modelled"]
    assert ("rounding" in report.render(found)) == is_real_and_right
    assert found["cudnn"] == (current.cudnn and ".".join(map(str, current.cudnn)))


@pytest.mark.te
@pytest.mark.modelled
def test_over_the_model_the_command_says_so(monkeypatch, capsys):
    monkeypatch.setattr(features, "FEATURES", features.FEATURES[:1])
    monkeypatch.setattr(features, "errors_against_oracle", lambda: {"output": 0.001})
    cli.main(["doctor", "--run"])
    text = capsys.readouterr().out
    for start in ("TransformerEngine ", "cuDNN", "Modelled features", "Error of", "No problem"):
        (line,) = (line for line in text.splitlines() if line.startswith(start))
        assert "modelled" in line.lower()
    cli.main(["doctor", "--json"])
    assert json.loads(capsys.readouterr().out)["modelled"] is True


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.parametrize(("cudnn", "needed"), [((9, 19, 0), "9.22"), ((9, 10, 1), "9.10.2")])
def test_a_cudnn_that_stops_training(examine_here, machine, cudnn, needed):
    machine.cudnn = cudnn
    is_stopped = cudnn == (9, 10, 1) or current.release.release[:2] == (2, 17)
    found = examine_here("packed attention", "dropout", as_real=True)
    assert [problem["id"] for problem in found["problems"]] == ["old-cudnn"] * is_stopped
    if is_stopped:
        refused = [x["suggestion"] for x in found["known_faults"] if x["handling"] == "refused"]
        assert any(suggestion in found["problems"][0]["error"] for suggestion in refused)
        assert found["problems"][0]["mend"] == f"pip install 'nvidia-cudnn-cu13>={needed}'"
        assert "as above" in report.render(found)
        assert "--cudnn" in examine_here("packed attention")["problems"][0]["mend"]


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.thorough
def test_the_run_tries_each_feature_afresh(examine_here, monkeypatch, tmp_path):
    monkeypatch.setenv("TE_COMPAT_CACHE_DIR", str(tmp_path))
    names = "packed attention", "unpacked attention"
    assert not examine_here(*names)["trials"]
    for is_faulty in False, True:  # The verdicts of the first round are on the disk by the second.
        monkeypatch.setattr(verdicts, "known", {})
        if is_faulty:
            planted_faults.PACKED_GRADIENT.plant(monkeypatch)
        found = examine_here(*names, run=True)
        failures = [(x["feature"], x["failure"][:32]) for x in found["trials"] if x["failure"]]
        assert failures == [(names[0], "the gradient of the query is off")] * is_faulty
        assert {trial["feature"] for trial in found["trials"]} == set(names)
        assert found["ok"] and bool(found["features"][0]["polyfills"]) == is_faulty
        text = report.render(found)
        assert ("FAILED  packed" in text) == ("failed some trials" in text) == is_faulty


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.parametrize("gpu", [80, 90])
@pytest.mark.thorough
def test_a_feature_says_what_it_is_built_from(examine_here, machine, gpu):
    machine.compute_capability = gpu
    with testing.kernel_calls() as calls:
        found = examine_here("packed attention", "bias", run=True)
    packed, bias = found["features"]
    assert found["ok"] and bool(packed["polyfills"]) == (gpu == 80)
    assert f"yes, with {bias['polyfills']}" in report.render(found) and "mask" in bias["polyfills"]
    assert [call.packed for call in calls] == [gpu == 90] * 2
    is_named = any("packed input on sm80" in x["summary"] for x in found["known_faults"])
    assert is_named == (gpu == 80)


def test_every_feature_is_a_call_that_fused_attention_takes(monkeypatch):
    monkeypatch.setitem(features._PACKED, "implementation", "xla")
    probe._plan(observed := probe.Observations())
    rows = observed.features
    assert [row["name"] for row in rows if row["backward"]] == [x.name for x in features.FEATURES]


@pytest.mark.parametrize("fault", ["none", "leak", "nan"])
def test_wrong_numbers_fail_the_run(monkeypatch, fault):
    def attend(segments, **given):
        given |= {"implementation": "xla", "segments": None if fault == "leak" else segments}
        return te_compat.fused_attention(**given) * (float("nan") if fault == "nan" else 1)

    monkeypatch.setattr("te_compat._src.self_check.fused_attention", attend)
    probe._run(seen := probe.Observations(status="ok"))
    found = json.loads(json.dumps(doctor.conclude(inventory.take(), seen, True), allow_nan=False))
    assert [x["id"] for x in found["problems"]] == ["wrong-results"] * (fault != "none")
    assert ("not finite" in report.render(found)) == (fault == "nan")


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ("RuntimeError: CUDNN_ATTR_OPERATION_RESHAPE_MODE failed: BAD_PARAM", "old-cudnn"),
        ("Multiple libcudart libraries found: a and b. Using b.\nabort", "unknown"),
        (str(te_compat.UnsupportedError("packed input", "Hopper", "A100", "Move.")), "unsupported"),
    ],
)
def test_what_a_kernel_says_as_it_fails(written, problem):
    seen = probe.Observations(status="ok", failures={probe.RUNNING: probe.Failure("", written)})
    assert doctor.conclude(inventory.take(), seen, True)["problems"][0]["id"] == problem


@pytest.mark.te
@pytest.mark.gpu
def test_the_command_on_a_gpu():
    command = sys.executable, "-m", "te_compat", "doctor", "--run", "--json"
    done = subprocess.run(command, capture_output=True)
    assert (done.returncode == 0) == json.loads(done.stdout)["ok"] == checks.has_backward("te")
