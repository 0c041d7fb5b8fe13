"""From a `Call` to a `Plan`: the polyfills and the kernel call that compute it, or a refusal."""

from dataclasses import dataclass, replace
from typing import Literal

from te_compat._src.call import Call
from te_compat._src.segments.arrays import on_host
from te_compat._src.segments.lengths import Lengths
from te_compat._src.segments.spans import Spans
from te_compat._src.te import refusals
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills import POLYFILLS
from te_compat._src.te.polyfills.base import Polyfill
from te_compat._src.te.refusals import Refusal

# With one slot, a log-sum-exp by slot has the same shape as one by token.
_FEWEST_SLOTS = 2


@dataclass(frozen=True)
class Plan:
    polyfills: tuple[tuple[Polyfill, KernelCall], ...]
    """From the outermost in, each with the call that it computes."""
    kernel: KernelCall
    backward_refusal: Refusal | None
    """Raised if the call is differentiated."""


def describe(call: Call, spans: Spans | None) -> KernelCall:
    """The kernel call that would compute `call` if the kernel had every feature."""
    operands, options, parallel = call.operands, call.options, call.context_parallel
    batch, q_length, heads, qk_dim = operands.query.shape
    _, kv_length, kv_heads, v_dim = operands.value.shape
    wanted = KernelCall(
        options=options,
        layout="full",
        aligned=call.aligned,
        limited=call.max_segments is not None or spans is None or on_host(spans.q_length),
        backward=False,
        dtype=operands.query.dtype,
        batch=batch,
        slots=1,
        q_length=q_length,
        kv_length=kv_length,
        heads=heads,
        kv_heads=kv_heads,
        qk_dim=qk_dim,
        v_dim=v_dim,
        bias_dtype=None if operands.bias is None else operands.bias.dtype,
        has_sinks=operands.sinks is not None,
        order=call.order,
        gathers=parallel is not None and parallel.strategy == "all_gather",
    )
    layout = _layout(call, wanted)
    slots = max(1 if spans is None else spans.q_length.shape[1], _FEWEST_SLOTS)
    return replace(wanted, layout=layout, slots=slots if layout == "packed" else 1)


def _layout(call: Call, wanted: KernelCall) -> Literal["packed", "padded", "full"]:
    if call.context_parallel:
        return "packed"
    if call.segments is not None:
        right_padded = isinstance(call.segments, Lengths) and call.segments.starts is None
        return "padded" if right_padded and not wanted.may_see_no_key else "packed"
    if wanted.may_see_no_key and wanted.q_length > wanted.kv_length:
        return "packed"
    # Before 2.16 a two-sided window needs a padding mask.
    return "padded" if wanted.window and not wanted.causal else "full"


def make_plan(call: KernelCall) -> Plan:
    """Raises `UnsupportedError` if not even the forward pass can run."""
    polyfills = []
    for polyfill in POLYFILLS:
        if simpler := polyfill.simplify(call):
            polyfills.append((polyfill, call))
            call = simpler
    if refusal := refusals.find(call):
        raise refusal.error()
    return Plan(tuple(polyfills), call, refusals.find(replace(call, backward=True)))
