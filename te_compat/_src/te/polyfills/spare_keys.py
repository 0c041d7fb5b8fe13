"""Unused keys at the end of each row, until there are as many keys as queries.

With a window or bottom-right alignment, the kernel takes no more queries than keys.
"""

from dataclasses import replace

from te_compat._src.call import Operands, Results
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill, padded


def _simplify(call: KernelCall) -> KernelCall | None:
    if call.band.may_see_no_key and call.q_length > call.kv_length and not call.split:
        return replace(call, kv_length=call.q_length)
    return None


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    key, value = padded(operands.key, 1, call.q_length), padded(operands.value, 1, call.q_length)
    mask = replace(mask, spans=mask.spans_for(call.sizes))
    return attend(operands._replace(key=key, value=value), mask)


POLYFILL = Polyfill("spare keys", 0, _simplify, _run)
