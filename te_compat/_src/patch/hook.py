"""Acting as soon as TransformerEngine's JAX side is imported, without importing it.

A program may still set the variables that JAX and TransformerEngine read as they load.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from te_compat._src.te.loading import PACKAGE

_MODULE = f"{PACKAGE}.jax"


def is_imported() -> bool:
    return _MODULE in sys.modules


class AfterImport:
    """For ``sys.meta_path``. It finds the module through the finders behind it."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
        spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _MODULE:  # A loader may serve many modules.
                    self._action()

            loader.exec_module = execute_and_act
        return spec


def put_first(finder: Any) -> None:
    """Put a finder before all others, but behind the patch's, which has to see each import."""
    sys.meta_path.insert(0, finder)
    sys.meta_path.sort(key=lambda other: not isinstance(other, AfterImport))
