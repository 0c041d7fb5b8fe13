"""A bias less each query's largest visible entry, in the query's dtype, as the kernel needs it.

A softmax ignores what is added to all of a query's logits. After the subtraction, the entries that
carry weight are near zero, where 16 bits are precise. Without it, rounding would ruin ALiBi's large
values, and -1e9 on all keys of a query would ruin the kernel's statistics.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill, only_where
from te_compat._src.te.sinks import shifted

_EXACT_FROM = 256
"""From this size on, subtracting within the query's dtype rounds no entry that carries weight."""


def _simplify(call: KernelCall) -> KernelCall | None:
    if not call.has_bias or call.bias_is_mask:
        return None
    return replace(
        call,
        bias_dtype=call.dtype,
        bias_is_centred=True,
        has_sinks=False,
        merges_sinks=call.has_sinks,
    )


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    assert operands.bias is not None
    bias = operands.bias.astype(jnp.promote_types(operands.bias.dtype, jnp.float32))
    visible = mask.visibility(call.sizes).pairs
    peak = jax.lax.stop_gradient(jnp.where(visible, bias, -jnp.inf).max(axis=3))
    sees = peak != -jnp.inf
    is_exact = (call.bias_dtype == call.dtype) & (jnp.abs(peak) < _EXACT_FROM)
    peak = jnp.where(sees & ~is_exact, peak, 0)
    bias = jnp.where(visible & sees[..., None], bias - peak[..., None], 0)
    shift = peak.swapaxes(1, 2).astype(jnp.float32)
    sinks = operands.sinks
    if sinks is not None:
        sinks, shift = shifted(sinks.astype(jnp.float32), shift)
    results = attend(operands._replace(bias=bias.astype(call.dtype), sinks=sinks), mask)
    if results.lse is not None:
        results = results._replace(lse=results.lse + shift)
    return only_where(sees.swapaxes(1, 2), results)


POLYFILL = Polyfill("the bias centred and cast to the query's dtype", 0, _simplify, _run)
