"""Which kinds of kernel call a whole tree of processes has made.

Each process marks an event by creating a file of that name, in a folder that its environment names.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from te_compat._src.testing import calls

STARTED, PACKED, UNPACKED = "started", "packed", "unpacked"
_VARIABLE = "TE_COMPAT_TALLY"
# There are several when pytest keeps a tally under `te-compat run`, which keeps one too.
_folders = [folder for folder in os.environ.get(_VARIABLE, "").split(os.pathsep) if folder]


def start() -> None:
    """Report that this process has the model, and from now on report its kernel calls."""
    _mark(STARTED)
    calls.listeners.append(lambda call: _mark(PACKED if call.packed else UNPACKED))


def _mark(event: str) -> None:
    for folder in _folders:
        with contextlib.suppress(FileNotFoundError):  # This process outlived the one that asked.
            Path(folder, event).touch()


@contextlib.contextmanager
def keeping() -> Iterator[Callable[[], set[str]]]:
    """Gives a function that returns the events so far, of this process and its new children."""
    with tempfile.TemporaryDirectory(prefix="te-compat-") as folder:
        _folders.append(folder)
        os.environ[_VARIABLE] = os.pathsep.join(_folders)
        try:
            yield lambda: set(os.listdir(folder))
        finally:
            _folders.remove(folder)
            os.environ[_VARIABLE] = os.pathsep.join(_folders)


def describe(events: set[str]) -> str:
    return " and ".join(kind for kind in (PACKED, UNPACKED) if kind in events) or "none"
