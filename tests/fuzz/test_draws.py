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


_SHARDED = dict(segments="ids", traced=True, sharded="batch and heads", heads=(4, 2), sinks=True)
_CAUSAL = dict(_SHARDED, is_causal=True)
MIXES = {
    "runs": dict(_SHARDED, structure="bidirectional branches", mesh="auto", strategy="ring"),
    "runs, dropout": dict(structure="bidirectional", window=(9, 0), dropout=0.3, transform="remat"),
    "cache": dict(_CAUSAL, queries_in_a_cache=6, mesh="shard_map", mask="b11k", transform="vmap"),
    "key bias": dict(_CAUSAL, bias="1h1k", bias_values="huge", mesh="auto", strategy="all_to_all"),
    "halved": dict(_CAUSAL, gpu="sm80", q_length=288, limit=6, mesh="shard_map", transform="remat"),
}


@pytest.mark.te
@pytest.mark.nvidia
@pytest.mark.thorough
@needs.backward
@pytest.mark.parametrize("mix", MIXES)
def test_the_routes_in_linear_memory_take_sharding_and_transformations(plans, mix):
    assert verdict(dict(MIXES[mix], implementation="te")) is None
    is_dense = any("mask as the bias" in str(plan) for plan in plans)
    assert not is_dense or current.before("2.20" if "dropout" in mix else "2.1")


@needs.explicit_axes
def test_blocks_may_be_sharded_by_token_over_an_explicit_axis():
    assert (
        verdict(dict(traced=True, mesh="explicit", sharded="tokens", structure="bidirectional"))
        is None
    )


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
