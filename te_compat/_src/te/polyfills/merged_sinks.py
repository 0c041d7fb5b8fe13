"""Sinks that the kernel knows nothing of, merged into its output through the log-sum-exp.

The backward kernel must be given the merged results, so `differentiation` does the merging.
"""

from dataclasses import replace

from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    return replace(call, has_sinks=False, merges_sinks=True) if call.has_sinks else None


POLYFILL = Polyfill("sinks merged in through the log-sum-exp", 2, _simplify)
