"""Which findings `te_compat.patch` resolves, so that the audit can offer it."""

from te_compat._src.audit.api import keys, releases
from te_compat._src.audit.rules.base import Case

_OF_ANY_ATTENTION_LAYER = "fused-default", "layer-dtype-given", "layer-dtype-omitted"
_PRIVATE_OR_IMPORTED = "_", "make_attention_mask", "NVTE_"


def offer(rule: str, case: Case, start: int | None) -> str:
    """A sentence to follow the suggestion, or nothing. The use must work on some release."""
    if rule == "changed-default":
        applies = set(case.subjects) <= set(keys.CHANGED_DEFAULTS.get(case.key, ()))
    elif case.key.startswith("jax.attention:"):
        applies = not case.name.startswith(_PRIVATE_OR_IMPORTED)
    else:
        layer = case.key.removesuffix(".__call__")
        applies = layer == keys.DOT_PRODUCT_ATTENTION or (
            layer in keys.ATTENTION_LAYERS and rule in _OF_ANY_ATTENTION_LAYER
        )
    if not applies or any(subject.startswith("score_mod") for subject in case.subjects):
        return ""
    # The option holds for the whole program, so no single finding can choose it.
    written_for = releases.versions(start)[0] if start else "<the release that it runs on today>"
    return f" Or run it unchanged, with `te-compat patch --written-for {written_for}`."
