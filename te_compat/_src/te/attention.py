"""The ``"te"`` implementation: make a plan, then run its polyfills around the kernel."""

from functools import partial

import jax

from te_compat._src.call import Call, Operands
from te_compat._src.segments.spans import Spans, whole_rows
from te_compat._src.te import differentiation, refusals
from te_compat._src.te.context.sharding import shard_tokens
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.plan import describe, make_plan
from te_compat._src.te.polyfills.base import Attend


def attend(call: Call, spans: Spans | None) -> jax.Array:
    refusals.require_installation()
    wanted, operands = describe(call, spans), call.operands
    if call.context_parallel:
        operands = shard_tokens(operands, call.context_parallel.axis)
    if spans is None and wanted.layout != "full":
        spans = whole_rows(wanted.batch, wanted.q_length, wanted.kv_length)
    return _run(wanted, operands, spans)


@partial(jax.jit, static_argnums=0)
def _run(wanted: KernelCall, operands: Operands, spans: Spans | None) -> jax.Array:
    plan = make_plan(wanted)
    attend: Attend = partial(differentiation.attend, plan.kernel, plan.backward_refusal)
    for polyfill, call in reversed(plan.polyfills):
        attend = partial(polyfill.run, call, attend)
    return attend(operands, spans)
