"""A keyword that the release's signature lacks."""

import difflib

from te_compat._src.audit.api import facts, keys, releases, signatures, successors
from te_compat._src.audit.edits import unneeded
from te_compat._src.audit.rules.base import Case
from te_compat._src.audit.rules.signature_change import USE_DESCRIPTOR, SignatureChange


class UnknownArgument(SignatureChange):
    id = "unknown-argument"

    def message(self, case: Case) -> str:
        return f"{case.name} does not take {case.listed}"

    def suggestion(self, case: Case) -> str:
        if case.key == keys.DESCRIPTOR and "is_thd" in case.subjects:
            return USE_DESCRIPTOR
        return " ".join(_advice(case, name) for name in case.subjects)


def _advice(case: Case, name: str) -> str:
    """Never "remove it" for an argument that may carry a meaning."""
    parameters = signatures.of(case.release.fact(case.key)).defaults
    new = successors.other_names(case.key, name)
    if new and set(new) <= parameters.keys():
        return f"Pass {name} as {' and '.join(new)}."
    if name == "tensor_format" and "seq_dim" in parameters:
        return "In place of tensor_format, pass seq_dim: 1 for BSHD and 0 for SBHD."
    if case.old and unneeded.asks_for_nothing(case.old, name):
        return f"Remove {name}, which has no effect here."
    if had := signatures.releases_taking(case.old.key if case.old else case.key, name):
        return (
            f"Only {releases.in_words(had)} take {name}, and no argument replaces it. "
            "Find out what the call needs it for: without it, the result may change."
        )
    close = difflib.get_close_matches(name, parameters, n=1, cutoff=0.8)
    hint = f"Did you mean {close[0]}?" if close else f"It takes {', '.join(parameters) or 'none'}."
    return f"On no release does {facts.short_name(case.key)} take {name}. {hint}"
