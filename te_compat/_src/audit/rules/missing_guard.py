"""On 2.7 to 2.11 attention needs a ``global_shard_guard``, even on one device."""

from te_compat._src.audit.api import keys, releases
from te_compat._src.audit.interpreter.trace import GUARD, BoundCall, Recorder
from te_compat._src.audit.rules.base import Case, Rule

_NEEDS_GUARD_WITHOUT_MESH = releases.starting_at("2.7") & ~releases.starting_at("2.12")
_OUTSIDE = "outside"


def reads_guard(run: Recorder, call: BoundCall) -> bool:
    """Whether the call raises if no guard is set."""
    return (
        call.key in keys.ATTENTION_CALLS
        and not call.may_set("context_parallel_axis")  # With an axis, the guard is not read.
        and not run.handler_for("AssertionError")
        and run.release.is_among(_NEEDS_GUARD_WITHOUT_MESH)
    )


class MissingGuard(Rule):
    id = "missing-guard"
    severity = "raises"
    needs = GUARD

    def on_call(self, run: Recorder, call: BoundCall) -> None:
        if run.guard is None and reads_guard(run, call):
            run.note(call.site, self.id, call.key, "" if run.is_in_with else _OUTSIDE)

    def on_end(self, run: Recorder) -> None:
        """A guard of this file does not cover what the file runs outside every ``with`` block."""
        notes = run.trace.notes
        for note in [x for x in notes if (x.rule, x.subject) == (self.id, _OUTSIDE)]:
            notes.remove(note)
            notes.add(note._replace(subject=""))
            if GUARD in run.trace.settings:
                reason = "on 2.7 to 2.11 it needs a guard, and this file calls it outside its own"
                run.unchecked(note.site, note.key, reason)

    def message(self, case: Case) -> str:
        return f"{case.name} needs a global_shard_guard, even on one device"

    def suggestion(self, case: Case) -> str:
        return (
            "Run the whole step, backward pass included, inside "
            "`with global_shard_guard(MeshResource(...)):`, or call te_compat.fused_attention."
        )
