"""Reaching the Python processes that a command starts, through a ``sitecustomize`` module."""

import os


def python_path() -> str:
    """PYTHONPATH, with this folder first."""
    path = os.path.dirname(__file__), *os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(dict.fromkeys(filter(None, path)))


def patch_variables(written_for: str | None) -> dict[str, str]:
    """The environment variables that make a new process start with the patch."""
    return {"TE_COMPAT_PATCHED": written_for or "installed", "PYTHONPATH": python_path()}
