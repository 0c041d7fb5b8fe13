"""An environment variable that TransformerEngine's Python no longer reads."""

from te_compat._src.audit.api import facts, releases
from te_compat._src.audit.files.source import Site
from te_compat._src.audit.interpreter.trace import Recorder
from te_compat._src.audit.interpreter.values import Value
from te_compat._src.audit.rules.base import Case, Rule


class IgnoredVariable(Rule):
    id = "ignored-variable"
    severity = "deprecated"

    def on_setting(self, run: Recorder, site: Site, name: str, value: Value) -> None:
        key = f"${name}"
        if not run.release.fact(key) and run.release.is_among(releases.since(facts.having(key))):
            run.note(site, self.id, key)

    def message(self, case: Case) -> str:
        return f"{case.name} is no longer read"

    def suggestion(self, case: Case) -> str:
        return f"Stop setting {case.name}."
