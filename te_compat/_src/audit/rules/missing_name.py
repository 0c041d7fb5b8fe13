"""A function, class, method or enum member that the release lacks."""

from te_compat._src.audit.rules import suggestions
from te_compat._src.audit.rules.base import Case, Rule


class MissingName(Rule):
    id = "missing-name"
    severity = "raises"

    def message(self, case: Case) -> str:
        return f"{case.name} has no {case.listed}"

    def suggestion(self, case: Case) -> str:
        return suggestions.replace_name(case)
