"""A padding mask that hides nothing, which avoids the faults of the unmasked kernel."""

from dataclasses import replace

from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    return replace(call, layout="padded") if call.layout == "full" and not call.has_bias else None


POLYFILL = Polyfill("a padding mask", 1, _simplify)
