"""From 2.1, ``fused_attn`` warns if it gets an array or None in place of a descriptor."""

from te_compat._src.audit.api import keys, releases
from te_compat._src.audit.interpreter.trace import BoundCall, Recorder
from te_compat._src.audit.interpreter.values import ARRAY, is_none
from te_compat._src.audit.rules.base import Case, Rule

_WARNS = releases.starting_at("2.1")


class MaskArgument(Rule):
    id = "mask-argument"
    severity = "deprecated"

    def on_call(self, run: Recorder, call: BoundCall) -> None:
        # With score_mod, None is the only value that fused_attn accepts.
        if call.key == keys.FUSED_ATTN and not call.may_set("score_mod"):
            mask = call.given.get("sequence_descriptor")
            if (mask is ARRAY or is_none(mask)) and run.release.is_among(_WARNS):
                run.note(call.site, self.id, call.key)

    def message(self, case: Case) -> str:
        return f"passing an array or None to {case.name} as sequence_descriptor is deprecated"

    def suggestion(self, case: Case) -> str:
        return "Pass a SequenceDescriptor, or call te_compat.fused_attention."
