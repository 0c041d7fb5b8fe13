"""Handing a `Call` to the first implementation that serves it, and running its plan."""

import logging
from dataclasses import replace
from functools import partial

from te_compat._src import plan as plans
from te_compat._src.call import Call, Operands, Results
from te_compat._src.context_parallel import sharding
from te_compat._src.context_parallel.settings import ContextParallel, order_of
from te_compat._src.dispatch import bad_rows, fallback
from te_compat._src.implementations import Choice, Implementation
from te_compat._src.jax_ext.control_flow import if_differentiated
from te_compat._src.mask import Mask
from te_compat._src.plan import Plan
from te_compat.errors import UnsupportedError

_logger = logging.getLogger("te_compat")


def on_first_that_serves(
    choice: Choice,
    call: Call,
    parallel: ContextParallel | None,
    no_kernel: UnsupportedError | None,
    because: str = "",
) -> Results:
    """`no_kernel` says why no kernel can run here, and `because` why earlier names did not."""
    name, implementation, has_next = choice.names[0], choice.first, len(choice.names) > 1
    if choice.is_default and not (implementation.is_kernel or because):
        call, because = fallback.warning_on_a_gpu(call), ", because JAX's default backend is no GPU"

    def on_this(operands: Operands, mask: Mask) -> Results:
        if parallel:
            operands = sharding.shard_tokens(operands, parallel, implementation)
        order = order_of(parallel) if parallel else None
        results = bad_rows.attend_and_mark(plan.attend, plan.marks_bad_rows, order, operands, mask)
        _logger.info(
            'Attention over %s runs on "%s"%s: %s.', operands.query.shape, name, because, plan
        )
        plans.record(plan)
        return results

    def on_next(refusal: UnsupportedError, operands: Operands, mask: Mask) -> Results:
        if choice.is_default:
            fallback.warn(refusal)
        why = f', because "{name}" does not support {refusal.feature}, which needs {refusal.needs}'
        rest, own = (
            choice._replace(names=choice.names[1:]),
            replace(call, operands=operands, mask=mask),
        )
        return on_first_that_serves(rest, own, parallel, no_kernel, why)

    try:
        if no_kernel and implementation.is_kernel:
            raise no_kernel
        plan = _plan(implementation, call, parallel)
        if plan.backward_refusal is None or not has_next:
            return on_this(call.operands, call.mask)
        refusal = plan.backward_refusal.error()
        if not choice.is_default:
            raise refusal
        # By default, a program that needs no gradient keeps the kernel.
        return if_differentiated(on_this, partial(on_next, refusal))(call.operands, call.mask)
    except UnsupportedError as error:
        # By default, a missing or broken installation is an error.
        if not has_next or (choice.is_default and not implementation.is_installed()):
            raise
        return on_next(error, call.operands, call.mask)


def _plan(implementation: Implementation, call: Call, parallel: ContextParallel | None) -> Plan:
    if parallel is None:
        return implementation.plan(call)
    # Imported here, because it uses JAX's internals, which no other call in plain JAX needs.
    from te_compat._src.context_parallel import strategies

    return strategies.plan(implementation, call, parallel)
