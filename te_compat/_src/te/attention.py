"""The ``"te"`` implementation: find a route, then run its polyfills around the kernel."""

from dataclasses import replace
from functools import partial

import jax

from te_compat._src.call import Call, Operands, Options, Results
from te_compat._src.mask import Mask
from te_compat._src.plan import Bound, Plan
from te_compat._src.te import differentiation, max_logit, refusals
from te_compat._src.te.describe import describe
from te_compat._src.te.parts import Split
from te_compat._src.te.planner import Route, find_route
from te_compat._src.xla import attention as xla


def plan(call: Call, split: Split | None) -> Plan:
    refusals.require_installation()
    wanted = describe(call, split)
    route, sharpened, extra_pass = find_route(wanted), None, ""
    if call.options.returns_max_logit and call.operands.bias is None:
        sharpened = find_route(max_logit.sharpened(wanted))
        extra_pass = "one more forward pass finds the largest logit"
    elif call.options.returns_max_logit:
        extra_pass = 'a forward pass of "xla" finds the largest logit, because there is a bias'
    return Plan(
        attend=Bound(_attend, (call.options, route, sharpened)),
        kernel=str(route.kernel),
        polyfills=tuple(used.polyfill.name for used in route.polyfills),
        reason=route.reason,
        extra_pass=extra_pass,
        untried=route.untried,
        backward_refusal=route.backward_refusal,
        marks_bad_rows=all(x.keeps_output or not x.run for x, _ in route.polyfills),
    )


def _attend(
    options: Options, route: Route, sharpened: Route | None, operands: Operands, mask: Mask
) -> Results:
    results = _follow(route, 0, operands, mask)
    if sharpened:
        largest = max_logit.find(partial(_follow, sharpened, 0), operands, mask)
        return results._replace(max_logit=largest)
    if options.returns_max_logit:  # The kernel would round the bias, and sharpen that error.
        in_plain_jax = xla.attend(options, jax.lax.stop_gradient(operands), mask)
        return results._replace(max_logit=in_plain_jax.max_logit)
    return results


def _follow(route: Route, depth: int, operands: Operands, mask: Mask) -> Results:
    """The route from its polyfill `depth` inwards. Each stage's mask has that stage's band."""
    if depth == len(route.polyfills):
        mask = replace(mask, band=route.kernel.band)
        return differentiation.attend(route.kernel, route.backward_refusal, operands, mask)
    used, inner = route.polyfills[depth], partial(_follow, route, depth + 1)
    if used.polyfill.run is None:
        return inner(operands, mask)
    return used.polyfill.run(used.call, inner, operands, replace(mask, band=used.call.band))
