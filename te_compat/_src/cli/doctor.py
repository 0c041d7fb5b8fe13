"""``te-compat doctor``."""

import argparse
import json
from typing import Any

from te_compat._src.cli import output


def add_to(commands: Any) -> None:
    doctor = commands.add_parser(
        "doctor",
        help="check this installation",
        description="Say what is installed, which features will work, and how to fix the rest.",
        epilog="Exit status: 0 if TransformerEngine can train with packed attention here, else 1.",
        allow_abbrev=False,
    )
    doctor.set_defaults(command=_run)
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    doctor.add_argument(
        "--run",
        action="store_true",
        help="also run a trial of each feature, and check its numbers",
    )
    doctor.add_argument(
        "--timeout",
        type=_seconds,
        default=300,
        metavar="SECONDS",
        help="give up on an import or kernel that hangs (default: 300)",
    )


def _run(arguments: argparse.Namespace) -> int:
    from te_compat._src.doctor import examine, report

    found = examine.examine(arguments.run, arguments.timeout)
    output.show(json.dumps(found, indent=2) if arguments.json else report.render(found))
    return 0 if found["ok"] else 1


def _seconds(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= 86400):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 86400")
    return int(text)
