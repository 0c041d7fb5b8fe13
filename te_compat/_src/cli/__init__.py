"""The ``te-compat`` command. Each subcommand imports what it needs only when it runs."""

import argparse
import sys
from collections.abc import Sequence

from te_compat import TECompatError, __version__
from te_compat._src.cli import audit, doctor, patch, programs, run


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    program: list[str] = []
    if words[:1] in (["run"], ["patch"]):
        words[1:], program = programs.split(words[1:])
    arguments = _parser().parse_args(words, argparse.Namespace(program=program))
    try:
        return int(arguments.command(arguments))
    except TECompatError as error:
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
    commands = parser.add_subparsers(required=True, metavar="{audit,doctor,patch,run}")

    audit.add_to(commands)
    doctor.add_to(commands)
    patch.add_to(commands)
    run.add_to(commands)
    return parser
