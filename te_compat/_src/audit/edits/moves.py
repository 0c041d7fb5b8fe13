"""Following a name that has moved to another module, or has been renamed."""

import ast
import re
from collections import defaultdict

from te_compat._src.audit.api import facts, successors
from te_compat._src.audit.edits import imports
from te_compat._src.audit.edits.comma_list import CommaList
from te_compat._src.audit.edits.editor import Editor, NoSafeRewrite, require
from te_compat._src.audit.edits.names import bound_name, root
from te_compat._src.audit.files.source import Edit

_FROM = re.compile(r"from[\s\\]+([\w.]+)(?=[\s\\]+import\b)")


def follow(editor: Editor, release: facts.Release, module: str, name: str) -> str:
    """Rewrite the import or attribute of the finding. `name` is empty for a missing module."""
    require(":" not in module)
    node = editor.node(ast.AST)
    if isinstance(node, ast.ImportFrom):
        return _move_imports(editor, release, module, node, node.names)
    parent = editor.names.parents[node]
    if isinstance(node, ast.alias) and isinstance(parent, ast.ImportFrom):
        return _move_imports(editor, release, module, parent, [node])
    if not isinstance(node, ast.Attribute):
        raise NoSafeRewrite
    if facts.having(f"{module}.{name}") and isinstance(parent, ast.Attribute):
        node, module, name = parent, f"{module}.{name}", parent.attr
    return rename(editor, release, node, successor(release, f"{module}:{name}"))


def successor(release: facts.Release, key: str) -> str:
    definition = key if release.fact(key) else successors.moved(release, key)
    if definition is None:
        raise NoSafeRewrite
    return successors.replacement(release, key) or definition if release.fact(key) else definition


def rename(editor: Editor, release: facts.Release, node: ast.expr, definition: str) -> str:
    """Replace a name, or a chain of attributes, by one for `definition`."""
    require_written_out(editor, node)
    text = imports.te_reference(editor, release, definition, node)
    replace(editor, node, text)
    return f"use {successors.dotted(successors.public_keys(release, definition)[0])}"


def require_written_out(editor: Editor, node: ast.expr) -> None:
    """The expression must come straight from an import of TransformerEngine."""
    start = root(node)
    bindings = editor.names.lookup(start.id, start) if start else []
    require(start and all(isinstance(binding, ast.alias) for binding in bindings))
    origins = editor.names.origins(node)
    require(len(origins) == 1 and origins.pop().startswith("transformer_engine."))


def replace(editor: Editor, node: ast.expr, text: str) -> None:
    editor.replace(node, text)
    if start := root(node):
        editor.replaced_names.add(start.id)


def _move_imports(
    editor: Editor,
    release: facts.Release,
    module: str,
    statement: ast.ImportFrom,
    aliases: list[ast.alias],
) -> str:
    require(statement.module == successors.dotted(module))
    moved: defaultdict[str, dict[ast.alias, str]] = defaultdict(dict)
    for alias in aliases:
        key = f"{module}:{alias.name}"
        definition = successors.replacement(release, key) or successors.moved(release, key)
        if keys := definition and successors.public_keys(release, definition):
            # The same module if possible, or else the one that the most releases have it in.
            key = max(keys, key=lambda x: (x.startswith(f"{module}:"), facts.having(x).bit_count()))
            editor.runs_on &= facts.having(key)
            home, _, name = successors.dotted(key).rpartition(".")
            moved[home][alias] = _imported_as(editor, alias, name, successors.dotted(key))
    require(moved)
    summary = "; ".join(f"import {', '.join(x.values())} from {home}" for home, x in moved.items())

    leaving = [alias for group in moved.values() for alias in group]
    if len(leaving) == len(statement.names) or statement.module in moved:
        home = str(statement.module) if statement.module in moved else next(iter(moved))
        match = _FROM.match(editor.text, editor.span(statement).start)
        if not match:
            raise NoSafeRewrite
        editor.edits += [Edit(*match.span(1), home)] * (home != statement.module)
        for alias, text in moved.pop(home).items():
            leaving.remove(alias)
            if text != ast.unparse(alias):
                editor.replace(alias, text)
    CommaList(editor, statement).change(removed=leaving)
    for home, group in moved.items():
        code = f"from {home} import {', '.join(group.values())}"
        imports.add_statement_after(editor, statement, code)
    return summary


def _imported_as(editor: Editor, alias: ast.alias, name: str, dotted: str) -> str:
    """The text of the new import. Uses are renamed too, if all of them are in sight."""
    names, old = editor.names, bound_name(alias)
    if name == old and not alias.asname:
        return name
    uses = names.uses.get(old, [])
    if (
        alias.asname
        or editor.document.exports(old)
        or names.bindings[old] != [alias]
        or not imports.is_free(editor, name, dotted)
        or any(isinstance(x, ast.JoinedStr) for use in uses for x in names.ancestors(use))
    ):
        return f"{name} as {old}"
    for use in uses:
        editor.replace(use, name)
    return name
