"""A required argument is left out, such as ``softmax_type`` from 2.10."""

from collections.abc import Iterator

from te_compat._src.audit.api import keys, signatures, successors
from te_compat._src.audit.edits import calls
from te_compat._src.audit.interpreter.trace import Binding
from te_compat._src.audit.rules.base import Case, Change
from te_compat._src.audit.rules.signature_change import USE_DESCRIPTOR, SignatureChange


class MissingArgument(SignatureChange):
    id = "missing-argument"

    def compare(self, old: Binding, new: Binding) -> Iterator[Change]:
        """A call still binds if a trailing optional argument fills the gap, but it cannot work."""
        if not new.faults:
            for name in signatures.inserted(new.key, old.signature, new.signature, new.shape):
                yield Change(name, "", "")

    def message(self, case: Case) -> str:
        return f"{case.name} requires {case.listed}"

    def suggestion(self, case: Case) -> str:
        if case.key == keys.DESCRIPTOR and "is_thd" in case.subjects:
            return USE_DESCRIPTOR
        values = ((x, calls.value_as_before(case.key, x) or "<value>") for x in case.subjects)
        added = ", ".join(f"{name}={value}" for name, value in values)
        portable = ", or call te_compat.fused_attention" * case.name.startswith("fused_attn")
        advice = f"Add {added}, and pass the arguments that come after it by keyword{portable}."
        for name in case.old.signature.positions[: case.old.shape.by_position] if case.old else ():
            if len(new := successors.new_names(case.key, name)) > 1:
                advice += f" Pass {name} as both {' and '.join(new)}."
        return advice
