"""From 2.7 no ``global_shard_guard`` is set by default. Some calls need one even on one device."""

from te_compat._src.audit.api import keys, releases
from te_compat._src.audit.interpreter.trace import GUARD, BoundCall, Recorder
from te_compat._src.audit.rules.base import Case, Rule

_READERS = {
    **dict.fromkeys(keys.ATTENTION_CALLS, releases.between("2.7", "2.11")),
    "jax.flax.transformer:extend_logical_axis_rules": releases.between("2.7", "2.9"),
    "jax.sharding:global_mesh_resource": releases.starting_at("2.7"),
}
"""What reads the guard even without a mesh, and on which releases."""
_MLP, _MLP_READS = "jax.flax.module:LayerNormMLP.__call__", releases.between("2.8", "2.9")
_OUTSIDE = "outside"


def reads_guard(run: Recorder, call: BoundCall) -> bool:
    """Whether the call raises if no guard is set."""
    return (
        call.key in _READERS
        and not call.may_set("context_parallel_axis")  # With an axis, the guard is not read.
        and not run.handler_for("AssertionError")
        and run.release.is_among(_READERS[call.key])
    )


class MissingGuard(Rule):
    id = "missing-guard"
    severity = "raises"
    needs = GUARD

    def on_call(self, run: Recorder, call: BoundCall) -> None:
        if run.guard is None and reads_guard(run, call):
            run.note(call.site, self.id, call.key, "" if run.is_in_with else _OUTSIDE)
        elif run.guard is None and call.key == _MLP and run.release.is_among(_MLP_READS):
            run.note(call.site, self.id, call.key, doubt="that depends on the layer's options")

    def on_end(self, run: Recorder) -> None:
        """A guard of this file does not cover what the file runs outside every ``with`` block."""
        notes = run.trace.notes
        for note in [x for x in notes if (x.rule, x.subject) == (self.id, _OUTSIDE)]:
            notes.remove(note)
            notes.add(note._replace(subject=""))
            if GUARD in run.trace.settings:
                reason = "some releases need a guard for it, and this file calls it outside its own"
                run.unchecked(note.site, note.key, reason)

    def message(self, case: Case) -> str:
        return f"{case.name} needs a global_shard_guard, even on one device"

    def suggestion(self, case: Case) -> str:
        block = "`with global_shard_guard(MeshResource(...)):`"
        if case.key not in keys.ATTENTION_CALLS:
            return f"Call it inside {block}."
        return (
            f"Run the whole step, backward pass included, inside {block}, "
            "or call te_compat.fused_attention."
        )
