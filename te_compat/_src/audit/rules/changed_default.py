"""A call relies on a default that changes, such as ``transpose_batch_sequence`` in 2.10."""

import ast
from collections.abc import Iterator

from te_compat._src.audit.api import keys
from te_compat._src.audit.interpreter.trace import Binding
from te_compat._src.audit.rules import suggestions
from te_compat._src.audit.rules.base import Case, Change, Rule


class ChangedDefault(Rule):
    id = "changed-default"
    severity = "silent"

    def compare(self, old: Binding, new: Binding) -> Iterator[Change]:
        for name, was in old.defaults.items():
            now = new.defaults.get(name, was)
            has_own_rule = name[0] == "$" or (new.key, name) == (
                keys.DOT_PRODUCT_ATTENTION,
                "dtype",
            )
            if was != now and not has_own_rule:
                is_plain = _kind(was) is not None and _kind(was) == _kind(now)
                yield Change(name, was, now, "" if is_plain else "the two may mean the same")

    def message(self, case: Case) -> str:
        return f"{case.name} relies on a default that changes: " + suggestions.changes(
            case, "{} from {} to {}"
        )

    def suggestion(self, case: Case) -> str:
        return f"Pass {suggestions.changes(case, '{}={}')} to keep the results."


def _kind(default: str) -> str | None:
    """Two literals, or two members of one enum, differ if their text does. Others may not."""
    node = ast.parse(default, mode="eval").body
    if isinstance(node, ast.Attribute):
        return ast.unparse(node.value)
    try:
        return None if ast.literal_eval(node) is None else "literal"
    except ValueError:
        return None
