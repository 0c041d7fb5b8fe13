"""From 2.12, ``DotProductAttention`` takes its dtype from the input and warns if given one."""

from te_compat._src.audit.api import keys, releases
from te_compat._src.audit.interpreter.trace import BoundCall, Recorder
from te_compat._src.audit.rules import suggestions
from te_compat._src.audit.rules.base import Case, Rule

_WARNS = releases.starting_at("2.12")


class LayerDtypeGiven(Rule):
    id = "layer-dtype-given"
    severity = "deprecated"

    def on_call(self, run: Recorder, call: BoundCall) -> None:
        is_given = call.key == keys.DOT_PRODUCT_ATTENTION and "dtype" in call.enabled
        if is_given and run.release.is_among(_WARNS):
            run.note(call.site, self.id, call.key)

    def message(self, case: Case) -> str:
        return f"passing dtype to {case.name} is deprecated, and raises if the input has another"

    def suggestion(self, case: Case) -> str:
        return (
            "Pass dtype only before 2.12, where fusing 16-bit input needs it, "
            f"{suggestions.OUR_LAYER}."
        )
