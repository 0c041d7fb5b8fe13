"""Imports go one way, from the public modules down to the bindings, and form no cycle."""

import ast
import graphlib
from pathlib import Path

import pytest

import te_compat

PACKAGE = Path(te_compat.__file__).parent
LEVELS = """
    text environment_variables arguments.scalars
    jax_ext
    segments
    context_parallel
    call reference
    all_to_all partial_shard_map fallback
    xla
    te.loading te.detect te.signatures te.kernel_call te.buffers te.sinks
    te.bindings
    te.capabilities te.slots
    te.known_faults
    te.pieces
    te.shard
    te.context
    te.obstacles
    te.refusals
    te.differentiation
    te.polyfills te.trials
    te.describe te.plan te.max_logit
    te arguments
    dispatch
    attention descriptor
    layers self_check
    testing audit doctor
    pytest_plugin cli
""".strip().splitlines()
"""Parts of `_src`, lowest first. A module may import from its own line and from those above it."""


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}
PRIVATE = [name for name in MODULES if name.startswith("te_compat._src.")]


def imports(module):
    """Every module that this one imports, at its top or inside a function."""
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                full = f"{node.module}.{alias.name}"
                yield full if full in MODULES else node.module


def level(module):
    name = module.removeprefix("te_compat._src.") + "."
    parts = {part: at for at, line in enumerate(LEVELS) for part in line.split()}
    matching = [part for part in parts if name.startswith(part + ".")]
    assert matching, f"give {module} a place in LEVELS"
    return parts[max(matching, key=len)]


def test_imports_go_one_way():
    upward = [(a, b) for a in PRIVATE for b in imports(a) if b in PRIVATE and level(b) > level(a)]
    assert not upward


def test_there_is_no_cycle():
    graph = {module: set(imports(module)) & set(PRIVATE) for module in PRIVATE}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(PRIVATE)


@pytest.mark.parametrize(
    ("libraries", "parts"),
    [
        ("jax._src jax.core jax.extend jax.interpreters jax.experimental", "jax_ext testing"),
        ("transformer_engine", "te testing"),
    ],
)
def test_internals_are_imported_in_one_place(libraries, parts):
    users = {
        module.split(".")[2]
        for module in PRIVATE
        if any(name.startswith(tuple(libraries.split())) for name in imports(module))
    }
    assert users <= set(parts.split())


def test_xla_does_not_import_what_only_te_needs():
    from tests.test_installation import python

    python(
        "import sys, numpy as np, te_compat\n"
        "x = np.ones((1, 2, 1, 8), np.float32)\n"
        "te_compat.fused_attention(x, x, x, [[1, 2]], implementation='xla')\n"
        "names = 'te.attention', 'jax_ext.partitioning', 'jax_ext.isolation'\n"
        "assert not [name for name in names if f'te_compat._src.{name}' in sys.modules]\n"
    )
