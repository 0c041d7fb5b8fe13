"""The part of the doctor that loads native code, and so may crash or hang.

It runs in a child process and saves what it knows after each step, so a crash loses nothing.
"""

import contextlib
import math
import pickle
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from te_compat import UnsupportedError, detect
from te_compat._src.doctor import libraries
from te_compat._src.doctor.findings import FeatureSupport, Gpu, ReportedFault, RunResult, Trial

if TYPE_CHECKING:
    from te_compat._src.doctor.features import Feature

IMPORTING = "importing TransformerEngine"
STARTING = "starting JAX"
LOOKING_UP = "looking up the known faults"
PLANNING = "planning the kernels"
TRYING = "running the trials"
RUNNING = "running the kernel"
_LIBRARY = re.compile(
    rf"/.*/lib({'|'.join(library.stem for library in libraries.NVIDIA)}"
    r"|cublasLt|cuda|amdhip64|transformer_engine)\.so[\d.]*$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Failure:
    error: str
    traceback: str
    """For a process that crashed or hung, everything that it had written."""
    kind: Literal["exception", "crash", "hang"] = "exception"

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        summary = f"{type(error).__name__}: {error}".strip().removesuffix(":")
        return cls(summary, "".join(traceback.format_exception(error)))


@dataclass
class Observations:
    """What the steps have found so far. A field is None until its step has succeeded."""

    step: str | None = None
    """The step that is under way; None after the last."""
    failures: dict[str, Failure] = field(default_factory=dict)
    """By step."""
    status: str | None = None
    version: str | None = None
    backend: str | None = None
    modelled: bool = False
    cudnn: str | None = None
    jax: str | None = None
    gpus: list[Gpu] | None = None
    features: list[FeatureSupport] = field(default_factory=list)
    known_faults: list[ReportedFault] = field(default_factory=list)
    run: RunResult | None = None
    trials: list[Trial] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    """The paths of the GPU libraries that are loaded."""

    @property
    def has_kernel(self) -> bool:
        return self.status == "ok" and bool(self.gpus or self.modelled)


def all_steps(run: bool) -> list[str]:
    return [step for step in _STEPS if run or step not in (TRYING, RUNNING)]


def main(path: str, *steps: str) -> None:
    """Run the steps, and keep the latest observations in the file at `path`."""
    draft = Path(f"{path}.draft")
    for observed in observe(steps):
        draft.write_bytes(pickle.dumps(observed))
        draft.replace(path)


def observe(steps: Sequence[str]) -> Iterator[Observations]:
    """Yield the observations before each step, as it goes on, and once more after the last."""
    observed = Observations()
    for step in steps:
        if step not in (IMPORTING, STARTING) and not observed.has_kernel:
            break
        observed.step = step
        yield observed
        try:
            yield from _STEPS[step](observed) or ()
        except Exception as error:
            observed.failures[step] = Failure.of(error)
        observed.libraries = _loaded_libraries()
    observed.step = None
    yield observed


def _loaded_libraries() -> list[str]:
    try:
        mapped = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return []
    return sorted({match[0] for match in _LIBRARY.finditer(mapped)})


def _import(observed: Observations) -> None:
    found = detect()
    observed.status, observed.backend = found.status, found.backend
    observed.modelled = found.modelled
    observed.version = None if found.version is None else str(found.version)
    if found.error is not None:
        observed.failures[IMPORTING] = Failure.of(found.error)
    elif found.backend == "nvidia":
        # If the bindings do not load, the planning step reports why.
        with contextlib.suppress(Exception):
            from te_compat._src.te.bindings import cudnn_version

            observed.cudnn = ".".join(map(str, cudnn_version()))


def _start(observed: Observations) -> None:
    import jax

    gpus = jax.local_devices() if jax.default_backend() == "gpu" else []
    observed.jax = jax.__version__
    observed.gpus = [
        Gpu(kind=gpu.device_kind, architecture=str(getattr(gpu, "compute_capability", "")))
        for gpu in gpus
    ]


def _look_up(observed: Observations) -> None:
    from te_compat._src.te import known_faults

    observed.known_faults = [
        ReportedFault(
            summary=x.summary, handling=x.handling, suggestion=x.suggestion, link=x.link or None
        )
        for x in known_faults.in_this_installation()
    ]


def _plan(observed: Observations) -> None:
    from te_compat._src.doctor import features

    observed.features = [_support(feature, observed) for feature in features.FEATURES]


def _try(observed: Observations) -> Iterator[Observations]:
    """Plan each feature again, now with trials."""
    from te_compat._src.doctor import features
    from te_compat._src.te.trials import verdicts

    for at, feature in enumerate(features.FEATURES):
        with verdicts.review() as asked:
            observed.features[at] = _support(feature, observed)
        for kind, verdict in asked.items():
            trial = Trial(feature=feature.name, call=str(kind), failure=verdict.backward or None)
            observed.trials.append(trial)
        yield observed


def _support(feature: "Feature", observed: Observations) -> FeatureSupport:
    from te_compat._src.doctor import features

    support = FeatureSupport(
        name=feature.name, forward=False, backward=False, reason=None, polyfills=None
    )
    try:
        support["polyfills"] = features.plan(feature, backward=False)
        support["forward"] = True
        features.plan(feature, backward=True)
        support["backward"] = True
    except Exception as error:
        support["reason"] = _reason(error)
        if feature.is_required:
            observed.failures[PLANNING] = Failure.of(error)
    return support


def _reason(error: Exception) -> str:
    """One line on why a feature was refused: TransformerEngine's own words, if there are any."""
    if not isinstance(error, UnsupportedError):
        return Failure.of(error).error.splitlines()[0]
    quoted = error.found.partition("it said: ")[2].partition("\n")[0]
    return quoted or f"for {error.feature}, it needs {error.needs}"


def _run(observed: Observations) -> None:
    from te_compat._src.doctor import features
    from te_compat._src.self_check import TOLERANCE
    from te_compat._src.te.trials import verdicts

    with verdicts.review():  # The call takes the route that its trials left.
        errors = features.errors_against_oracle()
    observed.run = RunResult(
        passed=all(error <= TOLERANCE for error in errors.values()),
        tolerance=TOLERANCE,
        errors={name: error if math.isfinite(error) else None for name, error in errors.items()},
    )


_STEPS: dict[str, Callable[[Observations], Iterator[Observations] | None]] = {
    IMPORTING: _import,
    STARTING: _start,
    LOOKING_UP: _look_up,
    PLANNING: _plan,
    TRYING: _try,
    RUNNING: _run,
}
