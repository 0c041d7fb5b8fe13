"""Which implementations a call may use."""

from typing import Any

import jax

from te_compat._src import environment_variables
from te_compat._src.arguments import scalars
from te_compat._src.te import loading
from te_compat.errors import ArgumentError


def read_implementations(value: Any) -> tuple[tuple[str, ...], bool]:
    """The names in order of preference, and whether JAX's default backend chose them."""
    if value is None:
        if names := environment_variables.implementations():
            return names, False
        return ("te" if loading.is_modelled() or jax.default_backend() == "gpu" else "xla",), True
    names = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not names:
        raise ArgumentError('implementation is empty. Pass "te", "xla", ("te", "xla") or None.')
    return tuple(scalars.choice("implementation", name, "te", "xla") for name in names), False
