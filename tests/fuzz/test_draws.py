"""A few seeded draws. `nox -s fuzz` makes as many as it is given time for."""

import pytest

from harness.environment import current
from tests import needs
from tests.fuzz import draws
from tests.fuzz.verdicts import REFUSED, verdict

SEEDS = [pytest.param(seed, marks=[pytest.mark.thorough] * (seed >= 3)) for seed in range(10)]


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("te", marks=[pytest.mark.te, needs.backward])]
)
def test_a_draw_is_right(implementation, seed):
    # Rings are tested elsewhere, and what they refuse would prove nothing here.
    fixed = dict(
        strategy=[None, "all_to_all"][seed % 2], mesh=[None, "auto", "shard_map"][seed % 3]
    )
    if current.backend == "rocm":
        fixed["gpu"] = "as it is"
    assert verdict(draws.draw(seed, implementation=implementation, **fixed)) is None


@needs.explicit_axes
def test_remat_around_context_parallelism_under_explicit_axes():
    assert verdict(dict(transform="remat", mesh="explicit", strategy="all_to_all")) is None


def test_only_a_stated_limit_counts_as_a_refusal():
    masked = dict(entry="layer", mask="b1qk", traced=True, strategy="ring")
    assert verdict(masked) == REFUSED


def test_shrinking_keeps_just_what_the_failure_needs():
    chosen = draws.draw(0, sinks=True, ranks=8)
    fails = {"sinks": True, "ranks": 8}
    assert draws.shrink(chosen, lambda x: fails.items() <= x.items()) == fails
