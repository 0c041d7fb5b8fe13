"""What a program relies on where it says nothing: the defaults of the release it is written for."""

import ast
from collections.abc import Collection
from typing import Any, NamedTuple

from te_compat._src.audit.api import facts, keys, releases, signatures
from te_compat.errors import ArgumentTypeError


def release(written_for: Any) -> facts.Release:
    if not isinstance(written_for, str):
        raise ArgumentTypeError(
            f'written_for must be a string such as "2.10", not {written_for!r}. As a number, 2.10 '
            "would be 2.1."
        )
    return facts.Release.oldest_of(releases.named(written_for))


def of_fields(written_for: facts.Release, layer: str) -> dict[str, Any]:
    """Those of a layer's defaults that some other release has otherwise."""
    own = signatures.of(written_for.fact(layer)).defaults
    return {
        name: ast.literal_eval(own[name] or "")
        for name in keys.CHANGED_DEFAULTS[layer]
        if name in own
    }


class Habits(NamedTuple):
    """What a release's ``DotProductAttention`` does that no field's default shows."""

    fuses: bool
    """It runs the kernel if ``NVTE_FUSED_ATTN`` is unset."""
    scales_by_field: bool
    """The default scale follows `head_dim`, and not the query."""
    chooses_by_dtype: bool
    """`dtype`, and not the query, decides whether there is a kernel."""

    @classmethod
    def shown_by(cls, gate: Collection[str], has_default_dtype: bool) -> "Habits":
        """Each changed along with the gate's parameters or the default of `dtype`."""
        return cls("softmax_type" in gate, "head_dim" in gate, has_default_dtype)

    @classmethod
    def of(cls, written_for: facts.Release) -> "Habits":
        gate, layer = (
            signatures.of(written_for.fact(key)).defaults
            for key in (keys.GATE, keys.DOT_PRODUCT_ATTENTION)
        )
        return cls.shown_by(gate, layer["dtype"] != "None")
