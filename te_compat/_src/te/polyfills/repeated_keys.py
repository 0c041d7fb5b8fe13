"""A key and value head for each query head, where the kernel cannot share them."""

from dataclasses import replace

import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    return replace(call, kv_heads=call.heads)


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    group = call.heads // call.kv_heads
    key, value = (jnp.repeat(x, group, axis=2) for x in (operands.key, operands.value))
    return attend(operands._replace(key=key, value=value), mask)


POLYFILL = Polyfill("repeated key heads", 8, _simplify, _run)
