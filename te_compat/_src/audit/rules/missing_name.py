"""A function, class, method or enum member that the release lacks."""

from te_compat._src.audit.rules.base import Case
from te_compat._src.audit.rules.name_change import NameChange


class MissingName(NameChange):
    id = "missing-name"

    def message(self, case: Case) -> str:
        return f"{case.name} has no {case.listed}"
