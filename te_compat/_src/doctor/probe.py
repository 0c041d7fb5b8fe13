"""The part of the doctor that loads native code. It runs in a process of its own, which may die.

It reports each step as it goes, so that what was learned before a crash is kept.
"""

import contextlib
import json
import math
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from te_compat import UnsupportedError, detect

IMPORTING = "importing TransformerEngine"
STARTING = "starting JAX"
PLANNING = "planning the kernels"
RUNNING = "running the kernel"
_LIBRARY = re.compile(
    r"/.*/lib(cudart|cudnn|cublas|cublasLt|nvrtc|nccl|cuda|amdhip64|transformer_engine)\.so[\d.]*$",
    re.MULTILINE,
)
Seen = dict[str, Any]


def main(path: str, *steps: str) -> None:
    with open(path, "a", encoding="utf-8") as file:
        for seen in observe(steps):
            print(json.dumps(seen), file=file, flush=True)


def observe(steps: tuple[str, ...]) -> Iterator[Seen]:
    """``step`` is the one under way, and None after the last."""
    seen: Seen = {}
    for step in steps:
        if step in (PLANNING, RUNNING) and not (seen.get("status") == "ok" and seen.get("gpus")):
            break
        yield {"step": step}
        try:
            news = _STEPS[step]()
        except Exception as error:
            news = {"failures": {step: _failure(error)}}
        seen |= news
        yield news | {"loaded": _loaded_libraries()}
    yield {"step": None}


def _failure(error: BaseException) -> dict[str, str]:
    return {
        "error": f"{type(error).__name__}: {error}".strip().removesuffix(":"),
        "traceback": "".join(traceback.format_exception(error)),
    }


def _loaded_libraries() -> list[str]:
    try:
        mapped = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return []
    return sorted({match[0] for match in _LIBRARY.finditer(mapped)})


def _import() -> Seen:
    found = detect()
    seen: Seen = {
        "status": found.status,
        "version": found.version and str(found.version),
        "backend": found.backend,
    }
    if found.error is not None:
        return seen | {"failures": {IMPORTING: _failure(found.error)}}
    if found.backend == "nvidia":
        with contextlib.suppress(Exception):  # If the engine cannot load, planning will say why.
            from te_compat._src.te.bindings import cudnn_version

            seen["cudnn"] = ".".join(map(str, cudnn_version()))
    return seen


def _start() -> Seen:
    import jax

    gpus = jax.local_devices() if jax.default_backend() == "gpu" else []
    return {
        "jax": jax.__version__,
        "gpus": [
            {"kind": x.device_kind, "architecture": str(getattr(x, "compute_capability", ""))}
            for x in gpus
        ],
    }


def _plan() -> Seen:
    from te_compat._src.doctor import features as trials

    features: list[Seen] = []
    failures = {}
    for feature in trials.FEATURES:
        row: Seen = {"name": feature.name, "forward": False, "backward": False, "reason": None}
        try:
            for direction in ("forward", "backward"):
                trials.plan(feature, backward=direction == "backward")
                row[direction] = True
        except Exception as error:
            row["reason"] = _reason(error)
            if not features:  # The first is the one that every user needs.
                failures[PLANNING] = _failure(error)
        features.append(row)
    return {"features": features, "failures": failures}


def _reason(error: Exception) -> str:
    if not isinstance(error, UnsupportedError):
        return _failure(error)["error"].splitlines()[0]
    said = error.found.partition("it said: ")[2].partition("\n")[0]
    return said or f"for {error.feature}, it needs {error.needs}"


def _run() -> Seen:
    from te_compat._src.doctor import features as trials
    from te_compat._src.self_check import TOLERANCE

    errors = trials.errors_against_oracle()
    is_right = all(error <= TOLERANCE for error in errors.values())
    finite = {name: error if math.isfinite(error) else None for name, error in errors.items()}
    return {"run": {"passed": is_right, "tolerance": TOLERANCE, "errors": finite}}


_STEPS = {IMPORTING: _import, STARTING: _start, PLANNING: _plan, RUNNING: _run}
