"""A function, class or environment variable whose use warns."""

import ast

from te_compat._src.audit.api import facts, releases, signatures, successors
from te_compat._src.audit.edits import calls, moves
from te_compat._src.audit.edits.editor import Editor, NoSafeRewrite
from te_compat._src.audit.files.source import Site
from te_compat._src.audit.interpreter.trace import BoundCall, Recorder
from te_compat._src.audit.interpreter.values import Value
from te_compat._src.audit.rules.base import Case, Rule
from te_compat._src.audit.rules.name_change import BY_HAND

_VARIABLES = {"NVTE_JAX_CUSTOM_CALLS_RE": releases.starting_at("2.6")}


class DeprecatedName(Rule):
    id = "deprecated-name"
    severity = "deprecated"
    renames = True

    def on_call(self, run: Recorder, call: BoundCall) -> None:
        if (fact := run.release.fact(call.key)) and fact.warns_of():
            run.note(call.site, self.id, call.key)

    def on_setting(self, run: Recorder, site: Site, name: str, value: Value) -> None:
        if run.release.is_among(_VARIABLES.get(name, 0) & facts.having(f"${name}")):
            run.note(site, self.id, f"${name}")

    def message(self, case: Case) -> str:
        return f"{case.name} is deprecated"

    def suggestion(self, case: Case) -> str:
        if case.name in BY_HAND:
            return BY_HAND[case.name]
        fact = case.release.fact(case.key)
        named = ((fact and fact.deprecated) or {}).get("")
        if not named:
            return "TransformerEngine's warning names no successor."
        key = successors.replacement(case.release, case.key)
        if not (key and case.new):
            return f"Use {named}, as TransformerEngine's warning says."
        defaults = signatures.of(case.release.fact(key)).defaults
        shape = case.new.shape
        keywords = case.new.signature.defaults if shape.has_hidden_arguments else shape.keywords
        changes = [f"{x} as {y}" for x in keywords for y in successors.new_names(key, x)]
        changes += (
            f"{name}={default}, as its default is another"
            for name, default in case.new.defaults.items()
            if defaults.get(name, default) != default
        )
        return f"Use {named}{''.join(f', and pass {change}' for change in changes)}."

    def rewrite(self, case: Case, editor: Editor) -> str:
        key = successors.replacement(case.release, case.key)
        if key is None:
            raise NoSafeRewrite
        if not isinstance(editor.node(ast.AST), ast.Call) or case.new is None:
            module, _, name = case.key.partition(":")
            return moves.follow(editor, case.release, module, name)
        port = calls.Port(editor, case.new, key, case.release)
        return "; ".join([moves.rename(editor, case.release, port.call.func, key), *port.write()])
