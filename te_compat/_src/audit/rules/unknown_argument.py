"""A keyword that the release's signature lacks."""

from te_compat._src.audit.rules import suggestions
from te_compat._src.audit.rules.base import Case, Rule


class UnknownArgument(Rule):
    id = "unknown-argument"
    severity = "raises"

    def message(self, case: Case) -> str:
        return f"{case.name} does not take {case.listed}"

    def suggestion(self, case: Case) -> str:
        return suggestions.replace_argument(case)
