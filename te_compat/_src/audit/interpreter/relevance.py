"""Which functions of a file cannot reach TransformerEngine, so that the walk may pass them by.

This goes by names alone, and errs towards walking.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from collections.abc import Set as AbstractSet

from te_compat._src.audit.interpreter import syntax

TE_WORDS = (
    "transformer_engine",
    "transformer-engine",
    "NVTE_",
    "te_compat",
    "use_shardy",
    "USE_SHARDY",
)
_IMPORTS_TORCH = re.compile(rb"(import|from) (torch|transformer_engine\.pytorch)\b")
_TE = "<TransformerEngine>"
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


def mentions_te(text: str) -> bool:
    return any(word in text for word in TE_WORDS)


def is_for_pytorch(content: bytes) -> bool:
    """Such a file shares the recipes and some variables with the JAX side, and nothing else."""
    is_torch = b"transformer_engine" in content and _IMPORTS_TORCH.search(content)
    return bool(is_torch) and not re.search(rb"(?i)jax|flax", content)


def unrelated_functions(tree: ast.Module, imported: AbstractSet[str]) -> set[ast.AST]:
    """`imported` are the names under which other audited files export something of TE's."""
    parts = list(_parts(tree.body, ()))
    users = defaultdict(list)
    for part in parts:
        for name in part[1]:
            users[name].append(part)
    unrelated: set[ast.AST] = {node for node, _, _ in parts}
    pending = [_TE, *(name for name in users if name in imported)]
    while pending:
        for node, _, bound in users.pop(pending.pop(), ()):
            if node in unrelated:
                unrelated.remove(node)
                pending += users.keys() if "*" in bound else bound
    return unrelated


def _parts(
    body: list[ast.stmt], classes: tuple[ast.ClassDef, ...]
) -> Iterator[tuple[ast.AST, set[str], set[str]]]:
    """Each function and other statement, with the names that it uses and those that it binds."""
    heads = [head for owner in classes for head in (*owner.bases, *owner.decorator_list)]
    inherited = {name for head in heads for name in _names(head)[0]}
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _parts(node.body, (*classes, node))
            continue
        used, bound, lasting = _names(node)
        if isinstance(node, _FUNCTIONS):
            bound = lasting | {node.name}
        yield node, used | inherited, bound | lasting | {owner.name for owner in classes}


def _names(statement: ast.AST) -> tuple[set[str], set[str], set[str]]:
    """The names that a statement uses, those that it binds, and those that outlast a function."""
    used, bound, lasting = set[str](), set[str](), set[str]()
    for node in syntax.nodes(statement):
        match node:
            case ast.Name(name, context):
                used.add(name)
                if isinstance(context, ast.Store):
                    bound.add(name)
            case ast.Attribute(owner, name, context):
                used.add(name)
                lasting.update([name] * isinstance(context, ast.Store))
                bound.add(syntax.last_name(owner))  # It may be filled, as by `options.update`.
            case ast.Subscript(owner, _, ast.Store()):
                bound.add(syntax.last_name(owner))
            case ast.alias(name, alias):
                used.update(name.split("."))
                bound.add(alias or name.partition(".")[0])
            case ast.Global(names):
                lasting.update(names)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                bound.add(name)
            case ast.Constant(str(text)) | ast.ImportFrom(str(text)) | ast.keyword(str(text)):
                used.add(text)
    return used | ({_TE} if mentions_te(" ".join(used)) else set()), bound, lasting
