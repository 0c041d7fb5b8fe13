"""Runs the probe in a child process, and turns its observations into the doctor's findings."""

import contextlib
import json
import os
import pickle
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from te_compat import __version__
from te_compat._src.doctor import diagnosis, inventory, probe
from te_compat._src.doctor.findings import JSON_VERSION, Findings, Problem, RunResult
from te_compat._src.doctor.inventory import Inventory
from te_compat._src.doctor.probe import Failure, Observations
from te_compat._src.doctor.symptom import Diagnosis, Symptom
from te_compat._src.te import loading

_LINES_KEPT = 25
"""How many of the last lines of its output describe a process that crashed or hung."""
_CHILD = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from te_compat._src.doctor.probe import main; main(*sys.argv[2:])"
)


def examine(run: bool, timeout: int) -> Findings:
    steps = probe.all_steps(run)
    if loading.is_modelled():
        # A child might not inherit the model, and the model loads no library that could crash.
        *_, observed = probe.observe(steps)
        return conclude(inventory.take(), observed, run)
    observed = _in_another_process(steps, timeout)
    if observed.step == probe.IMPORTING:  # The import ended the process, but JAX may still start.
        jax_alone = _in_another_process([probe.STARTING], timeout)
        observed.jax, observed.gpus = jax_alone.jax, jax_alone.gpus
        observed.libraries = jax_alone.libraries
        observed.failures |= jax_alone.failures
    return conclude(inventory.take(), observed, run)


def _in_another_process(steps: list[str], timeout: int) -> Observations:
    # Another job may be using the GPU, and by default JAX takes most of its memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment["TE_COMPAT_VERIFY"] = "0"  # No kernel runs before the steps of --run.
    with tempfile.TemporaryDirectory() as scratch:
        saved, log = Path(scratch, "observations"), Path(scratch, "log")
        saved.write_bytes(pickle.dumps(Observations(step=steps[0])))
        command = sys.executable, "-X", "faulthandler", "-c", _CHILD, json.dumps(sys.path), saved
        status: int | None = None  # It stays so if the process hangs.
        with log.open("wb") as output, contextlib.suppress(subprocess.TimeoutExpired):
            status = subprocess.run(
                [*command, *steps],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=timeout,
            ).returncode
        observed: Observations = pickle.loads(saved.read_bytes())
        written = log.read_text(encoding="utf-8", errors="replace")
    if observed.step is not None:
        before_dump = written.partition("Fatal Python error")[0].strip().splitlines()
        error = "\n".join([_ending(status, timeout), *before_dump[-_LINES_KEPT:]])
        observed.failures[observed.step] = Failure(
            error, written, "hang" if status is None else "crash"
        )
    return observed


def _ending(status: int | None, timeout: int) -> str:
    if status is None:
        return f"The process had not finished after {timeout} s."
    if status >= 0:
        return f"The process exited with status {status}."
    return f"The process was killed by signal {-status} ({signal.strsignal(-status)})."


def conclude(installed: Inventory, observed: Observations, run: bool) -> Findings:
    te = installed.named(rf"{inventory.META}.*")
    version, backend = observed.version, observed.backend
    if observed.status is None:  # The import never returned, so only the metadata can tell.
        version = te.get(inventory.META)
        backend = "rocm" if "rocm" in " ".join([*te, *te.values()]) else "nvidia"
    problems = list(_problems(installed, observed, is_amd_build=backend == "rocm"))
    not_run = RunResult(passed=False, tolerance=None, errors={}) if run else None
    return Findings(
        version=JSON_VERSION,
        ok=not problems,
        te_compat=__version__,
        python=platform.python_version(),
        status=observed.status or "broken",
        modelled=observed.modelled,
        transformer_engine=version,
        backend=backend,
        distributions=installed.distributions,
        jax=observed.jax or installed.distributions.get("jax"),
        gpus=observed.gpus or [],
        driver=installed.driver,
        cudnn=observed.cudnn,
        libraries=observed.libraries,
        features=observed.features,
        known_faults=observed.known_faults,
        run=observed.run or not_run,
        trials=observed.trials,
        problems=problems,
    )


def _problems(
    installed: Inventory, observed: Observations, is_amd_build: bool
) -> Iterator[Problem]:
    no_error = Symptom(installed, loaded=tuple(observed.libraries), is_amd_build=is_amd_build)
    # Two steps can fail for one reason. It is reported once, with the first error.
    diagnoses: dict[Diagnosis, Failure | None] = {}
    sees_no_gpu = observed.gpus == [] and not observed.modelled
    if sees_no_gpu and no_error.lacks_driver:  # First, since no other fix gives it a kernel.
        diagnoses[diagnosis.no_gpu(no_error)] = None
    if observed.status == "absent":
        diagnoses[diagnosis.absent(no_error)] = None
    for step, failure in observed.failures.items():
        found = diagnosis.diagnose(replace(no_error, step=step, text=failure.traceback))
        if found.id == "unknown" and failure.kind == "hang":
            fix = "Check the GPU, or raise --timeout."
            found = Diagnosis("hang", f"It hung while {step}.", fix)
        elif found.id == "unknown" and failure.kind == "crash":
            found = found._replace(id="crash", cause=f"It crashed while {step}.")
        elif found.id == "old-cudnn" and observed.modelled:
            found = found._replace(fix="Model a later cuDNN, with `te-compat run --cudnn`.")
        diagnoses.setdefault(found, failure)
    if sees_no_gpu:
        diagnoses[diagnosis.no_gpu(no_error)] = None
    if observed.run and not observed.run["passed"]:
        fix = "Do not train on this installation: try another cuDNN or another release."
        diagnoses[Diagnosis("wrong-results", "The fused kernel's results are wrong.", fix)] = None
    for found, first_failure in diagnoses.items():
        yield Problem(
            id=found.id,
            cause=found.cause,
            mend=found.fix,
            error=first_failure.error if first_failure else None,
            traceback=first_failure.traceback if first_failure else None,
        )
