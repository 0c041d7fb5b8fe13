"""The sign of a scale that is not positive moves into the query, which is exact.

With a bias, the kernel gives NaN gradients for a scale of 0, and for a negative one in ragged rows.
"""

from te_compat._src.call import Operands, Results
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    return None if call.options.scale > 0 else call.with_options(scale=-call.options.scale or 1.0)


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    sign = -1 if call.options.scale else 0
    return attend(operands._replace(query=operands.query * sign), mask)


POLYFILL = Polyfill("the scale moved into the query", 0, _simplify, _run)
