"""An import hook that lets the `transformer-engine` wheel import without its libraries."""

import ast
import importlib.machinery
import os
import sys
from importlib import metadata

from packaging.version import Version

from te_compat._src.testing import native

_LOADER_CALLS = {"_load_library", "load_framework_extension"}


def install(release=None, rocm=False):
    """Prepare the import of the wheel on `sys.path`. Imports neither it nor JAX.

    `release` is the one whose native behaviour is modelled; by default, the wheel's own version.
    """
    native.machine.release = Version(release or metadata.version("transformer-engine"))
    if rocm:
        native.module.NVTE_Fused_Attn_Backend.NVTE_CK = object()
    os.environ["NVTE_PROJECT_BUILDING"] = "1"
    sys.modules["transformer_engine_jax"] = native.module
    sys.modules["transformer_engine.transformer_engine_jax"] = native.module
    sys.meta_path.insert(0, _Finder)


class _WithoutLibraries(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname):
        tree = ast.parse(self.get_source(fullname))
        kept = [statement for statement in tree.body if not _loads_library(statement)]
        assert len(kept) == len(tree.body) - 1, f"expected one loader call in {self.path}"
        tree.body = kept
        return compile(tree, self.path, "exec")


def _loads_library(statement):
    call = getattr(statement, "value", None)
    return isinstance(call, ast.Call) and getattr(call.func, "id", None) in _LOADER_CALLS


class _WithModelledKernel(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        from te_compat._src.testing import kernel

        super().exec_module(module)
        kernel.register(module, native.machine)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        loader = {
            "transformer_engine.jax": _WithoutLibraries,
            "transformer_engine.jax.cpp_extensions.attention": _WithModelledKernel,
        }.get(name)
        spec = loader and importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader = loader(name, spec.origin)
        return spec
