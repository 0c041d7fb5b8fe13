"""A bound that hides nothing on the open side of a window, which AMD's gate insists on."""

from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    if call.window is None or call.band.causal or call.split:
        return None
    left, right = (max(call.q_length, call.kv_length) if x < 0 else x for x in call.window)
    return call.with_band(left=left, right=right)


POLYFILL = Polyfill("a bound on both sides of the window", 1, _simplify)
