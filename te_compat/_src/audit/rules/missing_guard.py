"""On 2.7 to 2.11 attention needs a ``global_shard_guard``, even on one device."""

from te_compat._src.audit.api import keys, releases
from te_compat._src.audit.interpreter.trace import BoundCall, Recorder
from te_compat._src.audit.rules.base import Case, Rule

NEEDS_GUARD_WITHOUT_MESH = releases.starting_at("2.7") & ~releases.starting_at("2.12")


class MissingGuard(Rule):
    id = "missing-guard"
    severity = "raises"

    def on_call(self, run: Recorder, call: BoundCall) -> None:
        if (
            call.key in keys.ATTENTION_CALLS
            and not call.may_set("context_parallel_axis")  # With an axis, the guard is not read.
            and not (run.is_guarded or run.handler_for("AssertionError"))
            and run.release.is_among(NEEDS_GUARD_WITHOUT_MESH)
        ):
            run.note(call.site, self.id, call.key)

    def message(self, case: Case) -> str:
        return (
            f"{case.name} needs a global_shard_guard, even on one device; no audited file sets one"
        )

    def suggestion(self, case: Case) -> str:
        return (
            "Run the whole step, backward pass included, inside "
            "`with global_shard_guard(MeshResource(...)):`, or call te_compat.fused_attention."
        )
