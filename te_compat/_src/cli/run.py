"""``te-compat run``."""

import argparse
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from te_compat._src.cli import output, patch, programs
from te_compat.errors import ArgumentError

if TYPE_CHECKING:
    from te_compat._src.testing.choices import Source

_INTERRUPTED = 130


def add_to(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="run your script or tests on any release, without a GPU",
        usage="%(prog)s [--te RELEASES] [--gpu GPU] [--cudnn VERSION] "
        "[--patch [--written-for RELEASE]] "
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
    run.add_argument("--patch", action="store_true", help="run it under te_compat.patch()")
    patch.add_written_for(run)


def _run(arguments: argparse.Namespace) -> int:
    from te_compat._src.testing import choices, installation, running

    command = programs.command(arguments.program, "run --te 2.13 -m pytest")
    if arguments.patch:
        os.environ.update(patch.variables(arguments.written_for))
    elif arguments.written_for:
        raise ArgumentError("--written-for is an option of the patch. Add --patch")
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
