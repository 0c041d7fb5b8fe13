"""A traced descriptor as self-attention, so that its rows can be halved.

A descriptor always has two sides. They are nearly always equal, but only the device can tell.
"""

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.jax_ext import control_flow, meshes
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill
from te_compat._src.te.polyfills.halved_rows import HalvedRows
from te_compat._src.xla import attention as xla


def _simplify(call: KernelCall) -> KernelCall | None:
    if not call.band.is_likely_aligned or call.split:
        return None
    return call.with_band(aligned=True, is_likely_aligned=False, bottom_right=False)


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    spans = mask.spans_for(call.sizes)
    differs = (spans.q_start != spans.kv_start) | (spans.q_length != spans.kv_length)
    return jax.lax.cond(
        control_flow.max_over_examples(jnp.asarray(differs & (spans.q_length > 0))),
        lambda *arguments: xla.attend(call.options, *arguments),
        attend,
        *meshes.vary_together((operands, mask)),
    )


POLYFILL = Polyfill(
    'a check that the two sides are equal, and "xla" if they are not',
    15,
    _simplify,
    _run,
    suits=lambda kernel: isinstance(kernel.split, HalvedRows),
)
