"""An argument lands on another parameter, as the third of ``MeshResource`` does in 2.8."""

from collections.abc import Iterator

from te_compat._src.audit.api import renames
from te_compat._src.audit.interpreter.trace import Binding
from te_compat._src.audit.rules.base import Case, Change, Rule


class ShiftedArgument(Rule):
    id = "shifted-argument"
    severity = "silent"

    def compare(self, old: Binding, new: Binding) -> Iterator[Change]:
        pairs = zip(old.positions[: old.by_position], new.positions, strict=False)
        for at, (was, now) in enumerate(pairs, 1):
            if was != now and renames.other_name(was) != now:
                has_moved = was in new.positions or now in old.positions
                yield Change(str(at), was, now, "" if has_moved else "that may be only a new name")
                if has_moved:
                    break

    def message(self, case: Case) -> str:
        return (
            f"positional arguments of {case.name} shift: what is meant for {case.before[0]} "
            f"goes to {case.after[0]}"
        )

    def suggestion(self, case: Case) -> str:
        return f"Pass {case.before[0]} and the arguments after it by keyword."
