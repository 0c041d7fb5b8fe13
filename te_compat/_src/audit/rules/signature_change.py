"""The rewrites that the rules for calls which no longer fit their signature share."""

from typing import ClassVar

from te_compat._src.audit.api import keys
from te_compat._src.audit.edits import calls, to_te_compat
from te_compat._src.audit.edits.editor import Editor, NoSafeRewrite, require
from te_compat._src.audit.rules.base import Case, Rule, Severity

USE_DESCRIPTOR = (
    "Call te_compat.segment_descriptor(segment_ids, segment_pos), which fits every release."
)


class SignatureChange(Rule):
    severity: ClassVar[Severity] = "raises"

    def rewrite(self, case: Case, editor: Editor) -> str:
        if case.old is None:
            raise NoSafeRewrite
        return "; ".join(calls.Port(editor, case.old, case.key, case.release).write())

    def rewrite_with_te_compat(self, case: Case, editor: Editor) -> str:
        require(case.key == keys.DESCRIPTOR)
        return to_te_compat.segment_descriptor(editor)
