"""The suite over a checkout or another folder of TransformerEngine, with the modelled kernel."""

from pathlib import Path

from te_compat._src.testing import choices, folders
from te_compat._src.testing.releases import BY_VERSION, NEWEST
from te_compat.errors import ArgumentError

_USAGE = "nox -s checkout -- PATH [PYTEST ARGUMENTS]"


def plan(session):
    """The stack that fits the folder's version, and pytest's arguments. Later ones override."""
    if not session.posargs or session.posargs[0].startswith("-"):
        session.error(f"give the path of a TransformerEngine checkout: {_USAGE}")
    path, *arguments = session.posargs
    try:
        folder = folders.read(Path(session.invoked_from, Path(path).expanduser()))
    except ArgumentError as error:
        session.error(f"{error}.")
    release = BY_VERSION[choices.nearest(folder.version)]
    stack = NEWEST if release.has_shardy else release.stack
    return stack, [f"--te={folder}", "-m", "te", *arguments]
