"""Rows padded to a multiple of 128 tokens, for lengths that the kernel refuses or gets wrong."""

from dataclasses import replace

import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill, padded, whole_tiles


def _lengths(call: KernelCall) -> tuple[int, int]:
    return whole_tiles(call.q_length), whole_tiles(call.kv_length)


def _simplify(call: KernelCall) -> KernelCall | None:
    # The spare keys must be hidden by the spans or by a bias. A bias cannot move a diagonal.
    can_hide = call.layout != "full" or (call.has_bias and not call.band.may_see_no_key)
    if call.split or not can_hide:
        return None
    q_length, kv_length = _lengths(call)
    return replace(call, q_length=q_length, kv_length=kv_length)


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    q_length, kv_length = _lengths(call)
    qkv = map(padded, operands.qkv, (1, 1, 1), (q_length, kv_length, kv_length))
    bias = operands.bias
    if bias is not None:
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], call.q_length, call.kv_length))
        bias = padded(padded(bias, 3, kv_length, -jnp.inf), 2, q_length)
    else:
        mask = replace(mask, spans=mask.spans_for(call.sizes))
    sinks = operands.sinks
    if sinks is not None and sinks.ndim > 1:
        sinks = padded(sinks, 1, q_length)
    results = attend(operands.with_qkv(qkv)._replace(bias=bias, sinks=sinks), mask)
    return results.by_token(lambda array: array[:, : call.q_length])


POLYFILL = Polyfill("rows padded to a multiple of 128", 6, _simplify, _run)
