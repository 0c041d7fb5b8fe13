"""An argument lands on another parameter, as the third of ``MeshResource`` does in 2.8."""

from collections.abc import Iterator

from te_compat._src.audit.api import signatures, successors
from te_compat._src.audit.edits.editor import Editor, require_start
from te_compat._src.audit.interpreter.trace import Binding
from te_compat._src.audit.rules.base import Case, Change
from te_compat._src.audit.rules.signature_change import SignatureChange

_REUSED_KEYWORDS = {"jax.flax.module:Softmax": "softmax_type"}
"""Parameters that were renamed, and whose old name then went to a new parameter."""


class ShiftedArgument(SignatureChange):
    id = "shifted-argument"
    severity = "silent"

    def compare(self, old: Binding, new: Binding) -> Iterator[Change]:
        if new.faults - {"unknown-argument"}:  # The shift is reported as that fault.
            return
        if (keyword := _REUSED_KEYWORDS.get(new.key, "")) in old.shape.keywords:
            (renamed,) = successors.new_names(new.key, keyword)
            if renamed in new.signature.defaults.keys() - old.signature.defaults.keys():
                yield Change(keyword, renamed, keyword)
                return
        before, after = old.signature.positions, new.signature.positions
        pairs = zip(before[: old.shape.by_position], after, strict=False)
        for at, (was, now) in enumerate(pairs, 1):
            if was == now or now in successors.other_names(new.key, was):
                continue
            defaults = old.signature.defaults[was], new.signature.defaults[now]
            if was in old.literals and {old.literals[was]} == set(defaults):
                continue  # It gives either parameter the value that it would have anyway.
            has_moved = was in after or now in before
            yield Change(str(at), was, now, "" if has_moved else "that may be only a new name")
            if has_moved:
                break

    def message(self, case: Case) -> str:
        return (
            f"the arguments of {case.name} shift: what is meant for {case.before[0]} "
            f"goes to {case.after[0]}"
        )

    def suggestion(self, case: Case) -> str:
        old, new, was = case.old, case.new, case.before[0]
        if not (old and new and case.subjects[0].isdigit()):
            return f"Pass {case.after[0]} as {was}."
        advice = f"Pass {was} and the arguments after it by keyword."
        shifted = old.signature.positions[int(case.subjects[0]) - 1 : old.shape.by_position]
        known = {*new.signature.defaults}
        if gone := [x for x in shifted if known.isdisjoint({x, *successors.new_names(new.key, x)})]:
            advice += f" The new signature has no {', '.join(gone)}."
        if added := signatures.inserted(new.key, old.signature, new.signature, new.shape):
            advice += f" Add {', '.join(added)}, which is now required."
        return advice

    def rewrite(self, case: Case, editor: Editor) -> str:
        done = super().rewrite(case, editor)
        require_start(case.knows_start)
        return done
