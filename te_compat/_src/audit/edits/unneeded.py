"""The arguments that can be removed without changing what a call does."""

import ast
from collections.abc import Mapping

from te_compat._src.audit.api import keys
from te_compat._src.audit.edits.names import Names
from te_compat._src.audit.interpreter import syntax
from te_compat._src.audit.interpreter.trace import Binding

DESCRIPTOR_FLAGS = ("is_thd", "is_segment_ids_reordered")
"""2.12 and 2.13 read these only in order to derive missing positions."""
NEVER_READ = {("DelayedScaling", "interval")}
_OFF = {
    "override_linear_precision": "(False, False, False)",
    "transpose_batch_sequence": "False",
}
"""Removed options, with the value that the function has behaved by since."""


def asks_for_nothing(old: Binding, name: str) -> bool:
    """Whether the argument is never read, or turns off a feature that is gone."""
    if (old.key.partition(":")[2], name) in NEVER_READ:
        return True
    value, default = old.literals.get(name), old.signature.defaults.get(name)
    return value is not None and (value == _OFF.get(name) or value == default in ("None", "False"))


def can_go(names: Names, old: Binding, name: str, written: Mapping[str, ast.expr]) -> bool:
    """`written` are the expressions of the call's arguments."""
    value = written[name]
    if not has_no_effect(value):
        return False
    if old.key == keys.DESCRIPTOR and name in DESCRIPTOR_FLAGS:
        return "segment_pos" in written and not names.may_be_none(written["segment_pos"])
    is_never_read = (old.key.partition(":")[2], name) in NEVER_READ
    # A variable is a setting, even if it is off today.
    return asks_for_nothing(old, name) and (is_never_read or not syntax.mentioned(value))


def has_no_effect(node: ast.expr) -> bool:
    """Whether evaluating it once more or once less changes nothing."""
    effects = ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom
    return not any(
        isinstance(x, effects) or (isinstance(x, ast.Call) and syntax.last_name(x)[:3] != "is_")
        for x in ast.walk(node)
    )
