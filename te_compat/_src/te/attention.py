"""The ``"te"`` implementation: make a plan, then run its polyfills around the kernel."""

import contextlib
import logging
from functools import partial
from typing import NamedTuple

import jax

from te_compat._src import all_to_all
from te_compat._src.all_to_all import Exchange
from te_compat._src.call import Call, Operands, Options, Results
from te_compat._src.segments.spans import Spans
from te_compat._src.te import differentiation, max_logit, refusals
from te_compat._src.te.describe import describe
from te_compat._src.te.plan import Plan, make_plan
from te_compat._src.te.polyfills.base import Attend
from te_compat._src.xla import attention as xla
from te_compat.errors import UnsupportedError

_logger = logging.getLogger("te_compat")


class Prepared(NamedTuple):
    attend: Attend
    """Takes the call's operands and spans."""
    backward_refusal: UnsupportedError | None
    """What differentiating it would raise."""


def prepare(call: Call, spans: Spans | None) -> Prepared:
    """Raises `UnsupportedError` if not even the forward pass can run."""
    refusals.require_installation()
    exchange, plan = _choose(call, spans)
    parallel, route, peak_plan = call.context_parallel, str(plan), None
    if exchange:
        route = f"an all-to-all over {exchange.ranks} ranks around {route}"
    if call.options.returns_max_logit and call.operands.bias is None:
        peak_plan = make_plan(max_logit.sharpened(describe(call, spans, exchange)))
        route += "; one more forward pass finds the largest logit"
    elif call.options.returns_max_logit:
        route += '; a forward pass of "xla" finds the largest logit, because there is a bias'
    options = call.options

    def attend(operands: Operands, spans: Spans | None) -> Results:
        if parallel:
            operands = all_to_all.shard_tokens(operands, parallel)
        results = _run(operands, spans, options, exchange, plan, peak_plan)
        _logger.info('Attention over %s runs on "te": %s.', operands.query.shape, route)
        return results

    return Prepared(attend, plan.backward_refusal and plan.backward_refusal.error())


def _choose(call: Call, spans: Spans | None) -> tuple[Exchange | None, Plan]:
    parallel = call.context_parallel
    if parallel is None or parallel._runs_in_steps:
        return None, make_plan(describe(call, spans, None))
    exchange = all_to_all.plan(parallel, call.operands, may_use_ring=True)
    if exchange.ring:
        with contextlib.suppress(UnsupportedError):  # What a ring cannot take, spare heads can.
            return exchange, make_plan(describe(call, spans, exchange))
        exchange = all_to_all.plan(parallel, call.operands, may_use_ring=False)
    return exchange, make_plan(describe(call, spans, exchange))


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _run(
    operands: Operands,
    spans: Spans | None,
    options: Options,
    exchange: Exchange | None,
    plan: Plan,
    peak_plan: Plan | None,
) -> Results:
    def attend(operands: Operands) -> Results:
        results = _composed(plan)(operands, spans)
        if peak_plan:
            return results._replace(max_logit=max_logit.find(_composed(peak_plan), operands, spans))
        if options.returns_max_logit:  # The kernel would round the bias, and sharpen that error.
            largest = xla.attend_rows(jax.lax.stop_gradient(operands), spans, options).max_logit
            return results._replace(max_logit=largest)
        return results

    return exchange.around(attend, operands) if exchange else attend(operands)


def _composed(plan: Plan) -> Attend:
    attend: Attend = partial(differentiation.attend, plan.route.kernel, plan.backward_refusal)
    for polyfill, call in reversed(plan.route.polyfills):
        attend = partial(polyfill.run, call, attend)
    return attend
