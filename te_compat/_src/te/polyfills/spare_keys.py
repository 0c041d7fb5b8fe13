"""Unused keys at the end of each row, until there are as many keys as queries.

With a window or bottom-right alignment, the kernel takes no more queries than keys.
"""

from dataclasses import replace

from te_compat._src.call import Operands, Results
from te_compat._src.segments.spans import Spans, whole_rows
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Attend, Polyfill, padded


def _simplify(call: KernelCall) -> KernelCall | None:
    if call.may_see_no_key and call.q_length > call.kv_length and not call.order:
        return replace(call, kv_length=call.q_length)
    return None


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> Results:
    key, value = padded(operands.key, 1, call.q_length), padded(operands.value, 1, call.q_length)
    spans = spans or whole_rows(call.batch, call.q_length, call.kv_length)
    return attend(operands._replace(key=key, value=value), spans)


POLYFILL = Polyfill("spare keys", 0, _simplify, _run)
