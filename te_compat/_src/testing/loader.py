"""An import hook that lets the `transformer-engine` wheel import without its native libraries."""

import ast
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import CodeType, ModuleType

from packaging.version import Version

from te_compat._src.testing import native

_LOADER_CALLS = {"_load_library", "load_framework_extension"}


def install(release: str, folder: str, rocm: bool) -> None:
    """Prepare the import of the release that lies in `folder`. Imports neither it nor JAX."""
    native.machine.release = Version(release)
    if rocm:
        native.use_rocm_backends(is_amds_python=False)
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # The wheel then skips loading its core library.
    sys.modules["transformer_engine_jax"] = native.module
    sys.modules["transformer_engine.transformer_engine_jax"] = native.module
    sys.meta_path.insert(0, _Finder(folder))


class _JaxPackageLoader(importlib.machinery.SourceFileLoader):
    """Runs ``transformer_engine.jax`` without the statement that loads its extension."""

    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path))
        kept = [statement for statement in tree.body if not _loads_library(statement)]
        assert len(kept) == len(tree.body) - 1, f"expected one loader call in {self.path}"
        tree.body = kept
        return compile(tree, self.path, "exec")

    def exec_module(self, module: ModuleType) -> None:
        from te_compat._src.testing import fallbacks, kernel

        super().exec_module(module)
        extensions = f"{module.__name__}.cpp_extensions"
        kernel.register(sys.modules[f"{extensions}.attention"], native.machine)
        fallbacks.register(sys.modules[f"{extensions}.base"].BasePrimitive)


def _loads_library(statement: ast.stmt) -> bool:
    call = getattr(statement, "value", None)
    return isinstance(call, ast.Call) and getattr(call.func, "id", None) in _LOADER_CALLS


class _Finder:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in ("transformer_engine.pytorch", "transformer_engine.paddle"):
            # The wheel tries to import these, and goes on without them after an ImportError.
            raise ImportError(f"te_compat models TransformerEngine for JAX alone, not {name}")
        if name == "transformer_engine":
            # A copy beside the user's script would come first on the path, and pass for this one.
            return importlib.machinery.PathFinder.find_spec(name, [self._folder])
        if name != "transformer_engine.jax":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _JaxPackageLoader(name, spec.origin)
        return spec
