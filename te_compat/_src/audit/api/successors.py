"""What became of a name or a parameter in later releases.

The tables were made by reading the releases' source. Each entry means the same under both names.
A name that merely looks alike is no successor.
"""

import functools

from te_compat._src.audit.api import facts, releases
from te_compat._src.audit.api.facts import Release

RENAMED = {
    "fp8_autocast": "autocast",
    "is_fp8_available": "is_scaling_mode_supported",
    "SoftmaxType": "SoftmaxFusionType",
}
_Renames = dict[str, tuple[str, ...]]
_TRANSPOSE: _Renames = {"batch_sequence_transpose": ("transpose_batch_sequence",)}
_SOFTMAX: _Renames = {"softmax_type": ("softmax_fusion_type",)}
_AUTOCAST: _Renames = {"fp8_recipe": ("recipe",)}
_RENAMED_PARAMETERS: dict[str, _Renames] = {
    "autocast": _AUTOCAST,
    "fp8_autocast": _AUTOCAST,
    "dense": _TRANSPOSE,
    "layernorm_mlp": _TRANSPOSE,
    "softmax": _SOFTMAX,
    "Softmax": _SOFTMAX,
    "layernorm": {"inputs": ("x",), "layernorm_type": ("norm_type",)},
    "fused_attn": {"mask": ("sequence_descriptor",)},
    "is_fused_attn_kernel_available": {"head_dim": ("head_dim_qk", "head_dim_v")},
    "DotProductAttention.__call__": {"mask": ("sequence_descriptor",)},
    "MultiHeadAttention": {
        "num_heads": ("num_attention_heads",),
        "dropout_rate": ("attention_dropout",),
    },
}


def new_names(key: str, parameter: str) -> tuple[str, ...]:
    """The parameters of this function that took over from `parameter`."""
    return _RENAMED_PARAMETERS.get(key.partition(":")[2], {}).get(parameter, ())


def other_names(key: str, parameter: str) -> tuple[str, ...]:
    """The later and the earlier names of a parameter."""
    renamed = _RENAMED_PARAMETERS.get(key.partition(":")[2], {})
    return *renamed.get(parameter, ()), *(old for old, new in renamed.items() if parameter in new)


def moved(release: Release, key: str) -> str | None:
    """Where `release` defines what earlier releases had as ``module:name``."""
    answers = _moves(key)
    return next(found for found, among in answers.items() if release.is_among(among))


@functools.cache
def _moves(key: str) -> dict[str | None, int]:
    answers: dict[str | None, int] = {}
    for release in map(Release, range(len(facts.VERSIONS))):
        found = _follow(release, key)
        answers[found] = answers.get(found, 0) | release.bit
    return answers


def _follow(release: Release, key: str) -> str | None:
    if release.fact(key):
        return release.definition(key)
    earlier = facts.having(key) & releases.until(release.bit)
    if not earlier:
        return None
    last = Release.oldest_of(releases.newest(earlier))
    if last.definition(key) != key:
        return _follow(release, last.definition(key))
    fact, name, following = last.fact(key), key.partition(":")[2], Release(last.index + 1)
    if fact and fact.kind == "value":  # A constant, if the top package offers it throughout.
        is_public = name.isupper() and last.fact(f"jax:{name}") and release.fact(f"jax:{name}")
        return f"jax:{name}" if is_public else None
    # A definition has moved if one like it appears in the very release in which it vanishes.
    candidates = (x for y in (name, RENAMED.get(name, "")) for x in following.definitions(y))
    found = [x for x in candidates if not last.fact(x) and _is_like(fact, following.fact(x))]
    return _follow(release, found[0]) if len(found) == 1 else None


def _is_like(old: facts.Fact | None, new: facts.Fact | None) -> bool:
    def names(fact: facts.Fact) -> set[str]:
        return {parameter.partition("=")[0] for parameter in fact.parameters or ()}

    return old is not None and new is not None and old.kind == new.kind and names(old) <= names(new)


def replacement(release: Release, key: str) -> str | None:
    """The definition that does the work of a deprecated function or alias."""
    module, _, name = key.partition(":")
    if name in RENAMED:
        return release.member(module, RENAMED[name])
    fact = release.fact(key)
    return fact.of if fact and fact.kind == "alias" and (fact.deprecated or {}).get("") else None


def public_keys(release: Release, definition: str) -> list[str]:
    """The keys under which users can import a definition, from the top package down."""
    module, _, name = definition.partition(":")
    parts = module.split(".")
    keys = (f"{'.'.join(parts[:depth])}:{name}" for depth in range(1, len(parts) + 1))
    return [key for key in keys if release.fact(key) and release.definition(key) == definition]


def dotted(key: str) -> str:
    return f"transformer_engine.{key.replace(':', '.')}"
