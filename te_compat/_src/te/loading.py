"""Importing TransformerEngine, and what it then says of itself."""

import functools
import sys
import threading
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

PACKAGE = "transformer_engine"
_importing = threading.RLock()
"""Threads that overlap in `catch_warnings` would leave all warnings off."""


def try_import() -> BaseException | None:
    """Import the JAX side by name: the top-level package hides that side's ImportError."""
    try:
        with _importing, warnings.catch_warnings():
            # Old releases use deprecated parts of JAX; under -W error that is not "broken".
            warnings.simplefilter("ignore")
            # From the top down, which waits until another thread's import of the package is whole.
            for name in PACKAGE, f"{PACKAGE}.jax", f"{PACKAGE}.jax.attention":
                import_module(name)
    except (Exception, SystemExit) as error:
        return error
    return None


@functools.cache
def module(name: str) -> ModuleType:
    """A module under ``transformer_engine.jax``, once `detect` has found that it imports."""
    return import_module(f"{PACKAGE}.jax.{name}")


def unpatched(function: Any) -> Any:
    """A function of TransformerEngine's with its own code, whether or not the patch is on."""
    return getattr(function, "te_compat_unpatched", function)


def native_module() -> Any:
    """The extension module, or None if it has not been loaded."""
    return sys.modules.get(f"{PACKAGE}_jax") or sys.modules.get(f"{PACKAGE}.{PACKAGE}_jax")


def reported_version() -> str | None:
    version = getattr(sys.modules.get(PACKAGE), "__version__", None)
    return None if version is None else str(version)


def is_rocm_build() -> bool | None:
    """None if the imported package does not say. The fork can also be built for CUDA."""
    flag = getattr(sys.modules.get(f"{PACKAGE}.common"), "te_rocm_build", None)
    if flag is not None:
        return bool(flag)
    backends = getattr(native_module(), "NVTE_Fused_Attn_Backend", None)
    return hasattr(backends, "NVTE_CK") or hasattr(backends, "NVTE_AOTriton") or None


def is_modelled() -> bool:
    """Whether `te_compat.testing` has put its model in the place of the extension module."""
    return getattr(sys.modules.get(f"{PACKAGE}_jax"), "te_compat_modelled", False) is True
