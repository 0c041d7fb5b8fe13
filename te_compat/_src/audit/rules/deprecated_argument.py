"""An argument whose use warns, such as the attention layer's ``mask``."""

from te_compat._src.audit.interpreter.trace import BoundCall, Recorder
from te_compat._src.audit.interpreter.values import is_none
from te_compat._src.audit.rules import suggestions
from te_compat._src.audit.rules.base import Case, Rule


class DeprecatedArgument(Rule):
    id = "deprecated-argument"
    severity = "deprecated"

    def on_call(self, run: Recorder, call: BoundCall) -> None:
        fact = run.release.fact(call.key)
        for name in (fact and fact.deprecated_arguments) or ():
            if name in call.given and not is_none(call.given[name]):
                run.note(call.site, self.id, call.key, name)

    def message(self, case: Case) -> str:
        return f"passing {case.listed} to {case.name} is deprecated"

    def suggestion(self, case: Case) -> str:
        return suggestions.replace_argument(case)
