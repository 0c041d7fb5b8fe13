"""The ``te-compat`` command. Each subcommand imports what it needs only when it runs."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence

from te_compat import ArgumentError, __version__


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        output, status = arguments.command(arguments)
    except ArgumentError as error:
        print(f"te-compat: error: {error}.", file=sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(output, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status


def _audit(arguments: argparse.Namespace) -> tuple[str, int]:
    from te_compat._src.audit.formats import FORMATS
    from te_compat._src.audit.project import audit

    report = audit(arguments.paths, arguments.start, arguments.end)
    return FORMATS[arguments.format](report), report.exit_status


def _doctor(arguments: argparse.Namespace) -> tuple[str, int]:
    from te_compat._src.doctor import examine, report

    found = examine.examine(arguments.run, arguments.timeout)
    output = json.dumps(found, indent=2) if arguments.json else report.render(found)
    return output, 0 if found["ok"] else 1


def _seconds(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= 86400):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 86400")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="te-compat",
        description="Know before a TransformerEngine upgrade what it breaks, and after it "
        "whether it works.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"te-compat {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{audit,doctor}")

    audit = commands.add_parser(
        "audit",
        help="find what an upgrade breaks in your code",
        description="Check code against each release of transformer_engine.jax, without running "
        "it. Needs neither TransformerEngine nor a GPU.",
        epilog="Exit status: 0 no findings, 1 findings, 2 something could not be checked.",
        allow_abbrev=False,
    )
    audit.set_defaults(command=_audit)
    audit.add_argument("paths", nargs="+", metavar="PATH", help="a folder, file or notebook")
    audit.add_argument(
        "--from",
        dest="start",
        metavar="V",
        help="the release in use (default: for each line, the oldest on which it works)",
    )
    audit.add_argument(
        "--to", dest="end", metavar="V", help="the release to move to (default: the newest known)"
    )
    audit.add_argument("--format", choices=("text", "json", "github"), default="text")

    doctor = commands.add_parser(
        "doctor",
        help="check this installation",
        description="Say what is installed, which features will work, and how to mend the rest.",
        epilog="Exit status: 0 if TransformerEngine can train with packed attention here, else 1.",
        allow_abbrev=False,
    )
    doctor.set_defaults(command=_doctor)
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    doctor.add_argument(
        "--run",
        action="store_true",
        help="also run a packed forward and backward pass, and check its numbers",
    )
    doctor.add_argument(
        "--timeout",
        type=_seconds,
        default=300,
        metavar="SECONDS",
        help="give up on an import or kernel that hangs (default: 300)",
    )
    return parser
