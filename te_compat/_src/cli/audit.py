"""``te-compat audit``."""

import argparse
from typing import Any

from te_compat._src.cli import output


def add_to(commands: Any) -> None:
    audit = commands.add_parser(
        "audit",
        help="find what an upgrade breaks in your code",
        description="Check code against each release of transformer_engine.jax, without running "
        "it. Needs neither TransformerEngine nor a GPU.",
        epilog="Exit status: 0 no findings, 1 findings, 2 something could not be checked.",
        allow_abbrev=False,
    )
    audit.set_defaults(command=_run)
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


def _run(arguments: argparse.Namespace) -> int:
    from te_compat._src.audit.project import audit
    from te_compat._src.audit.report.formats import FORMATS

    report = audit(arguments.paths, arguments.start, arguments.end)
    output.show(FORMATS[arguments.format](report))
    return report.exit_status
