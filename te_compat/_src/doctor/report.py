"""The doctor's findings as text."""

from collections.abc import Iterator

from te_compat._src.doctor.findings import Findings, Problem
from te_compat._src.text import printable

_WIDTH = 24
_HANDLING = {"avoided": "avoids", "refused": "refuses"}
_STATUS = {"ok": "imports", "broken": "does not import"}


def render(found: Findings) -> str:
    sections = [part(found) for part in (_inventory, _features, _known_faults, _trials, _run)]
    sections += map(_problem, found["problems"])
    blocks = ["\n".join(map(printable, section)) for section in sections]
    return "\n\n".join([*filter(None, blocks), _verdict(found) + _caveat(found)])


def _rows(label: str, values: list[str], width: int = _WIDTH) -> Iterator[str]:
    for at, value in enumerate(values or ["none"]):
        yield f"{'' if at else label:{width}}{value}"


def _inventory(found: Findings) -> Iterator[str]:
    te = "not installed"
    if found["status"] != "absent":
        version = found["transformer_engine"] or "unknown version"
        te = f"{version} ({found['backend']}), {_STATUS[found['status']]}"
    cudnn = found["cudnn"] or "unknown"
    if found["modelled"]:
        te, cudnn = f"{te}, over a modelled kernel", f"{cudnn}, modelled"
    gpus = [f"{gpu['kind']} ({gpu['architecture']})" for gpu in found["gpus"]]
    rows = {
        "te-compat": [f"{found['te_compat']} on Python {found['python']}"],
        "TransformerEngine": [te],
        "JAX": [found["jax"] or "not installed"],
        "GPUs": [f"{gpus.count(gpu)} x {gpu}" for gpu in dict.fromkeys(gpus)],
        "Driver": [found["driver"] or "none found"],
        "cuDNN in use": [cudnn],
        "Distributions": [f"{name} {version}" for name, version in found["distributions"].items()],
        "Libraries loaded": found["libraries"],
    }
    for label, values in rows.items():
        yield from _rows(label, values)


def _features(found: Findings) -> Iterator[str]:
    if not found["features"]:
        yield from _rows("Fused features", ['none; implementation="xla" needs only JAX'])
        return
    kind = "Modelled" if found["modelled"] else "Fused"
    yield f"{kind} features, in bfloat16 and packed unless named otherwise:"
    last_reason = None
    for feature in found["features"]:
        answer = "yes" if feature["backward"] else "forward only" if feature["forward"] else "no"
        answer += f", with {feature['polyfills']}" if feature["polyfills"] else ""
        if reason := feature["reason"]:
            answer += ": as above" if reason == last_reason else f": {reason}"
        last_reason = reason
        yield from _rows(f"  {feature['name']}", [answer], _WIDTH + 2)


def _known_faults(found: Findings) -> Iterator[str]:
    if found["known_faults"]:
        yield "Known faults of this TransformerEngine, cuDNN and GPU, and what te_compat does:"
    for fault in found["known_faults"]:
        advice = f"{fault['suggestion']}. {fault['link'] or ''}".strip()
        if fault["handling"] == "avoided":
            advice = f"If you call TransformerEngine yourself: {advice}"
        yield from _rows(f"  {_HANDLING[fault['handling']]}", [f"{fault['summary']}.", advice], 11)


def _trials(found: Findings) -> Iterator[str]:
    if found["trials"]:
        yield "Trials of small calls against dense attention. te_compat avoids the kinds that fail:"
    for trial in found["trials"]:
        lines = [f"FAILED  {trial['call']}", f"        {trial['failure']}"]
        lines = lines if trial["failure"] else [f"passed  {trial['call']}"]
        yield from _rows(f"  {trial['feature']}", lines, _WIDTH + 2)


def _run(found: Findings) -> Iterator[str]:
    run = found["run"]
    if run and not run["errors"]:
        yield "The packed forward and backward pass could not run."
    elif run:
        kind = "modelled" if found["modelled"] else "packed"
        yield f"Error of a {kind} forward and backward pass (at most {run['tolerance']:.0%}):"
        for name, error in run["errors"].items():
            label = name if name == "output" else f"{name} gradient"
            yield from _rows(f"  {label}", ["not finite" if error is None else f"{error:.2%}"])


def _problem(problem: Problem) -> Iterator[str]:
    yield f"Problem [{problem['id']}]: {problem['cause']}"
    if problem["error"]:
        yield from _rows("  error:", problem["error"].splitlines(), 9)
    yield from _rows("  fix:", problem["mend"].splitlines(), 9)


def _caveat(found: Findings) -> str:
    failed = any(trial["failure"] for trial in found["trials"])
    caveat = " But the kernel failed some trials, so te_compat takes slower routes for those calls."
    return caveat if failed and found["ok"] else ""


def _verdict(found: Findings) -> str:
    if found["modelled"]:
        outcome = "No problem found" if found["ok"] else "Packed attention cannot train"
        return f"{outcome} over the modelled kernel. No real kernel, cuDNN or GPU was checked."
    if not found["ok"]:
        return "TransformerEngine cannot train with packed attention here."
    if found["run"]:
        return "No problem found: the fused kernel ran, and is right to within rounding."
    return "No problem found. No kernel has run: add --run for that."
