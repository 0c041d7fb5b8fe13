"""A keyword that an FP8 recipe does not know. Being pydantic's dataclasses, they ignore it."""

from te_compat._src.audit.api import signatures
from te_compat._src.audit.edits import unneeded
from te_compat._src.audit.interpreter.trace import BoundCall, Recorder
from te_compat._src.audit.rules.base import Case
from te_compat._src.audit.rules.signature_change import SignatureChange


class IgnoredArgument(SignatureChange):
    id = "ignored-argument"
    severity = "deprecated"

    def on_call(self, run: Recorder, call: BoundCall) -> None:
        fact = run.release.fact(call.key)
        if fact and fact.ignores_unknown_keywords:
            for name in call.given.keys() - signatures.of(fact).defaults.keys():
                run.note(call.site, self.id, call.key, name)

    def message(self, case: Case) -> str:
        return f"{case.name} has no field {case.listed}, and ignores it without a warning"

    def suggestion(self, case: Case) -> str:
        if case.new and all(unneeded.asks_for_nothing(case.new, x) for x in case.subjects):
            return f"Remove {case.listed}, which had no effect here."
        return f"Check the spelling, and whether your training relies on {case.listed}."
