"""The table of implementations, and which of them a call may use."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax

from te_compat._src import environment_variables, scalars
from te_compat._src.call import Call
from te_compat._src.plan import Plan
from te_compat._src.te import loading
from te_compat._src.te.detect import detect
from te_compat._src.te.parts import Split
from te_compat._src.xla import attention as xla
from te_compat.errors import ArgumentError

Name = Literal["te", "xla"]
Names = Name | tuple[Name, ...]
"""One implementation, or several in order of preference."""


class Implementation(NamedTuple):
    plan: Callable[[Call], Plan]
    """Raises `UnsupportedError` if not even the forward pass can run."""
    plan_in_parts: Callable[[Call, Split], Plan] | None = None
    """The same for a call that is split into parts, if it can merge those."""
    is_kernel: bool = False
    """It needs a GPU, and the compiler cannot look inside it."""
    is_installed: Callable[[], bool] = lambda: True


def _plan_on_the_kernel(call: Call, split: Split | None = None) -> Plan:
    # Imported here, so that a change in the JAX internals that it uses cannot break plain JAX.
    from te_compat._src.te import attention

    return attention.plan(call, split)


IMPLEMENTATIONS: dict[Name, Implementation] = {
    "te": Implementation(
        plan=_plan_on_the_kernel,
        plan_in_parts=_plan_on_the_kernel,
        is_kernel=True,
        is_installed=lambda: detect().status == "ok",
    ),
    "xla": Implementation(plan=xla.plan),
}
"""In the order that the default prefers."""


class Choice(NamedTuple):
    names: tuple[Name, ...]
    """In order of preference."""
    is_default: bool = False
    """Nobody named an implementation, so JAX's default backend chose."""

    @property
    def first(self) -> Implementation:
        return IMPLEMENTATIONS[self.names[0]]

    @property
    def portable(self) -> tuple[Name, ...]:
        """Those of the names that need no kernel."""
        return tuple(name for name in self.names if not IMPLEMENTATIONS[name].is_kernel)


def read_implementations(value: Any) -> Choice:
    known = tuple(IMPLEMENTATIONS)
    if value is None:
        if names := environment_variables.implementations(known):
            return Choice(names)
        has_kernels = loading.is_modelled() or jax.default_backend() == "gpu"
        return Choice(known if has_kernels else Choice(known).portable, is_default=True)
    given = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not given:
        raise ArgumentError(f"implementation is empty. Pass one or more of {known}, or None.")
    return Choice(tuple(scalars.choice("implementation", name, *known) for name in given))
