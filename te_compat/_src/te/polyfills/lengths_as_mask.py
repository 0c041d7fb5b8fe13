"""Keys that may end before a cache's last query, as a mask over the keys.

Each document then runs on to the key of its last query, so the diagonal lies bottom-right.
"""

from dataclasses import replace

import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.mask import Band, Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    if not (call.band.is_shifted and call.band.causal and call.is_by_key) or call.has_structure:
        return None
    band = Band(call.band.left, 0, bottom_right=True)
    return None if call.split else replace(call, band=band, layout="packed", has_mask=True)


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    spans, offset = mask.spans, mask.query_offset
    assert spans is not None and offset is not None
    real = jnp.asarray(spans.of_keys().covers(call.kv_length))[:, None, None]
    length = offset + spans.q_start + spans.q_length - spans.kv_start
    spans = spans._replace(kv_length=length).only(spans.q_length > 0)
    dense = real if mask.dense is None else real & mask.dense
    return attend(operands, replace(mask, spans=spans, dense=dense))


POLYFILL = Polyfill("the keys' lengths as a mask", 1, _simplify, _run)
