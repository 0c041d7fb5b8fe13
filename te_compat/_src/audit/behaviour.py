"""What signatures cannot show: the rules that are written by hand, each with its releases."""

from te_compat._src.audit import releases
from te_compat._src.audit.api import having
from te_compat._src.audit.source import Site
from te_compat._src.audit.trace import Note, Recorder
from te_compat._src.audit.values import ARRAY, Call, Constant, Guard, Symbol, Value, is_none


def _since(version: str) -> int:
    return releases.since(releases.named(version))


# https://github.com/NVIDIA/TransformerEngine/pull/2823
_NEEDS_POSITIONS = _since("2.14")
_WARNS_OF_MASKS = _since("2.1")
_WARNS_OF_DTYPE = _since("2.12")
_HAS_NO_DEFAULT_GUARD = _since("2.7")
_NEEDS_GUARD_WITHOUT_MESH = _since("2.7") & ~_since("2.12")
_DEPRECATED_VARIABLES = {"NVTE_JAX_CUSTOM_CALLS_RE": _since("2.6")}

_DESCRIPTOR = "jax.attention:SequenceDescriptor.from_segment_ids_and_pos"
_FUSED_ATTN = "jax.attention:fused_attn"
ATTENTION_LAYER = "jax.flax.transformer:DotProductAttention"
_ATTENDING_LAYERS = {
    f"jax.flax.transformer:{name}.__call__"
    for name in ("DotProductAttention", "MultiHeadAttention", "TransformerLayer")
}
_ATTENDING = {_FUSED_ATTN, "jax.attention:fused_attn_thd", *_ATTENDING_LAYERS}

RENAMED = {
    "mask": "sequence_descriptor",
    "fp8_recipe": "recipe",
    "num_heads": "num_attention_heads",
    "dropout_rate": "attention_dropout",
    "apply_residual_connection_post_layernorm": "return_layernorm_output",
    "fuse_qkv": "fuse_qkv_params",
    "batch_sequence_transpose": "transpose_batch_sequence",
    "layernorm_type": "norm_type",
    "inputs": "x",
}
"""Parameters that kept their meaning under a new name."""
_ANY_ARGUMENT = "*"


def other_name(parameter: str) -> str | None:
    earlier = (old for old, new in RENAMED.items() if new == parameter)
    return RENAMED.get(parameter) or next(earlier, None)


def failure(
    run: Recorder, key: str, call: Call, given: dict[str, Value], faults: list[Note]
) -> tuple[str, list[Note]] | None:
    """The exception of a call that leaves the positions to TransformerEngine, on this release."""
    if key != _DESCRIPTOR:
        return None
    if not (is_none(given["segment_pos"]) if "segment_pos" in given else not call.is_open):
        return None
    note = Note(call.site, "segment-pos-none", key)
    # 2.12 and 2.13 ask for two more arguments in order to make the positions: one break, one edit.
    if {fault.subject for fault in faults} == {"is_thd", "is_segment_ids_reordered"} and all(
        fault.rule == "missing-argument" for fault in faults
    ):
        return "TypeError", [note]
    if run.release.is_among(_NEEDS_POSITIONS):
        return ("TypeError" if faults else "ValueError"), [*faults, note]
    return None


def variables_read(run: Recorder, key: str) -> dict[str, str]:
    """The defaults of the environment variables that decide what this call computes."""
    fact = run.release.fact("$NVTE_FUSED_ATTN") if key in _ATTENDING_LAYERS else None
    return {"$NVTE_FUSED_ATTN": fact.default} if fact else {}


def settings(given: dict[str, Value], call: Call) -> frozenset[str]:
    """The arguments that are, or may be, set to something."""
    names = {x for x, value in given.items() if not isinstance(value, Constant) or value.value}
    return frozenset(names | ({_ANY_ARGUMENT} if call.is_open else set()))


def effects(run: Recorder, function: Symbol, call: Call, given: dict[str, Value]) -> Guard | None:
    """Note what a call that fits its signature goes on to do."""
    key, site, is_among = function.key, call.site, run.release.is_among
    is_set = settings(given, call) | function.made_with
    if key == _FUSED_ATTN and is_set.isdisjoint({"score_mod", _ANY_ARGUMENT}):  # It wants None.
        mask = given.get("sequence_descriptor")
        if (mask is ARRAY or is_none(mask)) and is_among(_WARNS_OF_MASKS):
            run.note(site, "mask-argument", key)
    if key == ATTENTION_LAYER and "dtype" in is_set and is_among(_WARNS_OF_DTYPE):
        run.note(site, "layer-dtype-given", key)
    if (
        key in _ATTENDING
        and is_set.isdisjoint({"context_parallel_axis", _ANY_ARGUMENT})  # Else it is not asked.
        and not (run.is_guarded or run.catcher_of("AssertionError"))
        and is_among(_NEEDS_GUARD_WITHOUT_MESH)
    ):
        run.note(site, "missing-guard", key)
    if key.endswith((":global_shard_guard", ":autocast", ":fp8_autocast")):
        erases = is_set.isdisjoint({"resource", "mesh_resource", _ANY_ARGUMENT})
        run.trace.sets_guard |= not erases
        run.guards += not erases
        return Guard(site, key, erases)
    return None


def leaves_unguarded(run: Recorder, guard: Guard) -> None:
    """A ``with`` block has erased the mesh resource, and nothing inside it has set another."""
    if run.release.is_among(_HAS_NO_DEFAULT_GUARD):
        is_certain = run.release.is_among(_NEEDS_GUARD_WITHOUT_MESH)
        doubt = "" if is_certain else "from 2.12 that matters only under a mesh"
        run.note(guard.site, "erased-guard", guard.key, doubt=doubt)


def sets_variable(run: Recorder, site: Site, name: Value) -> None:
    if not (isinstance(name, Constant) and having(key := f"${name.value}")):
        return
    run.trace.variables.add(name.value)
    run.passes(site)
    if not run.release.fact(key):
        if run.release.is_among(releases.since(having(key))):
            run.note(site, "ignored-variable", key)
    elif run.release.is_among(_DEPRECATED_VARIABLES.get(name.value, 0)):
        run.note(site, "deprecated-name", key)
