"""``te-compat patch``."""

import argparse
import os
import re
import sys
from typing import Any, NoReturn

from te_compat._src import startup
from te_compat._src.cli import programs
from te_compat.errors import ArgumentError


def add_to(commands: Any) -> None:
    patch = commands.add_parser(
        "patch",
        help="run a program unchanged, with TransformerEngine's attention on te_compat",
        usage="%(prog)s [--written-for RELEASE] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]",
        description="Run a Python program, and those that it starts, as if each began with "
        "te_compat.patch(). Everything from SCRIPT or -m on belongs to the program.",
        epilog="The program takes this process over, so its signals and exit status are its own.",
        allow_abbrev=False,
    )
    patch.set_defaults(command=_patch)
    add_written_for(patch)


def add_written_for(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--written-for",
        metavar="RELEASE",
        help="the release whose defaults the program relies on (default: the one that it runs on)",
    )


def variables(written_for: str | None) -> dict[str, str]:
    if written_for is not None:
        from te_compat._src.patch import defaults

        defaults.release(written_for)
    return startup.patch_variables(written_for)


def _patch(arguments: argparse.Namespace) -> NoReturn:
    command = programs.command(arguments.program, "patch train.py")
    _require_python(command)
    os.execve(command[0], command, os.environ | variables(arguments.written_for))


def _require_python(command: list[str]) -> None:
    """Anything else could start the program without the patch, and nothing would show that."""
    words = command
    is_python = re.match(r"python[\d.]*t?$", os.path.basename(command[0]))
    if not (is_python or command[0] == sys.executable):
        with open(command[0], "rb") as file:
            start = os.fsdecode(file.read(1024))
        # Installers put a line for the shell first if the interpreter's path is too long.
        if not (line := re.match(r"#!(?:/bin/sh\n'''exec' )?.*?(python.*)", start)):
            raise ArgumentError(
                f"{command[0]} is no Python program, so the patch may not reach what it starts. "
                "Put te-compat patch in place of python there, as in: srun te-compat patch train.py"
            )
        words = line[1].split()
    options = iter(words[1:])
    for option in options:
        if not (letters := re.match(r"-([^-cmWX]*)([cmWX]?)(.*)", option)):
            return
        if isolating := set(letters[1]) & set("EIS"):
            raise ArgumentError(
                f"Python's -{min(isolating)} would keep the patch out. Leave it out, or call "
                "te_compat.patch() in the program"
            )
        if letters[2] in ("c", "m"):
            return
        if letters[2] and not letters[3]:
            next(options, None)
