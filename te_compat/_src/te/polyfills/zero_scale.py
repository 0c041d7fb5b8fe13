"""A scale of 0 moves into the query, because the kernel divides a bias's gradient by the scale."""

from te_compat._src.call import Operands, Results
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Attend, Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    return call.with_options(scale=1.0) if call.options.scale == 0 else None


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> Results:
    return attend(operands._replace(query=operands.query * 0), spans)


POLYFILL = Polyfill("the scale moved into the query", 0, _simplify, _run)
