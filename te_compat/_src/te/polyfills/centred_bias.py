"""A bias in another dtype than the query's, which is the only one that the kernel takes.

Rounding ALiBi's large values would ruin it. A softmax ignores what is added to all of a query's
logits, so we subtract each query's largest visible bias first. The entries that carry weight are
then near zero, where 16 bits are precise.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Attend, Polyfill, only_where, visibility


def _simplify(call: KernelCall) -> KernelCall | None:
    # This also finds the queries that a bias leaves without keys, whose log-sum-exp is undefined.
    reads_lse = call.options.returns_lse and not call.bias_is_mask
    if not call.has_bias or (call.bias_dtype == call.dtype and not reads_lse):
        return None
    return replace(call, bias_dtype=call.dtype, has_sinks=False, merges_sinks=call.has_sinks)


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> Results:
    assert operands.bias is not None
    bias = operands.bias.astype(jnp.promote_types(operands.bias.dtype, jnp.float32))
    visible, _ = visibility(call, None)
    peak = jax.lax.stop_gradient(jnp.where(visible, bias, -jnp.inf).max(axis=3))
    sees = peak != -jnp.inf
    # A bias in the query's dtype is exact as it is, and subtracting would round it.
    peak = jnp.where(sees & (call.bias_dtype != call.dtype), peak, 0)
    bias = jnp.where(visible & sees[..., None], bias - peak[..., None], 0)
    shift = peak.swapaxes(1, 2).astype(jnp.float32)
    sinks = None if operands.sinks is None else operands.sinks - shift
    results = attend(operands._replace(bias=bias.astype(call.dtype), sinks=sinks), spans)
    if results.lse is not None:
        results = results._replace(lse=results.lse + shift)
    return only_where(sees.swapaxes(1, 2), results)


POLYFILL = Polyfill("the bias centred and cast to the query's dtype", 0, _simplify, _run)
