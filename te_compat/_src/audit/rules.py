"""The rules: their ids, which never change, and what they tell the user."""

import difflib
from collections.abc import Callable
from typing import Literal, NamedTuple

from te_compat._src.audit import api, behaviour

Severity = Literal["silent", "raises", "deprecated"]
SEVERITIES: tuple[Severity, ...] = ("silent", "raises", "deprecated")


class Case(NamedTuple):
    """One finding, before it is put into words."""

    key: str
    subjects: list[str]
    release: api.Release
    """The first on which it occurs."""
    before: list[str]
    after: list[str]
    """For a silent change, what each subject was and what it becomes."""

    @property
    def name(self) -> str:
        return api.short_name(self.key)

    @property
    def listed(self) -> str:
        return ", ".join(self.subjects)


class Rule(NamedTuple):
    severity: Severity
    message: Callable[[Case], str]
    edit: Callable[[Case], str]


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
_DESCRIPTOR = (
    "Call te_compat.segment_descriptor(segment_ids, segment_pos), which fits every release."
)
_OUR_LAYER = "or use te_compat.flax.DotProductAttention"
_BY_VERSION = "or keep it under a version check"


def _replace_name(case: Case) -> str:
    name = case.subjects[0] or case.name
    homes = case.release.homes(name) if ":" not in case.key else []
    if homes:
        return f"Import {name} from transformer_engine.{min(homes, key=len)}."
    if successor := _SUCCESSORS.get(name) or _SUCCESSORS.get(".".join(name.split(".")[:3])):
        return successor
    if case.subjects[0] and not any(map(api.having, case.release.places(case.key, name))):
        present = [x for x in api.names_in(case.key) if case.release.member(case.key, x)]
        for close in difflib.get_close_matches(name, present, n=1):
            return f"No release has it. Did you mean {close}?"
    return f"Do without {name}, {_BY_VERSION}."


def _parameters(case: Case) -> list[str]:
    fact = case.release.fact(case.key)
    return [x.partition("=")[0] for x in (fact and fact.parameters) or () if x[0] != "*"]


def _replace_argument(case: Case) -> str:
    if "is_thd" in case.subjects:
        return _DESCRIPTOR
    edits = []
    for name in case.subjects:
        parameters = _parameters(case)
        close = difflib.get_close_matches(name, parameters, n=2, cutoff=0.8)
        new = [x for x in [behaviour.other_name(name)] if x in parameters] or close
        new = [x for x in new if x and x != name]
        edits.append(f"pass {name} as {' and '.join(map(str, new))}" if new else f"remove {name}")
    text = "; ".join(edits)
    return f"{text[0].upper()}{text[1:]}."


def _add_argument(case: Case) -> str:
    if "is_thd" in case.subjects:
        return _DESCRIPTOR
    values = {"softmax_type": "AttnSoftmaxType.VANILLA_SOFTMAX"}
    added = ", ".join(f"{name}={values.get(name, '<value>')}" for name in case.subjects)
    portable = ", or call te_compat.fused_attention" * case.name.startswith("fused_attn")
    return f"Add {added} and pass what follows by keyword{portable}."


def _changes(case: Case, form: str) -> str:
    return ", ".join(map(form.format, case.subjects, case.before, case.after))


def _fixed(text: str) -> Callable[[Case], str]:
    return lambda case: text.format(name=case.name, listed=case.listed)


RULES = {
    "changed-default": Rule(
        "silent",
        lambda c: f"{c.name} relies on a default that changes: {_changes(c, '{} from {} to {}')}",
        lambda c: f"Pass {_changes(c, '{}={}')} to keep the results.",
    ),
    "shifted-argument": Rule(
        "silent",
        lambda c: (
            f"positional arguments of {c.name} shift: what is meant for {c.before[0]} "
            f"goes to {c.after[0]}"
        ),
        lambda c: f"Pass {c.before[0]} and the arguments after it by keyword.",
    ),
    "fused-default": Rule(
        "silent",
        _fixed(
            "{name} turns from unfused to fused attention, which reduces a dense mask to one "
            "length a row, because NVTE_FUSED_ATTN defaults to 1 and no audited file sets it"
        ),
        _fixed("Set NVTE_FUSED_ATTN to 0 to keep the results, or to 1 to accept the change."),
    ),
    "layer-dtype-omitted": Rule(
        "silent",
        _fixed(
            "{name} without dtype turns from unfused to fused attention for 16-bit input, "
            "which reduces a dense mask to one length a row"
        ),
        _fixed(f"Pass the dtype of the input before 2.12, {_OUR_LAYER}."),
    ),
    "missing-module": Rule("raises", _fixed("{name} does not exist"), _replace_name),
    "missing-name": Rule("raises", _fixed("{name} has no {listed}"), _replace_name),
    "unknown-argument": Rule("raises", _fixed("{name} does not take {listed}"), _replace_argument),
    "missing-argument": Rule("raises", _fixed("{name} requires {listed}"), _add_argument),
    "repeated-argument": Rule(
        "raises",
        _fixed("{name} gets {listed} both by position and by keyword"),
        _fixed("Pass the arguments by keyword."),
    ),
    "extra-positional": Rule(
        "raises",
        _fixed("{name} takes at most {listed} positional arguments"),
        _fixed("Pass the arguments by keyword, and remove those that it does not take."),
    ),
    "segment-pos-none": Rule(
        "raises",
        _fixed(
            "{name} is called with segment_pos=None, which needs is_thd and "
            "is_segment_ids_reordered in 2.12 and 2.13 and is refused from 2.14"
        ),
        _fixed("Call te_compat.segment_descriptor(segment_ids), which derives the positions."),
    ),
    "missing-guard": Rule(
        "raises",
        _fixed("{name} needs a global_shard_guard, even on one device; no audited file sets one"),
        _fixed(
            "Run the whole step, backward pass included, inside "
            "`with global_shard_guard(MeshResource(...)):`, or call te_compat.fused_attention."
        ),
    ),
    "erased-guard": Rule(
        "raises",
        _fixed("{name} without a mesh resource erases the guard, which any layer inside needs"),
        _fixed("Pass mesh_resource=MeshResource(...)."),
    ),
    "deprecated-name": Rule("deprecated", _fixed("{name} is deprecated"), _replace_name),
    "deprecated-argument": Rule(
        "deprecated", _fixed("passing {listed} to {name} is deprecated"), _replace_argument
    ),
    "mask-argument": Rule(
        "deprecated",
        _fixed("passing an array or None to {name} as sequence_descriptor is deprecated"),
        _fixed("Pass a SequenceDescriptor, or call te_compat.fused_attention."),
    ),
    "layer-dtype-given": Rule(
        "deprecated",
        _fixed("passing dtype to {name} is deprecated, and raises if the input has another"),
        _fixed(f"Pass dtype only before 2.12, where fusing 16-bit input needs it, {_OUR_LAYER}."),
    ),
    "ignored-variable": Rule(
        "deprecated", _fixed("{name} is no longer read"), _fixed("Stop setting {name}.")
    ),
}
