"""More positional arguments than the signature takes."""

from te_compat._src.audit.rules.base import Case, Rule


class ExtraPositional(Rule):
    id = "extra-positional"
    severity = "raises"

    def message(self, case: Case) -> str:
        return f"{case.name} takes at most {case.listed} positional arguments"

    def suggestion(self, case: Case) -> str:
        return "Pass the arguments by keyword, and remove those that it does not take."
