"""Unused keys at the end of each row, until there are as many keys as queries.

With a window or bottom-right alignment, the kernel takes no more queries than keys.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Attend, Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    if call.may_see_no_key and call.q_length > call.kv_length:
        return replace(call, kv_length=call.q_length)
    return None


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> jax.Array:
    widths = (0, 0), (0, call.q_length - call.kv_length), (0, 0), (0, 0)
    key, value = jnp.pad(operands.key, widths), jnp.pad(operands.value, widths)
    return attend(operands._replace(key=key, value=value), spans)


POLYFILL = Polyfill("spare keys", _simplify, _run)
