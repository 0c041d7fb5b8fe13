"""More positional arguments than the signature takes."""

from te_compat._src.audit.rules.base import Case
from te_compat._src.audit.rules.signature_change import SignatureChange


class ExtraPositional(SignatureChange):
    id = "extra-positional"

    def message(self, case: Case) -> str:
        return f"{case.name} takes at most {case.listed} positional arguments"

    def suggestion(self, case: Case) -> str:
        return "Pass the arguments by keyword, which shows which of them it does not take."
