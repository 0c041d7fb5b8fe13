"""A padding mask that hides nothing, which avoids a fault of the unmasked kernel."""

from dataclasses import replace

import jax

from te_compat._src.call import Operands
from te_compat._src.segments.spans import Spans, whole_rows
from te_compat._src.te import capabilities
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.known_faults import UNMASKED_DROPOUT
from te_compat._src.te.polyfills.base import Attend, Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    if not call.has_bias and capabilities.suffers(replace(call, backward=True), UNMASKED_DROPOUT):
        return replace(call, layout="padded")
    return None


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> jax.Array:
    return attend(operands, whole_rows(call.batch, call.q_length, call.kv_length))


POLYFILL = Polyfill("a padding mask", _simplify, _run)
