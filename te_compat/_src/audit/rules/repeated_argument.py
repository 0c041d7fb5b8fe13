"""An argument arrives both by position and by keyword."""

from te_compat._src.audit.rules.base import Case
from te_compat._src.audit.rules.signature_change import SignatureChange


class RepeatedArgument(SignatureChange):
    id = "repeated-argument"

    def message(self, case: Case) -> str:
        return f"{case.name} gets {case.listed} both by position and by keyword"

    def suggestion(self, case: Case) -> str:
        return "Pass the arguments by keyword."
