"""From a `Call` to the kernel call that would compute it, if the kernel had every feature."""

import math
from dataclasses import replace
from typing import Literal

from te_compat._src.all_to_all import Exchange
from te_compat._src.call import Call
from te_compat._src.jax_ext import meshes
from te_compat._src.segments.arrays import on_host
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall


def describe(call: Call, spans: Spans | None, exchange: Exchange | None) -> KernelCall:
    """With an `exchange`, the call that each of its ranks makes."""
    operands, parallel = call.operands, call.context_parallel
    batch, q_length, heads, qk_dim = operands.query.shape
    _, kv_length, kv_heads, v_dim = operands.value.shape
    devices, order = math.prod(meshes.automatic_axes(operands.query).values()), call.order
    if exchange:
        heads, kv_heads = exchange.heads // exchange.ranks, exchange.kv_heads // exchange.ranks
        devices, order = max(devices // exchange.ranks, 1), exchange.ring
    is_right_padded = call.segments is None or call.segments.is_right_padded
    starts = () if is_right_padded or spans is None else (spans.q_start, spans.kv_start)
    slots = 1 if spans is None else spans.q_length.shape[1]
    dense = [array for array in (operands.bias, operands.mask) if array is not None]
    wanted = KernelCall(
        options=replace(call.options, returns_max_logit=False),
        layout="full",
        aligned=call.aligned,
        limited=call.max_segments is not None or slots == 1 or not spans or on_host(spans.q_start),
        backward=False,
        dtype=operands.query.dtype,
        batch=batch,
        slots=slots,
        q_length=q_length,
        kv_length=kv_length,
        heads=heads,
        kv_heads=kv_heads,
        qk_dim=qk_dim,
        v_dim=v_dim,
        bias_dtype=None if operands.bias is None else operands.bias.dtype,
        has_mask=operands.mask is not None,
        has_sinks=operands.sinks is not None,
        starts_at_zero=on_host(*starts) and not any(start.any() for start in starts),
        is_quadratic=any(array.shape[2:] == (q_length, kv_length) for array in dense),
        devices=devices,
        order=order,
        gathers=parallel is not None and parallel.strategy == "all_gather",
    )
    return replace(wanted, layout=_layout(wanted, spans is not None, is_right_padded))


def _layout(
    call: KernelCall, has_spans: bool, is_right_padded: bool
) -> Literal["packed", "padded", "full"]:
    if call.order:
        return "packed"
    if has_spans:
        return "padded" if is_right_padded and not call.may_see_no_key else "packed"
    if call.may_see_no_key and call.q_length > call.kv_length:
        return "packed"
    # Before 2.16 a two-sided window needs a padding mask.
    return "padded" if call.window and not call.causal else "full"
