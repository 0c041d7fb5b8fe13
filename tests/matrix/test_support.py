"""The support page says no more than the modelled sessions and the real kernel's records show."""

import json
from types import SimpleNamespace

import pytest
from packaging.version import Version

from harness.environment import current
from matrix import coverage, support
from matrix.features import CLAIMS, CUDNN, FEATURES, objections
from tests.claims import Witness
from tests.results import Recorder


def as_claimed(release):
    return {case: {"served": claim.on(release)} for case, claim in CLAIMS.items()}


def finish(plugin, outcomes, status=0):
    """Show a plugin one passing test for each outcome, and return the run's exit status."""
    for outcome in outcomes:
        report = SimpleNamespace(when="call", passed=True, user_properties=[outcome])
        plugin.pytest_runtest_logreport(report)
    config = SimpleNamespace(getoption={"markexpr": "te", "--commit": "abc"}.get)
    session = SimpleNamespace(config=config, exitstatus=status)
    plugin.pytest_sessionfinish(session, status)
    return session.exitstatus


@pytest.mark.parametrize(
    ("release", "case", "served", "holds"),
    [
        ("2.9.0", "packed sinks", "polyfilled", True),
        ("2.9.0", "packed sinks", "native", False),
        ("2.10.0", "packed sinks", "native", True),
        ("2.10.0", "packed sinks", "polyfilled", False),
        ("2.10.0", "packed sinks", "forward", False),
        ("2.10.0", "bias", "native", False),
        ("2.10.0", "soft cap", "polyfilled", False),
        ("1.12.0", "sharded ring", "native", False),
        ("1.13.0", "sharded ring", "native", True),
        ("1.13.0", "sharded ring", "refused", False),
    ],
)
def test_a_claim_is_strict_both_ways(release, case, served, holds):
    assert bool(objections(release, CUDNN, [(case, {"served": served})], is_whole=False)) != holds


@pytest.mark.parametrize(
    ("release", "cudnn", "left_out", "status"),
    [
        ("2.10.0", CUDNN, None, 0),
        ("2.10.0", CUDNN, "dropout", 1),
        ("2.11.0", CUDNN, "dropout", 0),  # It runs only the smoke tests.
        ("2.10.0", (9, 19, 0), None, 1),
    ],
)
def test_a_whole_run_must_show_every_claim(monkeypatch, release, cudnn, left_out, status):
    monkeypatch.setattr(current, "release", Version(release))
    monkeypatch.setattr(current, "cudnn", cudnn)
    outcomes = [outcome for outcome in as_claimed(release).items() if outcome[0] != left_out]
    assert finish(Witness(), outcomes) == status


def test_an_untested_release_has_the_claims_of_the_one_that_is_tested_for_it():
    for release, whole in coverage.REPRESENTED_BY.items():
        assert as_claimed(release) == as_claimed(whole), release


def test_each_case_has_one_claim():
    assert len(CLAIMS) == sum(len(feature.cases) for feature in FEATURES)


def test_a_record_is_evidence_only_of_what_passed_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "RECORDS", tmp_path)
    for name, value in dict(cudnn=(9, 19, 0), jax="1", device="H100").items():
        monkeypatch.setattr(current, name, value)
    native, forward = {"served": "native"}, {"served": "forward", "gap": "2.17"}
    others = {"ranks": {"count": 2, "gpus": 1}, "model_agrees": {"right": 7, "wrong": 3}}
    gqa = dict.fromkeys(["packed GQA", "packed MQA, size 128"], native)
    for release, outcomes, status in [
        ("2.9.0", gqa | {"log-sum-exp and largest logit": native} | others, 0),
        ("2.10.0", as_claimed("2.10.0") | others, 1),
        ("2.17.1", gqa | {"log-sum-exp and largest logit": forward, "dropout": native}, 0),
    ]:
        monkeypatch.setattr(current, "release", Version(release))
        finish(Recorder(tmp_path / f"{release}.json"), outcomes.items(), status)
    assert json.loads((tmp_path / "2.9.0.json").read_text())["features"]["packed GQA"] == native
    page = support.render()
    for text in [
        "on 2.9 and 2.17.1, unless",
        "| Grouped key heads | Native from 1.13 | Real kernel |",
        "largest logit | Polyfilled | Real kernel on 2.9 |",
        "native from 2.20 | The model alone |",
        "| Sinks | Native from 2.10 | The model alone |",
        "| Sharded batches and heads | Native | Real kernel on 2.9, with one GPU |",
        "| 2.9 | 9.19.0 | `abc` | `te` | 10 inputs | | 2.10 | 9.19.0 | `abc` | `te` **FAILED** |",
        "| 2.17.1 | 9.19.0 | `abc` | `te` | Not run |",
        "On TE 2.9, groups of 2 real",
    ]:
        assert text in page.replace("\n", " ")


def test_the_limits_that_the_page_states_hold_of_the_records():
    """If this fails, more has run than the page admits: rewrite its sentences."""
    records = support.read_records()
    assert {(record["kernel"], record["backend"]) for record in records} == {("real", "nvidia")}
    assert all("H100" in record["device"] or "H200" in record["device"] for record in records)
    assert all(ranks["gpus"] == 1 for record in records for ranks in record["ranks"])
