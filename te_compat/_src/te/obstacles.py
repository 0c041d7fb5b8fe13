"""Whether the kernel computes a call right as it is, with no polyfill."""

from typing import NamedTuple

from te_compat._src.te import bindings, capabilities
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.known_faults import KnownFault


class Obstacle(NamedTuple):
    reason: str
    fault: KnownFault | None = None
    said: str | None = None
    """If the gate said no, its own reason, which may be empty."""
    failed: bool = False
    """It showed in a trial."""


def find(call: KernelCall, faults: list[KnownFault]) -> Obstacle | None:
    """`faults` are those of this installation."""
    if call.split is not None:
        if lack := call.split.lack(call):
            return Obstacle(f"the {call.split} cannot take {lack}")
        if call.has_sinks:
            return Obstacle("a query meets its keys in several parts, and its sink only once")
        parts = dict.fromkeys(call.split.kernel_calls(call))
        return next(filter(None, (find(part, faults) for part in parts)), None)
    for fault in faults:
        if fault.affects(call):
            return Obstacle(f"there is a known fault of {fault.summary}", fault)
    if lack := _lack(call):
        return Obstacle(f"the kernel takes no {lack}")
    if (said := bindings.ask_gate(call)) is not None:
        return Obstacle("TransformerEngine has no kernel for the call as it is", said=said)
    reads_lse = call.keeps_lse or (call.has_sinks and call.backward)
    if call.packed and reads_lse and not capabilities.has_lse_by_token(call):
        return Obstacle("this kernel does not keep packed statistics token by token")
    return None


def _lack(call: KernelCall) -> str | None:
    """What the kernel lacks although TransformerEngine's gate does not always say so."""
    has_extras = call.has_bias or call.options.dropout_rate > 0
    lacks = {
        "dense mask": call.has_mask,
        "blocks or branches": call.has_structure,
        "diagonal that passes through neither corner": call.band.is_shifted,
        "bias over keys alone": call.has_bias and call.is_by_key and not call.bias_is_mask,
        "bias together with segments or padding": call.has_bias and call.layout != "full",
        "bias or dropout with bottom-right alignment": has_extras and call.band.bottom_right,
        "non-causal window with bottom-right alignment": (
            call.band.bottom_right and not call.band.causal
        ),
        "sinks for a single query": call.has_sinks and call.q_length == 1,
        "backward pass for a single token": call.backward and call.q_length == call.kv_length == 1,
    }
    return next((name for name, is_lacking in lacks.items() if is_lacking), None)
