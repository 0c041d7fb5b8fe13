"""Running a command over one release, in a process of its own."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from te_compat._src.testing import choices, dependencies, tally
from te_compat._src.testing.errors import SetupError
from te_compat._src.testing.installation import Setup, prepare

_IMPORT = "import transformer_engine.jax.flax"


class Outcome(NamedTuple):
    status: int
    """The exit status. Death by signal n gives 128 + n, as in a shell."""
    kernel_calls: str
    was_interrupted: bool


def set_up(source: choices.Source | None, machine: dict[str, Any]) -> Setup:
    """Fetch the release, and raise unless it imports here.

    The import is tried beforehand because many programs catch its failure and go on without
    TransformerEngine, which must not count as a pass.
    """
    setup = dataclasses.replace(prepare(source), **machine)
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", _IMPORT],
        env=os.environ | setup.variables(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        if "requires cuDNN" in cause:
            raise SetupError(f"{cause.partition(': ')[2].rstrip('.')}. Give --cudnn a later one")
        if setup.source in choices.RELEASES:
            raise dependencies.misfit(setup.release, cause)
        raise SetupError(f"{setup} does not import: {cause}")
    return setup


def run(command: Sequence[str], setup: Setup) -> Outcome:
    with tally.keeping() as read_events:
        try:
            child = subprocess.Popen(command, env=os.environ | setup.variables())
        except OSError as error:
            raise SetupError(f"{command[0]} could not be started: {error.strerror}") from error
        with _passing_signals_to(child) as signals:
            status = child.wait()
        events = read_events()
    if status == 0 and tally.STARTED not in events:
        raise SetupError(
            "the command ran without the modelled kernel, so it shows nothing. It must start "
            f"{sys.executable}, without -E, -I or -S, and keep PYTHONPATH"
        )
    return Outcome(128 - status if status < 0 else status, tally.describe(events), bool(signals))


@contextlib.contextmanager
def _passing_signals_to(child: "subprocess.Popen[bytes]") -> Iterator[list[int]]:
    """Leave it to the child how to end. Gives the list of the signals that have come."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        # A terminal sends Ctrl-C to the child as well, and a second one would cut its clean-up.
        if number != signal.SIGINT or not any(map(os.isatty, range(3))):
            child.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
