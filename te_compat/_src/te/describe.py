"""From a `Call` to the kernel call that would compute it, if the kernel had every feature."""

from dataclasses import replace
from typing import Literal

from te_compat._src.call import Call
from te_compat._src.segments.arrays import on_host
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.parts import Split


def describe(call: Call, split: Split | None) -> KernelCall:
    operands, mask, spans = call.operands, call.mask, call.mask.spans
    batch, q_length, heads, qk_dim = operands.query.shape
    _, kv_length, kv_heads, v_dim = operands.value.shape
    starts = () if mask.is_right_padded or spans is None else (spans.q_start, spans.kv_start)
    dense = [array for array in (operands.bias, mask.dense) if array is not None]
    blocks, branches = mask.structure
    is_many = q_length > 1 and not operands.sizes.is_decoding
    return KernelCall(
        options=replace(call.options, returns_max_logit=False),
        band=mask.band,
        layout="packed" if split else _layout(call),
        has_limit=mask.has_limit,
        backward=False,
        dtype=operands.query.dtype,
        batch=batch,
        slots=1 if spans is None else spans.slots,
        q_length=q_length,
        kv_length=kv_length,
        heads=heads,
        kv_heads=kv_heads,
        qk_dim=qk_dim,
        v_dim=v_dim,
        bias_dtype=None if operands.bias is None else operands.bias.dtype,
        has_mask=mask.dense is not None,
        has_sinks=operands.sinks is not None,
        starts_at_zero=on_host(*starts) and not any(start.any() for start in starts),
        is_quadratic=any(array.shape[2:] == (q_length, kv_length) for array in dense),
        is_by_key=is_many and all(array.shape[2] == 1 for array in dense),
        is_by_head=any(array.shape[1] > 1 for array in dense),
        block_slots=0 if blocks is None else blocks.start.shape[1],
        branch_slots=0 if branches is None else branches.start.shape[1],
        has_neighbouring_queries=mask.has_neighbouring_queries,
        devices=call.devices,
        split=split,
    )


def _layout(call: Call) -> Literal["packed", "padded", "full"]:
    mask, band, sizes = call.mask, call.mask.band, call.operands.sizes
    if mask.spans is not None:
        return "padded" if mask.is_right_padded and not band.may_see_no_key else "packed"
    if band.may_see_no_key and sizes.q_length > sizes.kv_length:
        return "packed"
    # Before 2.16 a two-sided window needs a padding mask.
    return "padded" if band.has_window and not band.causal else "full"
