"""The environment variables that te_compat reads. Each is read when a call is traced."""

import os
from pathlib import Path
from typing import TypeVar

from te_compat.errors import ArgumentError

CACHE = "TE_COMPAT_CACHE_DIR"
_Name = TypeVar("_Name", bound=str)


def implementations(known: tuple[_Name, ...]) -> tuple[_Name, ...]:
    """``TE_COMPAT_IMPLEMENTATION``, in order of preference. Empty if it is not set."""
    value = os.environ.get("TE_COMPAT_IMPLEMENTATION", "")
    words = value.lower().replace(",", " ").split()
    if not set(words) <= set(known):
        allowed = f"{', '.join(known)} or {','.join(known)}"
        raise ArgumentError(f"TE_COMPAT_IMPLEMENTATION must be {allowed}, not {value!r}.")
    return tuple(name for word in words for name in known if name == word)


def debug() -> bool:
    return bool(_switch("TE_COMPAT_DEBUG"))


def verify() -> bool | None:
    """Whether kernels get trials. None leaves it to the kind of kernel."""
    return _switch("TE_COMPAT_VERIFY")


def _switch(name: str) -> bool | None:
    value = os.environ.get(name, "")
    if value.strip().lower() in ("1", "true", "yes", "on"):
        return True
    if value.strip().lower() in ("0", "false", "no", "off"):
        return False
    if value.strip():
        raise ArgumentError(f"{name} must be 1 or 0, not {value!r}.")
    return None


def cache_folder() -> Path:
    """For fetched releases and the verdicts of trials."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(CACHE) or Path(caches, "te-compat"))).absolute()
