"""``te-compat doctor``: probe the installation from outside, and say what was found."""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from te_compat import __version__
from te_compat._src.doctor import diagnosis, inventory, probe
from te_compat._src.doctor.diagnosis import Cause, Symptom
from te_compat._src.doctor.probe import Seen

JSON_VERSION = 1
_LAST_WORDS = 25
"""How many lines to keep of what a process wrote before it died."""
_CHILD = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from te_compat._src.doctor.probe import main; main(*sys.argv[2:])"
)


def examine(run: bool, timeout: int) -> dict[str, Any]:
    steps = [probe.IMPORTING, probe.STARTING, probe.PLANNING, *[probe.RUNNING] * run]
    seen = _in_another_process(steps, timeout)
    if seen.get("step") == probe.IMPORTING:  # JAX may start all the same.
        seen = merged([seen, _in_another_process([probe.STARTING], timeout)])
    return conclude(inventory.take(), seen, run)


def merged(reports: Iterable[Seen]) -> Seen:
    seen: Seen = {"failures": {}}
    for report in reports:
        seen |= report | {"failures": seen["failures"] | report.get("failures", {})}
    return seen


def _in_another_process(steps: list[str], timeout: int) -> Seen:
    # Another job may be using the GPU, and by default JAX takes most of its memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryDirectory() as scratch:
        reports, log = Path(scratch, "reports"), Path(scratch, "log")
        reports.touch()
        command = sys.executable, "-X", "faulthandler", "-c", _CHILD, json.dumps(sys.path), reports
        with log.open("wb") as output:
            try:
                status: int | None = subprocess.run(
                    [*command, *steps],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=timeout,
                ).returncode
            except subprocess.TimeoutExpired:
                status = None
        whole_lines = reports.read_text(encoding="utf-8").split("\n")[:-1]
        seen = merged([{"step": steps[0]}, *map(json.loads, whole_lines)])
        written = log.read_text(encoding="utf-8", errors="replace")
    if seen["step"] is not None:
        before_dump = written.partition("Fatal Python error")[0].strip().splitlines()
        error = "\n".join([_ending(status, timeout), *before_dump[-_LAST_WORDS:]])
        seen["failures"][seen["step"]] = {"error": error, "traceback": written, "died": status}
    return seen


def _ending(status: int | None, timeout: int) -> str:
    if status is None:
        return f"The process had not finished after {timeout} s."
    if status >= 0:
        return f"The process exited with status {status}."
    return f"The process was killed by signal {-status} ({signal.strsignal(-status)})."


def conclude(found: inventory.Inventory, seen: Seen, run: bool) -> dict[str, Any]:
    """The doctor's JSON."""
    te = found.named(rf"{inventory.META}.*")
    by_name = "rocm" if any("rocm" in name + version for name, version in te.items()) else "nvidia"
    backend = seen.get("backend", by_name)
    problems = list(_problems(found, seen, is_rocm=backend == "rocm"))
    not_run: Seen | None = {"passed": False, "tolerance": None, "errors": {}} if run else None
    return {
        "version": JSON_VERSION,
        "ok": not problems,
        "te_compat": __version__,
        "python": platform.python_version(),
        "status": seen.get("status", "broken"),
        "transformer_engine": seen.get("version", te.get(inventory.META)),
        "backend": backend,
        "distributions": found.distributions,
        "jax": seen.get("jax", found.distributions.get("jax")),
        "gpus": seen.get("gpus", []),
        "driver": found.driver,
        "cudnn": seen.get("cudnn"),
        "libraries": seen.get("loaded", []),
        "features": seen.get("features", []),
        "run": seen.get("run", not_run),
        "problems": problems,
    }


def _problems(found: inventory.Inventory, seen: Seen, is_rocm: bool) -> Iterator[Seen]:
    plain = Symptom(found, "", "", is_rocm)
    causes: list[tuple[Cause, Seen]] = []
    if seen.get("status") == "absent":
        causes.append((diagnosis.absent(plain), {}))
    for step, failure in seen["failures"].items():
        cause = diagnosis.diagnose(Symptom(found, step, failure["traceback"], is_rocm))
        if cause.id == "unknown" and failure.get("died", 0) is None:
            cause = Cause("hang", f"It hung while {step}.", "Check the GPU, or raise --timeout.")
        elif cause.id == "unknown" and "died" in failure:
            cause = cause._replace(id="crash", cause=f"It crashed while {step}.")
        if all(cause != known for known, _ in causes):
            causes.append((cause, failure))
    if seen.get("gpus") == []:
        causes.append((diagnosis.no_gpu(plain), {}))
    if not seen.get("run", {"passed": True})["passed"]:
        mend = "Do not train on this installation: try another cuDNN or another release."
        causes.append((Cause("wrong-results", "The fused kernel's results are wrong.", mend), {}))
    for cause, failure in causes:
        yield cause._asdict() | {name: failure.get(name) for name in ("error", "traceback")}
