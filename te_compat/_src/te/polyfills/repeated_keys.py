"""A key and value head for each query head, where the kernel cannot share them."""

from dataclasses import replace

import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Attend, Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    return replace(call, kv_heads=call.heads)


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> Results:
    key, value = (jnp.repeat(x, call.heads // call.kv_heads, axis=2) for x in operands[1:3])
    return attend(operands._replace(key=key, value=value), spans)


POLYFILL = Polyfill("repeated key heads", 8, _simplify, _run)
