"""Imports go one way, from the public modules down to the bindings, and form no cycle."""

import ast
import graphlib
from pathlib import Path

import pytest

import te_compat

PACKAGE = Path(te_compat.__file__).parent
LAYERS = (
    "text scalars environment_variables jax_ext reference",
    "segments",
    "mask call plan recent_keys",
    "xla te implementations",
    "context_parallel",
    "arguments dispatch",
    "attention descriptor layers self_check",
    "patch testing audit doctor startup cli",
)
"""The parts of `_src`, lowest first. A module imports only from its own layer and those before."""


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}
PRIVATE = [name for name in MODULES if name.startswith("te_compat._src.")]


def imports(module, with_types=True):
    """Every module that this one imports, at its top or inside a function."""
    tree = ast.parse(MODULES[module].read_bytes())
    for node in ast.walk(tree):
        if not with_types and isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test):
            node.body = []
    return imported_in(tree)


def imported_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            for alias in node.names:
                full = f"{node.module}.{alias.name}"
                yield node.module if node.module in MODULES and full not in MODULES else full


def layer(module):
    part = module.split(".")[2]
    found = [at for at, parts in enumerate(LAYERS) if part in parts.split()]
    assert found, f"give {part} a place in LAYERS"
    return found[0]


def test_imports_go_one_way():
    upward = [(a, b) for a in PRIVATE for b in imports(a) if b in PRIVATE and layer(b) > layer(a)]
    assert not upward


def test_there_is_no_cycle():
    graph = {module: set(imports(module, with_types=False)) & set(PRIVATE) for module in PRIVATE}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(PRIVATE)


JAX_INTERNALS = "jax._src", "jax.core", "jax.extend", "jax.interpreters", "jax.experimental"
TE = "transformer_engine", "te_compat._src.te.loading.module"
_PUBLIC = "jax.core", "jax.core.Tracer"
"""As attributes: JAX documents that class."""


def uses(source, libraries):
    """Whether the code reaches one of them by an import, an attribute, or a name in a string."""
    tree = ast.parse(source)
    names = list(imported_in(tree))
    for node in ast.walk(tree):
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Attribute) and (dotted := ast.unparse(node)) not in _PUBLIC:
            names.append(dotted.replace("loading.", "te_compat._src.te.loading."))
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value) == "sys.modules":
            names += strings_in(node.slice)
        elif called.endswith(("import_module", "__import__", "find_spec", "sys.modules.get")):
            names += strings_in(node.args[0])
        elif called in ("find", "versions.find"):
            names += strings_in(node)
    return any(name.replace(":", ".").startswith(libraries) for name in names)


def strings_in(tree):
    """TransformerEngine's package also goes by the constant PACKAGE."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node).endswith("PACKAGE"):
            yield "transformer_engine"


@pytest.mark.parametrize(
    ("libraries", "parts"),
    [(JAX_INTERNALS, {"jax_ext", "testing"}), (TE, {"te", "testing", "patch"})],
)
def test_internals_are_used_in_one_place(libraries, parts):
    users = {name for name in PRIVATE if uses(MODULES[name].read_bytes(), libraries)}
    assert not {name for name in users if name.split(".")[2] not in parts}
    assert {name.split(".")[2] for name in users} == parts


@pytest.mark.parametrize(
    ("source", "libraries"),
    [
        ("import jax._src.mesh", JAX_INTERNALS),
        ("from jax import core", JAX_INTERNALS),
        ("jax.core.Primitive(name)", JAX_INTERNALS),
        ("importlib.import_module('jax.interpreters.mlir')", JAX_INTERNALS),
        ("find('jax:typeof', 'jax._src.core:typeof')", JAX_INTERNALS),
        ("versions.find('jax:core')", JAX_INTERNALS),
        ("sys.modules.get('jax._src.xla_bridge')", JAX_INTERNALS),
        ("import transformer_engine.jax as te", TE),
        ("import_module(f'transformer_engine.jax.{name}')", TE),
        ("import_module(f'{loading.PACKAGE}.jax')", TE),
        ("sys.modules['transformer_engine_jax']", TE),
        ("loading.module('attention')", TE),
    ],
)
def test_each_way_of_using_them_is_seen(source, libraries):
    assert uses(source, libraries)


def test_xla_does_not_import_what_only_te_needs():
    from tests.test_installation import python

    python(
        "import sys, numpy as np, te_compat\n"
        "x = np.ones((1, 2, 1, 8), np.float32)\n"
        "te_compat.fused_attention(x, x, x, [[1, 2]], implementation='xla')\n"
        "names = 'te.attention', 'jax_ext.partitioning', 'jax_ext.isolation'\n"
        "assert not [name for name in names if f'te_compat._src.{name}' in sys.modules]\n"
    )
