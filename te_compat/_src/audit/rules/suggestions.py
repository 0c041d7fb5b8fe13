"""Advice that several rules give."""

import difflib

from te_compat._src.audit.api import facts, renames
from te_compat._src.audit.rules.base import Case

_SUCCESSORS = {
    "fp8_autocast": "Use autocast, and pass fp8_recipe as recipe.",
    "fused_attn_thd": "Use te_compat.fused_attention, or fused_attn with a SequenceDescriptor.",
    "is_fp8_available": "Use is_scaling_mode_supported.",
    "__version__": "Use transformer_engine.__version__.",
    "ShardingResource": "Use MeshResource.",
    "ShardingType": "Name the mesh axes in a MeshResource instead.",
    "MajorShardingType": "Name the mesh axes in a MeshResource instead.",
    "SoftmaxType": "Use SoftmaxFusionType.",
    "SequenceDescriptor": "Use te_compat.fused_attention, which needs no descriptor.",
    "transformer_engine.jax.praxis": "Use the layers of transformer_engine.jax.flax.",
    "transformer_engine.jax.fp8": "Import from transformer_engine.jax or its quantize module.",
    "NVTE_JAX_CUSTOM_CALLS_RE": "Set NVTE_JAX_CUSTOM_CALLS instead.",
}
_USE_DESCRIPTOR = (
    "Call te_compat.segment_descriptor(segment_ids, segment_pos), which fits every release."
)
OUR_LAYER = "or use te_compat.flax.DotProductAttention"
_BY_VERSION = "or keep it under a version check"


def replace_name(case: Case) -> str:
    name = case.subjects[0] or case.name
    homes = case.release.homes(name) if ":" not in case.key else []
    if homes:
        return f"Import {name} from transformer_engine.{min(homes, key=len)}."
    if successor := _SUCCESSORS.get(name) or _SUCCESSORS.get(".".join(name.split(".")[:3])):
        return successor
    if case.subjects[0] and not any(map(facts.having, case.release.places(case.key, name))):
        present = [x for x in facts.names_in(case.key) if case.release.member(case.key, x)]
        for close in difflib.get_close_matches(name, present, n=1):
            return f"No release has it. Did you mean {close}?"
    return f"Do without {name}, {_BY_VERSION}."


def _parameters(case: Case) -> list[str]:
    fact = case.release.fact(case.key)
    return [x.partition("=")[0] for x in (fact and fact.parameters) or () if x[0] != "*"]


def replace_argument(case: Case) -> str:
    if "is_thd" in case.subjects:
        return _USE_DESCRIPTOR
    edits = []
    for name in case.subjects:
        parameters = _parameters(case)
        close = difflib.get_close_matches(name, parameters, n=2, cutoff=0.8)
        new = [x for x in [renames.other_name(name)] if x in parameters] or close
        new = [x for x in new if x and x != name]
        edits.append(f"pass {name} as {' and '.join(map(str, new))}" if new else f"remove {name}")
    text = "; ".join(edits)
    return f"{text[0].upper()}{text[1:]}."


def add_argument(case: Case) -> str:
    if "is_thd" in case.subjects:
        return _USE_DESCRIPTOR
    values = {"softmax_type": "AttnSoftmaxType.VANILLA_SOFTMAX"}
    added = ", ".join(f"{name}={values.get(name, '<value>')}" for name in case.subjects)
    portable = ", or call te_compat.fused_attention" * case.name.startswith("fused_attn")
    return f"Add {added} and pass what follows by keyword{portable}."


def changes(case: Case, form: str) -> str:
    return ", ".join(map(form.format, case.subjects, case.before, case.after))
