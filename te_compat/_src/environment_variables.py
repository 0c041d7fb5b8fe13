"""The environment variables that te_compat reads. Each is read when a call is traced."""

import os

from te_compat.errors import ArgumentError


def implementations() -> tuple[str, ...]:
    """``TE_COMPAT_IMPLEMENTATION``, in order of preference. Empty if it is not set."""
    value = os.environ.get("TE_COMPAT_IMPLEMENTATION", "")
    names = tuple(value.lower().replace(",", " ").split())
    if not set(names) <= {"te", "xla"}:
        raise ArgumentError(f"TE_COMPAT_IMPLEMENTATION must be te, xla or te,xla, not {value!r}.")
    return names


def debug() -> bool:
    value = os.environ.get("TE_COMPAT_DEBUG", "")
    if value.strip().lower() in ("1", "true", "yes", "on"):
        return True
    if value.strip().lower() in ("", "0", "false", "no", "off"):
        return False
    raise ArgumentError(f"TE_COMPAT_DEBUG must be 1 or 0, not {value!r}.")
