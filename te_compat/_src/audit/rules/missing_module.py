"""An import of a module that the release lacks."""

from te_compat._src.audit.rules import suggestions
from te_compat._src.audit.rules.base import Case, Rule


class MissingModule(Rule):
    id = "missing-module"
    severity = "raises"

    def message(self, case: Case) -> str:
        return f"{case.name} does not exist"

    def suggestion(self, case: Case) -> str:
        return suggestions.replace_name(case)
