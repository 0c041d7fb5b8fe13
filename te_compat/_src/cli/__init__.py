"""The ``te-compat`` command. Each subcommand imports what it needs only when it runs."""

import argparse
import sys
from collections.abc import Sequence

from te_compat import ArgumentError, __version__
from te_compat._src.cli import audit, doctor


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except ArgumentError as error:
        print(f"te-compat: error: {error}.", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="te-compat",
        description="Know before a TransformerEngine upgrade what it breaks, and after it "
        "whether it works.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"te-compat {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{audit,doctor}")

    audit.add_to(commands)
    doctor.add_to(commands)
    return parser
