"""A required argument is left out, such as ``softmax_type`` from 2.10."""

from te_compat._src.audit.rules import suggestions
from te_compat._src.audit.rules.base import Case, Rule


class MissingArgument(Rule):
    id = "missing-argument"
    severity = "raises"

    def message(self, case: Case) -> str:
        return f"{case.name} requires {case.listed}"

    def suggestion(self, case: Case) -> str:
        return suggestions.add_argument(case)
