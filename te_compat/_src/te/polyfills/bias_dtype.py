"""A bias in another dtype than the query's, which is the only one that the kernel takes."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Attend, Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    return (
        replace(call, bias_dtype=call.dtype)
        if call.has_bias and call.bias_dtype != call.dtype
        else None
    )


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> jax.Array:
    assert operands.bias is not None
    # A large negative bias is a mask, and must not overflow to -inf in float16.
    bias, largest = operands.bias.astype(jnp.float32), float(jnp.finfo(call.dtype).max)
    bias = jnp.where(jnp.isinf(bias), bias, jnp.clip(bias, -largest, largest))
    return attend(operands._replace(bias=bias.astype(call.dtype)), spans)


POLYFILL = Polyfill("the bias cast to the query's dtype", _simplify, _run)
