"""From 2.7, ``autocast`` without ``mesh_resource`` unsets the guard for the code inside it."""

from te_compat._src.audit.api import releases
from te_compat._src.audit.interpreter.trace import Recorder
from te_compat._src.audit.interpreter.values import Guard
from te_compat._src.audit.rules.base import Case, Rule
from te_compat._src.audit.rules.missing_guard import NEEDS_GUARD_WITHOUT_MESH

_HAS_NO_DEFAULT_GUARD = releases.starting_at("2.7")


class ErasedGuard(Rule):
    id = "erased-guard"
    severity = "raises"

    def on_unguarded_block(self, run: Recorder, guard: Guard) -> None:
        if run.release.is_among(_HAS_NO_DEFAULT_GUARD):
            is_certain = run.release.is_among(NEEDS_GUARD_WITHOUT_MESH)
            doubt = "" if is_certain else "from 2.12 that matters only under a mesh"
            run.note(guard.site, self.id, guard.key, doubt=doubt)

    def message(self, case: Case) -> str:
        return f"{case.name} without a mesh resource erases the guard, which any layer inside needs"

    def suggestion(self, case: Case) -> str:
        return "Pass mesh_resource=MeshResource(...)."
