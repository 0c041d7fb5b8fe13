"""From 2.10 the attention layers use the fused kernel unless ``NVTE_FUSED_ATTN`` is 0."""

from collections.abc import Iterator

from te_compat._src.audit.api import keys
from te_compat._src.audit.interpreter.trace import Binding, BoundCall, Recorder
from te_compat._src.audit.rules.base import Case, Change, Rule

_VARIABLE = "$NVTE_FUSED_ATTN"


class FusedDefault(Rule):
    id = "fused-default"
    severity = "silent"

    def implicit_defaults(self, run: Recorder, call: BoundCall) -> dict[str, str]:
        fact = run.release.fact(_VARIABLE) if call.key in keys.ATTENTION_LAYER_CALLS else None
        return {_VARIABLE: fact.default} if fact else {}

    def compare(self, old: Binding, new: Binding) -> Iterator[Change]:
        was, now = old.defaults.get(_VARIABLE), new.defaults.get(_VARIABLE)
        if was and now and was != now:
            yield Change(_VARIABLE, was, now)

    def message(self, case: Case) -> str:
        return (
            f"{case.name} turns from unfused to fused attention, which reduces a dense mask to "
            "one length a row, because NVTE_FUSED_ATTN defaults to 1 and no audited file sets it"
        )

    def suggestion(self, case: Case) -> str:
        return "Set NVTE_FUSED_ATTN to 0 to keep the results, or to 1 to accept the change."
