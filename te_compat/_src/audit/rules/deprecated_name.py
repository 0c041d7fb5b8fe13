"""A function, class or environment variable whose use warns."""

from te_compat._src.audit.api import releases
from te_compat._src.audit.files.source import Site
from te_compat._src.audit.interpreter.trace import BoundCall, Recorder
from te_compat._src.audit.rules import suggestions
from te_compat._src.audit.rules.base import Case, Rule

_VARIABLES = {"$NVTE_JAX_CUSTOM_CALLS_RE": releases.starting_at("2.6")}


class DeprecatedName(Rule):
    id = "deprecated-name"
    severity = "deprecated"

    def on_call(self, run: Recorder, call: BoundCall) -> None:
        if (fact := run.release.fact(call.key)) and fact.deprecated:
            run.note(call.site, self.id, call.key)

    def on_variable(self, run: Recorder, site: Site, key: str) -> None:
        if run.release.fact(key) and run.release.is_among(_VARIABLES.get(key, 0)):
            run.note(site, self.id, key)

    def message(self, case: Case) -> str:
        return f"{case.name} is deprecated"

    def suggestion(self, case: Case) -> str:
        return suggestions.replace_name(case)
