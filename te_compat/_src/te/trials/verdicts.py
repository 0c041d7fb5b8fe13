"""The verdict on each kind of call: from this process, from the disk, or from a new trial."""

import contextlib
import functools
import hashlib
import json
import logging
import threading
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax

from te_compat import __version__
from te_compat._src import environment_variables
from te_compat._src.te import capabilities, known_faults, loading, obstacles
from te_compat._src.te.capabilities import Machine
from te_compat._src.te.detect import detect, package_folder
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.trials import running
from te_compat._src.te.trials.running import NoVerdictError, Verdict

_logger = logging.getLogger("te_compat")
_lock = threading.Lock()
known: dict[tuple[Machine, KernelCall], Verdict] = {}
"""The verdicts that this process has asked for."""


_review: ContextVar[dict[KernelCall, Verdict] | None] = ContextVar("review", default=None)


@contextlib.contextmanager
def review() -> Iterator[dict[KernelCall, Verdict]]:
    """In the block trials are on, and replace the stored verdicts. Gives those that were asked."""
    asked: dict[KernelCall, Verdict] = {}
    token = _review.set(asked)
    try:
        yield asked
    finally:
        _review.reset(token)


def are_wanted() -> bool:
    chosen = environment_variables.verify()
    return _review.get() is not None or (not detect().modelled if chosen is None else chosen)


def of(kind: KernelCall) -> Verdict:
    """Raises `NoVerdictError` if there is none and the trial cannot run."""
    machine = capabilities.machine()
    with _lock:
        if (verdict := known.get((machine, kind))) is None:
            known[machine, kind] = verdict = _stored_or_new(machine, kind)
            if verdict.backward:
                message = "The kernel failed a trial (%s): %s. te_compat avoids this kind of call."
                _logger.warning(message, kind, verdict.backward)
    if (asked := _review.get()) is not None:
        asked[kind] = verdict
    return verdict


def _stored_or_new(machine: Machine, kind: KernelCall) -> Verdict:
    device = _device()
    key = {
        "te_compat": __version__,
        "transformer_engine": f"{machine.installation} {_libraries()}",
        "cudnn": str(machine.cudnn),
        "gpu": f"{device.device_kind} {machine.compute_capability}",
        "jax": f"{jax.__version__} {device.client.platform_version}",
        "variables": str(machine.variables),
        "kind": repr(kind),
    }
    if _review.get() is None and (stored := _read(key)):
        return stored
    if obstacle := obstacles.find(kind, known_faults.in_this_installation()):
        raise NoVerdictError(f"in a call as small as the trial, {obstacle.reason}")
    verdict = running.run(kind, device)
    _logger.debug("A trial (%s) found: %s.", kind, verdict.backward or "nothing wrong")
    if not verdict.raised:
        _write(key, verdict)
    return verdict


def _device() -> Any:
    """The caller's default device if that can run the kernel, else this process's first."""
    try:
        devices = jax.local_devices(backend="cpu" if detect().modelled else "gpu")
    except RuntimeError as error:
        raise NoVerdictError("JAX has no GPU here") from error
    default = jax.config.values["jax_default_device"]
    return default if default in devices else devices[0]


@functools.cache
def _libraries() -> list[tuple[str, int, int]]:
    """Two builds can have one version, so their files tell them apart."""
    folder, extension = package_folder(), getattr(loading.native_module(), "__file__", None)
    paths = {Path(extension)} if extension else set()
    if folder:
        paths.update(folder.glob("*.so"), folder.glob("*/*.so"), folder.parent.glob("libtrans*.so"))
    return sorted((x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in paths if x.exists())


def _path(key: dict[str, str]) -> Path:
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return environment_variables.cache_folder() / "trials" / f"{name}.json"


def _read(key: dict[str, str]) -> Verdict | None:
    """None if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        match json.loads(_path(key).read_bytes()):
            case {"key": found, "forward": str(forward), "backward": str(backward)} if found == key:
                return Verdict(forward, backward)
    return None


def _write(key: dict[str, str], verdict: Verdict) -> None:
    """A file gets its name once it is whole, so any number of processes may write at once."""
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    record = {"key": key, "forward": verdict.forward, "backward": verdict.backward}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(record, indent=1))
        draft.replace(path)
    except OSError as error:
        _logger.debug("The verdict was not stored: %s", error)
        with contextlib.suppress(OSError):
            draft.unlink()
