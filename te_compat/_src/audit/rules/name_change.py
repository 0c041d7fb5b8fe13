"""The advice and the rewrite that the rules for missing modules and names share."""

import difflib

from te_compat._src.audit.api import facts, releases, successors
from te_compat._src.audit.edits import moves
from te_compat._src.audit.edits.editor import Editor
from te_compat._src.audit.rules.base import Case, Rule

BY_HAND = {
    "fused_attn_thd": "Use te_compat.fused_attention, or fused_attn with a SequenceDescriptor.",
    "__version__": "Use transformer_engine.__version__.",
    "ShardingType": "Name the mesh axes in a MeshResource instead.",
    "MajorShardingType": "Name the mesh axes in a MeshResource instead.",
    "transformer_engine.jax.praxis": "Use the layers of transformer_engine.jax.flax.",
    "transformer_engine.jax.fp8": (
        "Its functions have moved to transformer_engine.jax.quantize. FP8Helper and "
        "FP8MetaPackage have no direct successor."
    ),
    "NVTE_JAX_CUSTOM_CALLS_RE": "Set NVTE_JAX_CUSTOM_CALLS instead, which has another format.",
}
"""Advice for what has no successor that could simply take its place."""


class NameChange(Rule):
    severity = "raises"
    renames = True

    def suggestion(self, case: Case) -> str:
        release, name = case.release, case.subjects[0]
        is_in_module = name and ":" not in case.key
        if is_in_module and (definition := successors.moved(release, f"{case.key}:{name}")):
            public = successors.public_keys(release, definition) or [definition]
            return f"Use {successors.dotted(public[0])}."
        module = ".".join(f"{case.name}.{name}".split(".")[:3])
        if advice := BY_HAND.get(name) or BY_HAND.get(module):
            return advice
        if had := _releases_with(case):
            return (
                f"It is in {releases.in_words(had)}, and has no direct successor. "
                "Do without it, or keep it under a version check."
            )
        if is_in_module and (homes := release.definitions(name)):
            return f"No release has it there. Did you mean {successors.dotted(homes[0])}?"
        present = [x for x in facts.names_in(case.key) if release.member(case.key, x)]
        close = difflib.get_close_matches(name, present, n=1)
        return "No release has it." + "".join(f" Did you mean {x}?" for x in close)

    def rewrite(self, case: Case, editor: Editor) -> str:
        return moves.follow(editor, case.release, case.key, case.subjects[0])


def _releases_with(case: Case) -> int:
    found, name = 0, case.subjects[0]
    for key in case.release.places(case.key, name) if name else [case.key]:
        found |= facts.having(key)
    return found
