"""``te-compat run``."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from te_compat._src.cli import output
from te_compat.errors import ArgumentError

if TYPE_CHECKING:
    from te_compat._src.testing.choices import Source

_INTERRUPTED = 130


def add_to(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="run your script or tests on any release, without a GPU",
        usage="%(prog)s [--te RELEASES] [--gpu GPU] [--cudnn VERSION] "
        "(SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]",
        description="Run a program unchanged on the CPU, with a TransformerEngine release's own "
        "Python over a modelled kernel. Everything from SCRIPT or -m on belongs to the program.",
        epilog="Exit status: for one release, the program's own. For several, 0 if all passed and "
        "1 if one failed. 2 if a release could not run.",
        allow_abbrev=False,
    )
    run.set_defaults(command=_run)
    run.add_argument(
        "--te",
        action="append",
        metavar="RELEASES",
        help="2.13, a list such as 2.11,2.14, a range such as 2.10-2.13 or 2.10-, all, or the "
        "path of a checkout (default: the one that is installed)",
    )
    run.add_argument("--gpu", help="the GPU to model, such as sm80 (default: sm90)")
    run.add_argument("--cudnn", metavar="VERSION", help="the cuDNN to model (default: 9.26)")


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divide what follows ``run`` into our options and the program's command line.

    argparse is not left to do this, because it removes ``--`` from among the program's arguments.
    """
    at = 0
    while at < len(words) and words[at] != "--" and words[at].startswith(("--", "-h")):
        at += 2 if words[at] in ("--te", "--gpu", "--cudnn") else 1
    program = list(words[at:])
    return list(words[:at]), program[1:] if program[:1] == ["--"] else program


def _command(program: list[str]) -> list[str]:
    if not program:
        raise ArgumentError("name a script or a module, as in: te-compat run --te 2.13 -m pytest")
    first = program[0]
    if first in ("python", "python3"):
        return [sys.executable, *program[1:]]
    # An environment's commands lie beside its Python, which is not on PATH unless it is activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if not first.endswith(".py") and (executable := shutil.which(first, path=path)):
        return [executable, *program[1:]]
    if first.startswith("-") or os.path.exists(first):
        return [sys.executable, *program]
    hint = ". Join several releases with commas" if first.lstrip("v")[:1].isdigit() else ""
    raise ArgumentError(f"there is no script or command named {first!r}{hint}")


def _run(arguments: argparse.Namespace) -> int:
    from te_compat._src.testing import choices, installation, running

    command = _command(arguments.program)
    machine = installation.read_machine(arguments.gpu, arguments.cudnn)
    releases = choices.sources(arguments.te) if arguments.te else []
    try:
        if len(releases) > 1:
            return _run_each(releases, machine, command)
        setup = running.set_up(releases[0] if releases else None, machine)
        _say(str(setup))
        outcome = running.run(command, setup)
    except KeyboardInterrupt:
        return _INTERRUPTED
    _say(f"exit status {outcome.status}; modelled kernel calls: {outcome.kernel_calls}")
    return outcome.status


class _Row(NamedTuple):
    release: str
    result: str
    kernel_calls: str = "-"
    note: str = ""


def _run_each(releases: list["Source"], machine: dict[str, str], command: list[str]) -> int:
    from te_compat._src.testing import dependencies

    dependencies.check_installed()
    rows: list[_Row] = []
    for number, release in enumerate(releases, 1):
        try:
            rows.append(_run_one(release, machine, command, f"[{number}/{len(releases)}]"))
        except KeyboardInterrupt:
            rows += [_Row(str(rest), "interrupted") for rest in releases[number - 1 :]]
            break
    output.show(_table(rows))
    results = {row.result for row in rows}
    if "interrupted" in results:
        return _INTERRUPTED
    return 1 if "FAILED" in results else 0 if results == {"passed"} else 2


def _run_one(source: "Source", machine: dict[str, str], command: list[str], progress: str) -> _Row:
    from te_compat._src.testing import running
    from te_compat._src.testing.errors import MisfitError, SetupError
    from te_compat._src.testing.releases import BY_VERSION

    release = str(source)
    try:
        setup = running.set_up(source, machine)
        _say(f"{progress} {setup}")
        outcome = running.run(command, setup)
    except SetupError as error:
        _say(f"{progress} {error}.")
        note = str(error).split(". ")[0]
        if isinstance(error, MisfitError):
            version = source if isinstance(source, str) else source.version
            note = " ".join(["needs", *BY_VERSION[version].stack.requirements])
        return _Row(release, "not run", note=note)
    if outcome.was_interrupted:
        raise KeyboardInterrupt
    if outcome.status:
        return _Row(release, "FAILED", outcome.kernel_calls, f"exit status {outcome.status}")
    return _Row(release, "passed", outcome.kernel_calls)


def _table(rows: list[_Row]) -> str:
    cells = [_Row("Release", "Result", "Modelled kernel calls"), *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    passed = sum(row.result == "passed" for row in rows)
    verdict = f"{passed} of {len(rows)} releases passed, over the modelled kernel."
    if failed := [row.release for row in rows if row.result == "FAILED"]:
        verdict += f" The first that fails is {failed[0]}."
    return "\n".join(["", *lines, "", verdict])


def _say(text: str) -> None:
    print(f"te-compat: {text}", file=sys.stderr, flush=True)
