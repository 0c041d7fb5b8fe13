"""The largest logit, from one more forward pass with a far larger scale.

The log-sum-exp of sharpened logits exceeds their maximum by at most the logarithm of the number of
keys. Dividing by the factor shrinks that to 0.01 for 32,768 keys, and it is reached only by ties.
"""

from dataclasses import replace

import jax

from te_compat._src.call import Operands
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall

_FACTOR = 1024


def sharpened(call: KernelCall) -> KernelCall:
    scale = call.options.scale * _FACTOR
    plain = replace(call, has_sinks=False)
    return plain.with_options(scale=scale, dropout_rate=0.0, returns_lse=True)


def find(attend_sharpened: Attend, operands: Operands, mask: Mask) -> jax.Array:
    operands = jax.lax.stop_gradient(operands._replace(sinks=None, seed=None))
    lse = attend_sharpened(operands, replace(mask, bad_tokens=None)).lse
    assert lse is not None
    return lse.max(axis=(0, 1)) / _FACTOR
