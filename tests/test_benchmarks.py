"""The checks that the benchmarks make pass what is right, and catch what is wrong.

The benchmarks are imported by each test, because they need a newer JAX than the rest.
"""

import itertools
import json

import numpy as np
import pytest

from harness import checks
from te_compat._src import reference

pytestmark = pytest.mark.benchmarks


@pytest.mark.te
@pytest.mark.modelled
def test_a_contender_is_timed_only_if_it_is_right(monkeypatch):
    from benchmarks import contenders, race, reference, workloads

    shape = workloads.Shape(batch=2, length=96, heads=2, kv_heads=1, documents=3, spare_slots=1)
    unsampled = np.setdiff1d(np.arange(shape.length), reference.sample_of(shape))[0]

    def one_token_off(shape):
        attend, ids = contenders.with_limit(shape)
        return lambda *x: attend(*x).at[0, unsampled].add(1), ids

    faulty = {
        "leaks": contenders.unpacked,
        "one token off": one_token_off,
        "absent": lambda _: __import__("no_such_peer"),
    }
    for name, make in faulty.items():
        monkeypatch.setitem(contenders.CONTENDERS, name, contenders.Contender(make))
    race.prepare(shape, ["te_compat", "TE ids", *faulty], [True])
    results = {name: result for (name, _), result in race.measure(shape, rounds=1).items()}
    assert [name for name, result in results.items() if result.ms] == ["te_compat", "TE ids"]
    assert "WRONG" in results["leaks"].excuse and "WRONG" in results["one token off"].excuse
    assert results["absent"].excuse == "not installed"


@pytest.mark.parametrize("window", [None, (5, 0)])
def test_useful_work_counts_the_pairs_that_the_oracle_sees(window):
    from benchmarks import workloads

    shape = workloads.Shape(batch=2, length=50, heads=3, kv_heads=1, documents=4, window=window)
    ids = workloads.pack(shape).ids
    pairs = reference.visibility(ids, is_causal=True, local_window_size=window).sum()
    assert workloads.useful_flops(shape, backward=False) == pairs * 3 * 128 * 4


def test_the_problems_under_load_have_every_choice():
    from benchmarks.repeatability import CHOICES, draw_problems

    problems = draw_problems(24)
    assert len(set(problems)) == 24
    for name, values in CHOICES.items():
        assert {getattr(problem, name) for problem in problems} == set(values)


def test_the_closed_form_under_load_is_the_oracles_output_for_every_feature():
    from benchmarks import repeatability

    for problem in repeatability.draw_problems(len(repeatability.FEATURES)):
        problem = problem._replace(length=40).settled()
        (operands, (ids, mask), d_output), right = repeatability.draw_inputs(problem, True)
        if ids is None:
            ids = tuple(np.ones(operands[name].shape[:2], int) for name in ("query", "key"))
        want, _ = checks.expected(operands, d_output, ids, mask=mask, **problem.options())
        np.testing.assert_allclose(right["output"], want["output"], atol=1e-5)


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.parametrize(
    ("factors", "noticed"),
    [([1], set()), ([1, 1.005], {"output differs"}), ([np.nan], {"wrong"})],
)
def test_load_notices_a_wrong_or_unsteady_output(monkeypatch, factors, noticed):
    from benchmarks import repeatability

    attention, factors = checks.attention, itertools.cycle(factors)

    def scaled(*arguments, **options):
        attend, factor = attention(*arguments, **options), float(next(factors))
        return lambda *x: attend(*x) * factor

    monkeypatch.setattr(checks, "attention", scaled)
    problem = repeatability.Problem(64, 2, 2, 40, "bfloat16", (7, 0), True, "limit", "Packed sinks")
    counts, _ = repeatability.stress([problem], threads=2, replays=2)
    assert counts["replays"] == 8
    assert {name for name in ("wrong", "output differs") if counts[name]} == noticed


@pytest.mark.parametrize(
    ("name", "excess", "is_wrong"),
    [("max_logit", 1, False), ("max_logit", 2, True), ("max_logit", -1, True), ("lse", 1, True)],
)
def test_load_allows_only_the_largest_logit_its_stated_excess(name, excess, is_wrong):
    from benchmarks import repeatability

    array = np.ones((1, 64, 1, 8), np.float32)
    right = dict(output=array, key=array, lse=np.float32([1, -np.inf]), max_logit=np.float32([0]))
    results = right | {name: right[name] + np.float32(excess * np.log(64) / 1024)}
    *_, error = repeatability._judge(results, results, right)
    assert (not error <= checks.ROUNDING["float16"]) == is_wrong


@pytest.mark.parametrize(
    ("ours", "control", "passes"),
    [
        ([1.001, 0.999, 1], [1, 1.02, 1], True),
        ([1.008, 1, 1], [1, 1.02, 1], False),
        ([1.005] * 3, [1, 1.02, 1], False),
        ([np.nan, 1, 1], [1, 1.02, 1], False),
        ([1, 1, 1], [1, 1, 1], False),
    ],
)
def test_convergence_needs_right_runs_near_and_the_control_caught(tmp_path, ours, control, passes):
    from benchmarks import convergence

    runs = dict(dense=[1] * 3, dense_float32=[1] * 3, te_compat=ours, no_boundaries=control)
    for name, losses in runs.items():
        record = dict(name=name, size=[1], data="same", losses=losses)
        (tmp_path / f"{name}.json").write_text(json.dumps(record))
    assert (convergence.main(["compare", str(tmp_path)]) is None) == passes

    (tmp_path / "other.json").write_text(json.dumps(record | {"data": "other"}))
    with pytest.raises(SystemExit, match="differ in data"):
        convergence.main(["compare", str(tmp_path)])
