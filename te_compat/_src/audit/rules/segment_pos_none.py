"""``from_segment_ids_and_pos`` without positions breaks at 2.12, and again at 2.14.

https://github.com/NVIDIA/TransformerEngine/pull/2823
"""

from te_compat._src.audit.api import keys, releases
from te_compat._src.audit.edits import to_te_compat
from te_compat._src.audit.edits.editor import Editor
from te_compat._src.audit.interpreter.trace import BoundCall, Note, Recorder
from te_compat._src.audit.interpreter.values import is_none
from te_compat._src.audit.rules.base import Case, Rule

_NEEDS_POSITIONS = releases.starting_at("2.14")
_MISSING_FLAGS = {("missing-argument", "is_thd"), ("missing-argument", "is_segment_ids_reordered")}


class SegmentPosNone(Rule):
    id = "segment-pos-none"
    severity = "raises"

    def refusal(
        self, run: Recorder, call: BoundCall, faults: list[Note]
    ) -> tuple[str, list[Note]] | None:
        if call.key != keys.DESCRIPTOR or not _lacks_positions(call):
            return None
        note = Note(call.site, self.id, call.key)
        # 2.12 and 2.13 require these two in order to derive the positions, so it is one break.
        if {(fault.rule, fault.subject) for fault in faults} == _MISSING_FLAGS:
            return "TypeError", [note]
        if run.release.is_among(_NEEDS_POSITIONS):
            return ("TypeError" if faults else "ValueError"), [*faults, note]
        return None

    def message(self, case: Case) -> str:
        return (
            f"{case.name} is called with segment_pos=None, which needs is_thd and "
            "is_segment_ids_reordered in 2.12 and 2.13 and is refused from 2.14"
        )

    def suggestion(self, case: Case) -> str:
        return "Call te_compat.segment_descriptor(segment_ids), which derives the positions."

    def rewrite_with_te_compat(self, case: Case, editor: Editor) -> str:
        return to_te_compat.segment_descriptor(editor)


def _lacks_positions(call: BoundCall) -> bool:
    if "segment_pos" in call.given:
        return is_none(call.given["segment_pos"])
    return not call.has_hidden_arguments
