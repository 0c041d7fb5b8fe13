"""What the doctor finds. `Findings` is its JSON, which docs/doctor.md describes."""

from typing import TypedDict

JSON_VERSION = 1


class Gpu(TypedDict):
    kind: str
    architecture: str


class FeatureSupport(TypedDict):
    name: str
    forward: bool
    backward: bool
    reason: str | None
    polyfills: str | None
    """What te_compat builds the feature from, if the kernel does not take the call as it is."""


class ReportedFault(TypedDict):
    summary: str
    handling: str
    suggestion: str
    link: str | None


class Trial(TypedDict):
    feature: str
    call: str
    """The small call of the kernel that was tried for it."""
    failure: str | None


class RunResult(TypedDict):
    passed: bool
    tolerance: float | None
    errors: dict[str, float | None]


class Problem(TypedDict):
    id: str
    cause: str
    mend: str
    """The suggested fix."""
    error: str | None
    traceback: str | None


class Findings(TypedDict):
    version: int
    ok: bool
    te_compat: str
    python: str
    status: str
    modelled: bool
    transformer_engine: str | None
    backend: str | None
    distributions: dict[str, str]
    jax: str | None
    gpus: list[Gpu]
    driver: str | None
    cudnn: str | None
    libraries: list[str]
    features: list[FeatureSupport]
    known_faults: list[ReportedFault]
    run: RunResult | None
    trials: list[Trial]
    problems: list[Problem]
