"""Operands that were cut out of one array, handed to the kernel as that array again.

XLA sees that stacking undoes the cuts, so neither they nor their gradients are copied. A condition
between the two would hide that, and every layout but the full one may have one.
"""

from dataclasses import replace

from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    count = call.options.stacked
    are_alike = count < 3 or (call.q_length, call.heads) == (call.kv_length, call.kv_heads)
    fits = call.layout == "full" and call.qk_dim == call.v_dim and are_alike
    # It must not tip the choice towards a dense mask.
    is_wanted = count and not (call.split or call.bias_is_mask)
    return replace(call, stacked=count) if is_wanted and fits else None


POLYFILL = Polyfill("the operands as one array", 1, _simplify, is_faster=lambda _: True)
