"""Before 2.12 an attention layer's ``dtype``, float32 by default, decides whether it is fused."""

from collections.abc import Iterator

from te_compat._src.audit.api import keys
from te_compat._src.audit.interpreter.trace import Binding
from te_compat._src.audit.rules import suggestions
from te_compat._src.audit.rules.base import Case, Change, Rule


class LayerDtypeOmitted(Rule):
    id = "layer-dtype-omitted"
    severity = "silent"

    def compare(self, old: Binding, new: Binding) -> Iterator[Change]:
        was, now = old.defaults.get("dtype"), new.defaults.get("dtype")
        if new.key == keys.DOT_PRODUCT_ATTENTION and was and now and was != now:
            yield Change("dtype", was, now)

    def message(self, case: Case) -> str:
        return (
            f"{case.name} without dtype turns from unfused to fused attention for 16-bit input, "
            "which reduces a dense mask to one length a row"
        )

    def suggestion(self, case: Case) -> str:
        return f"Pass the dtype of the input before 2.12, {suggestions.OUR_LAYER}."
