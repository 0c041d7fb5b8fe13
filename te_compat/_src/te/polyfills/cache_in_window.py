"""A long cache cut down to its window. Only the packed kernel can skip the rest by itself."""

from dataclasses import replace

from te_compat._src import recent_keys
from te_compat._src.call import Operands, Results
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    keys = recent_keys.count(call.band, call.sizes)
    if keys is None or call.split or not call.has_neighbouring_queries:
        return None
    return replace(call, kv_length=keys, layout="packed", starts_at_zero=False)


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    keys = recent_keys.count(call.band, call.sizes)
    assert keys is not None
    return attend(*recent_keys.cut(operands, mask, keys))


POLYFILL = Polyfill(
    "the cache cut down to the window",
    1,
    _simplify,
    _run,
    is_faster=lambda call: True,
    suits=lambda kernel: not kernel.packed,
)
