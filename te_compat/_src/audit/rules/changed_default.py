"""A call relies on a default that changes, such as ``transpose_batch_sequence`` in 2.10."""

import ast
from collections.abc import Iterator

from te_compat._src.audit.api import keys, signatures
from te_compat._src.audit.edits import calls
from te_compat._src.audit.edits.editor import Editor, require_start
from te_compat._src.audit.interpreter.trace import Binding
from te_compat._src.audit.rules.base import Case, Change, Rule

_NOT_COMPARED = {
    (keys.DOT_PRODUCT_ATTENTION, "dtype"),  # It has rules of its own.
    # Until its removal in 2.7 it did not affect these layers' results. 2.9 gave it a new meaning.
    *((layer, "transpose_batch_sequence") for layer in keys.DENSE_LAYERS),
}


class ChangedDefault(Rule):
    id = "changed-default"
    severity = "silent"

    def compare(self, old: Binding, new: Binding) -> Iterator[Change]:
        defaults = new.defaults
        for name, was in old.defaults.items():
            now = defaults.get(name, was)
            if was != now and (new.key, name) not in _NOT_COMPARED:
                is_plain = _kind(was) is not None and _kind(was) == _kind(now)
                yield Change(name, was, now, "" if is_plain else "the two may mean the same")

    def message(self, case: Case) -> str:
        return f"{case.name} relies on a default that changes: {case.changes('{} from {} to {}')}"

    def suggestion(self, case: Case) -> str:
        return f"Pass {case.changes('{}={}')} to keep the results."

    def rewrite(self, case: Case, editor: Editor) -> str:
        call, pinned = calls.direct_call(editor, case.key), {}
        for name, default in zip(case.subjects, case.before, strict=True):
            pinned[name] = calls.value_text(editor, case.release, case.key, default, call)
            editor.runs_on &= signatures.releases_taking(case.key, name)
        require_start(case.knows_start)
        return calls.add(editor, call, pinned)


def _kind(default: str) -> str | None:
    """Two literals, or two members of one enum, differ if their text does. Others may not."""
    node = ast.parse(default, mode="eval").body
    if isinstance(node, ast.Attribute):
        return ast.unparse(node.value)
    try:
        return None if ast.literal_eval(node) is None else "literal"
    except ValueError:
        return None
