"""An import of a module that the release lacks."""

from te_compat._src.audit.rules.base import Case
from te_compat._src.audit.rules.name_change import NameChange


class MissingModule(NameChange):
    id = "missing-module"

    def message(self, case: Case) -> str:
        return f"{case.name} does not exist"
