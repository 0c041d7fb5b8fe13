"""Rows padded to a multiple of 128 tokens, for lengths that the kernel refuses or gets wrong."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.segments.spans import Spans, whole_rows
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Attend, Polyfill, padded

_TILE = 128


def _lengths(call: KernelCall) -> tuple[int, int]:
    return call.q_length + -call.q_length % _TILE, call.kv_length + -call.kv_length % _TILE


def _simplify(call: KernelCall) -> KernelCall | None:
    # The spare keys must be hidden by the spans or by a bias. A bias cannot move a diagonal.
    can_hide = call.layout != "full" or (call.has_bias and not call.may_see_no_key)
    if call.order or not can_hide:
        return None
    q_length, kv_length = _lengths(call)
    return replace(call, q_length=q_length, kv_length=kv_length)


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> Results:
    q_length, kv_length = _lengths(call)
    query, key, value = map(padded, operands[:3], (1, 1, 1), (q_length, kv_length, kv_length))
    bias = operands.bias
    if bias is not None:
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], call.q_length, call.kv_length))
        bias = padded(padded(bias, 3, kv_length, -jnp.inf), 2, q_length)
    else:
        spans = spans or whole_rows(call.batch, call.q_length, call.kv_length)
    results = attend(operands._replace(query=query, key=key, value=value, bias=bias), spans)
    return jax.tree.map(lambda array: array[:, : call.q_length], results)


POLYFILL = Polyfill("rows padded to a multiple of 128", 6, _simplify, _run)
