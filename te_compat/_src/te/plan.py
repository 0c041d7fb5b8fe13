"""From the call that is wanted to a `Plan`: the polyfills and the kernel call that compute it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from te_compat._src.te import capabilities, known_faults, obstacles, refusals
from te_compat._src.te.capabilities import Machine
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills import POLYFILLS
from te_compat._src.te.polyfills.base import Polyfill
from te_compat._src.te.refusals import Refusal


class Route(NamedTuple):
    polyfills: tuple[tuple[Polyfill, KernelCall], ...]
    """From the outermost in, each with the call that it computes."""
    kernel: KernelCall
    cost: float = 0


@dataclass(frozen=True)
class Plan:
    route: Route
    backward_refusal: Refusal | None
    """Raised if the call is differentiated."""
    reason: str
    """Why the kernel does not take the call as it is. Empty if it does."""

    def __str__(self) -> str:
        kernel = f"the fused kernel ({self.route.kernel})"
        names = " and ".join(polyfill.name for polyfill, _ in self.route.polyfills)
        return f"{kernel}, with {names}, because {self.reason}" if names else kernel


def make_plan(call: KernelCall) -> Plan:
    """The cheapest route that can train, else the cheapest for the forward pass alone.

    Raises `UnsupportedError` if not even that can run.
    """
    return _plan_on(capabilities.machine(), call)


@functools.lru_cache(maxsize=256)
def _plan_on(machine: Machine, call: KernelCall) -> Plan:
    if refusal := refusals.beyond_the_kernel(call):
        raise refusal.error()
    faults = known_faults.in_this_installation()
    obstacle_to = functools.cache(functools.partial(obstacles.find, faults=faults))

    def cheapest(call: KernelCall) -> Route | None:
        routes = sorted(_routes(Route((), replace(call, backward=False))), key=lambda x: x.cost)
        passes = (False, True) if call.backward else (False,)
        for route in routes:
            if not any(obstacle_to(replace(route.kernel, backward=x)) for x in passes):
                return route
        return None

    def explain(call: KernelCall) -> Refusal:
        return refusals.explain(call, lambda simpler: cheapest(simpler) is not None)

    with refusals.explaining(call):
        training = replace(call, backward=True)
        route, backward_refusal = cheapest(training), None
        if route is None:
            if (route := cheapest(call)) is None:
                raise explain(call).error()
            backward_refusal = explain(training)
        reason = ""
        if any(polyfill.cost for polyfill, _ in route.polyfills):
            obstacle = obstacle_to(call) or obstacle_to(training)
            reason = obstacle.reason if obstacle else "that is faster or more exact"
        elif route.polyfills:
            reason = "the kernel would get the call wrong as it is"
    return Plan(route, backward_refusal, reason)


def _routes(route: Route, index: int = 0) -> Iterator[Route]:
    """`route`, continued with each choice of the polyfills from `index` on."""
    if index == len(POLYFILLS):
        yield route
        return
    polyfill, call = POLYFILLS[index], route.kernel
    simpler = polyfill.simplify(call)
    if simpler is None or simpler == call:
        yield from _routes(route, index + 1)
        return
    if polyfill.cost:
        yield from _routes(route, index + 1)
    cost = route.cost + (-1 if polyfill.is_faster(call) else polyfill.cost)
    yield from _routes(Route((*route.polyfills, (polyfill, call)), simpler, cost), index + 1)
