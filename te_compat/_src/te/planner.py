"""From the call that is wanted to a `Route`: the polyfills and the kernel call that compute it."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from te_compat._src.plan import Refusal
from te_compat._src.te import capabilities, known_faults, obstacles, refusals
from te_compat._src.te.capabilities import Machine
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.obstacles import Obstacle
from te_compat._src.te.polyfills import POLYFILLS
from te_compat._src.te.polyfills.base import Polyfill
from te_compat._src.te.trials import verdicts
from te_compat._src.te.trials.kinds import kinds_of
from te_compat._src.te.trials.running import NoVerdictError


class Used(NamedTuple):
    polyfill: Polyfill
    call: KernelCall
    """What it computes."""


class Route(NamedTuple):
    polyfills: tuple[Used, ...]
    """From the outermost in."""
    kernel: KernelCall
    cost: float = 0
    backward_refusal: Refusal | None = None
    """This field and those after it are as in `Plan`."""
    reason: str = ""
    untried: str = ""


def find_route(call: KernelCall) -> Route:
    """The cheapest route that can train, else the cheapest for the forward pass alone.

    A route whose kernel fails its trial is left for the next. Raises `UnsupportedError` if none
    is left.
    """
    failures: dict[KernelCall, Obstacle] = {}
    while True:
        route = _route_on(capabilities.machine(), call, tuple(failures.items()))
        if not verdicts.are_wanted():
            return route
        try:
            found = _failures(replace(route.kernel, backward=not route.backward_refusal))
        except NoVerdictError as error:
            return route._replace(untried=str(error))
        if not found:
            return route
        for kind, wrong in found.items():
            failures[kind] = Obstacle(f"the kernel failed a trial: {wrong}", failed=True)


def _failures(kernel: KernelCall) -> dict[KernelCall, str]:
    """What was wrong, by kind. A wrong forward pass rules the kind out for inference too."""
    for kind in kinds_of(kernel):
        verdict = verdicts.of(kind)
        if verdict.forward:
            return dict.fromkeys([kind, *kinds_of(replace(kind, backward=False))], verdict.forward)
        if verdict.backward:
            return {kind: verdict.backward}
    return {}


@functools.lru_cache(maxsize=256)
def _route_on(
    machine: Machine, call: KernelCall, failures: tuple[tuple[KernelCall, Obstacle], ...]
) -> Route:
    if refusal := refusals.beyond_the_kernel(call):
        raise refusal.error()
    faults, failed = known_faults.in_this_installation(), dict(failures)
    foreseen = functools.cache(functools.partial(obstacles.find, faults=faults))

    def obstacle_to(call: KernelCall) -> Obstacle | None:
        return foreseen(call) or next(filter(None, map(failed.get, kinds_of(call))), None)

    def search(call: KernelCall) -> Route | list[Obstacle]:
        """The cheapest route, or what stands in the way of each."""
        polyfills = (*(call.split.polyfills if call.split else ()), *POLYFILLS)
        plain = Route((), replace(call, backward=False))
        routes = sorted(filter(_pays, _routes(plain, polyfills)), key=lambda route: route.cost)
        passes, met = (False, True) if call.backward else (False,), []
        for route in routes:
            found = (obstacle_to(replace(route.kernel, backward=x)) for x in passes)
            if (obstacle := next(filter(None, found), None)) is None:
                return route
            met.append(obstacle)
        return met

    def explain(call: KernelCall, met: list[Obstacle]) -> Refusal:
        return refusals.explain(call, met, lambda simpler: isinstance(search(simpler), Route))

    with refusals.explaining(call):
        training = replace(call, backward=True)
        route, backward_refusal = search(training), None
        if not isinstance(route, Route):
            met, route = route, search(call)
            if not isinstance(route, Route):
                raise explain(call, route).error()
            backward_refusal = explain(training, met)
        reason = ""
        if any(used.polyfill.cost for used in route.polyfills):
            failure = next(iter(failed.values()), None)
            obstacle = failure or obstacle_to(call) or obstacle_to(training)
            reason = obstacle.reason if obstacle else "that is faster or more exact"
        elif route.polyfills:
            reason = "the kernel would get the call wrong as it is"
    return route._replace(backward_refusal=backward_refusal, reason=reason)


def _pays(route: Route) -> bool:
    return all(used.polyfill.suits(route.kernel) for used in route.polyfills)


def _routes(route: Route, polyfills: tuple[Polyfill, ...]) -> Iterator[Route]:
    """`route`, continued with each choice of these polyfills."""
    if not polyfills:
        yield route
        return
    polyfill, others, call = polyfills[0], polyfills[1:], route.kernel
    simpler = polyfill.simplify(call)
    if simpler is None or simpler == call:
        yield from _routes(route, others)
        return
    if polyfill.cost:
        yield from _routes(route, others)
    cost = route.cost + (-1 if polyfill.is_faster(call) else polyfill.cost)
    yield from _routes(Route((*route.polyfills, Used(polyfill, call)), simpler, cost), others)
