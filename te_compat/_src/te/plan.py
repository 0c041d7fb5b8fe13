"""From the call that is wanted to a `Plan`: the polyfills and the kernel call that compute it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from te_compat._src.te import capabilities, known_faults, obstacles, refusals
from te_compat._src.te.capabilities import Machine
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.obstacles import Obstacle
from te_compat._src.te.polyfills import POLYFILLS
from te_compat._src.te.polyfills.base import Polyfill
from te_compat._src.te.refusals import Refusal
from te_compat._src.te.trials import verdicts
from te_compat._src.te.trials.kinds import kinds_of
from te_compat._src.te.trials.running import NoVerdictError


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
    untried: str = field(default="", compare=False)
    """Why a trial that was due did not run."""

    def __str__(self) -> str:
        text = f"the fused kernel ({self.route.kernel})"
        if names := " and ".join(polyfill.name for polyfill, _ in self.route.polyfills):
            text += f", with {names}, because {self.reason}"
        return f"{text}; its trial was skipped, as {self.untried}" if self.untried else text


def make_plan(call: KernelCall) -> Plan:
    """The cheapest route that can train, else the cheapest for the forward pass alone.

    A route whose kernel fails its trial is left for the next. Raises `UnsupportedError` if none
    is left.
    """
    failures: dict[KernelCall, Obstacle] = {}
    while True:
        plan = _plan_on(capabilities.machine(), call, tuple(failures.items()))
        if not verdicts.are_wanted():
            return plan
        try:
            found = _failures(replace(plan.route.kernel, backward=not plan.backward_refusal))
        except NoVerdictError as error:
            return replace(plan, untried=str(error))
        if not found:
            return plan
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
def _plan_on(
    machine: Machine, call: KernelCall, failures: tuple[tuple[KernelCall, Obstacle], ...]
) -> Plan:
    if refusal := refusals.beyond_the_kernel(call):
        raise refusal.error()
    faults, failed = known_faults.in_this_installation(), dict(failures)
    foreseen = functools.cache(functools.partial(obstacles.find, faults=faults))

    def obstacle_to(call: KernelCall) -> Obstacle | None:
        return foreseen(call) or next(filter(None, map(failed.get, kinds_of(call))), None)

    def search(call: KernelCall) -> Route | list[Obstacle]:
        """The cheapest route, or what stands in the way of each."""
        routes = sorted(_routes(Route((), replace(call, backward=False))), key=lambda x: x.cost)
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
        if any(polyfill.cost for polyfill, _ in route.polyfills):
            failure = next(iter(failed.values()), None)
            obstacle = failure or obstacle_to(call) or obstacle_to(training)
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
