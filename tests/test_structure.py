"""Bidirectional blocks and branches, against dense attention."""

from functools import partial

import jax
import numpy as np
import pytest

from harness import checks, structure
from harness.checks import Shape
from harness.environment import current
from te_compat import ArgumentError, SegmentError, fused_attention, segment_descriptor
from tests import needs

SHAPE = Shape(kv_heads=2)
WINDOW = dict(local_window_size=(6, 0))
BOTH = "bidirectional", "branches"


def draw(names, shape=SHAPE, seed=0):
    rng = np.random.default_rng(seed)
    ids = checks.random_ids(rng, shape, 3)
    ids[0] = np.repeat([4, 9], [5, shape.q_length - 5])
    draw_runs = partial(structure.random_runs, rng, checks.numbered(ids))
    return ids, {name: draw_runs(as_branches=name == "branches") for name in names}


@pytest.mark.parametrize(
    ("case", "names", "options"),
    [
        pytest.param("blocks", BOTH[:1], {}, marks=pytest.mark.thorough),
        ("blocks with a window", BOTH[:1], WINDOW),
        ("branches", BOTH[1:], {}),
        pytest.param("branches with a window", BOTH, WINDOW, marks=pytest.mark.thorough),
    ],
    ids=lambda value: value.replace(" ", "-") if isinstance(value, str) else "",
)
def test_both_passes_are_right(implementation, plans, record_outcome, case, names, options):
    ids, runs = draw(names)
    options = dict(options, is_causal=True, max_segments_per_seq=3)
    checks.checked(implementation, *SHAPE.draw(), ids, runs, **options)
    if implementation == "te":
        in_parts = not current.before("2.1" if "window" in case else "1.13") and names != BOTH
        assert ("as parts" in str(plans[-1])) == in_parts
    record_outcome(case)


@pytest.mark.thorough
def test_they_work_together_and_with_the_other_arguments(implementation):
    shape = Shape(kv_heads=2, extras={"sinks": (4,), "bias": (4, 1, 136)})
    ids, runs = draw(BOTH, seed=1)
    lengths = np.int32([100, 136, 77])
    options = dict(query_seq_lengths=lengths, key_value_seq_lengths=lengths, return_residual=True)
    checks.checked(implementation, *shape.draw(), ids, {}, is_causal=True, **runs, **options)


@pytest.mark.thorough
def test_xla_skips_the_tiles_of_other_branches_and_stays_right():
    shape = Shape(batch=1, q_length=1400, heads=1, qk_dim=8, dtype="float32")
    branches = np.repeat([0, 1, 2, 3], [250, 600, 20, 530])[None]
    checks.checked("xla", *shape.draw(), None, dict(branches=branches), is_causal=True)


def seen_by_each_query(segments, **options):
    """As digits, read from the output over values that name their token."""
    length = len(segments if segments is not None else next(iter(options.values())))
    zeros, names = np.zeros((length, 1, 8), np.float32), np.eye(length, dtype=np.float32)[:, None]
    output = fused_attention(zeros, zeros, names, segments, implementation="xla", **options)
    return ["".join(map(str, np.flatnonzero(row))) for row in output[:, 0]]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("segments", "options", "seen"),
    [
        (None, dict(bidirectional=[0, 1, 1, 2, 2]), "0 012 012 01234 01234"),
        ([1, 1, 2, 2, 0], dict(bidirectional=[True] * 5), "01 01 23 23 "),
        (None, dict(bidirectional=[0, 5, 5, 5, 0], local_window_size=1), "0 0123 123 123 34"),
        (None, dict(branches=[0, 0, 1, 2, 1]), "0 01 012 013 014"),
        (None, dict(branches=[0, 0, 1, 2, 2], local_window_size=1), "0 01 12 13 34"),
        ([1, 1, 2, 2, 0], dict(branches=[3, 4, 0, 4, 0]), "0 1 2 23 "),
        (None, dict(branches=[0, 1, 1, 2, 2], bidirectional=[1] * 5), "0 012 012 034 034"),
        ([1, 1, 0, 1, 1], dict(branches=[0, 1, 0, 1, 2]), "0 01  013 04"),
    ],
)
def test_the_rules_by_example(segments, options, seen):
    assert seen_by_each_query(segments, **options, is_causal=True) == seen.split(" ")


@pytest.mark.thorough
def test_a_zero_after_a_branch_makes_a_bad_row(implementation):
    (operands, _), ids = (
        Shape(batch=2, q_length=8, heads=1).draw(),
        np.int32([[1] * 6 + [0] * 2] * 2),
    )
    branches = np.int32([[0, 1, 1, 0, 2, 2, 0, 0], [0, 1, 1, 2, 2, 2, 0, 0]])
    attend = partial(fused_attention, **operands, is_causal=True, implementation=implementation)
    with pytest.raises(SegmentError, match="row 0: branches is 0 at token 3"):
        attend(segments=ids, branches=branches)
    output = checks.as_float(jax.jit(attend)(segments=ids, branches=branches))
    assert np.isnan(output[0, :6]).all() and not output[0, 6:].any()
    alone = attend(segments=ids, branches=branches[[1, 1]], implementation="xla")
    np.testing.assert_allclose(output[1], checks.as_float(alone[1]), atol=0.03)


@pytest.mark.thorough
def test_tokens_past_the_lengths_make_no_bad_row():
    options = dict(branches=[0, 1, 2, 0, 0], is_causal=True)
    assert seen_by_each_query(None, **options, query_seq_lengths=[3])[2:] == ["02", "", ""]
    assert seen_by_each_query(None, **options, key_value_seq_lengths=[3])[2] == "02"


@pytest.mark.thorough
def test_the_debug_mode_names_the_cause(monkeypatch, capsys):
    monkeypatch.setenv("TE_COMPAT_DEBUG", "1")
    operands, _ = Shape(batch=2, q_length=3, heads=1).draw()
    attend = partial(fused_attention, **operands, is_causal=True, implementation="xla")
    jax.jit(attend)(branches=np.int32([[0, 1, 2], [0, 1, 0]])).block_until_ready()
    jax.effects_barrier()
    assert "row 1: branches is 0 at token 2" in capsys.readouterr().err


@pytest.mark.te
@pytest.mark.thorough
@needs.descriptor
def test_a_traced_descriptor_counts_as_self_attention(plans):
    (operands, d_output), (ids, runs) = SHAPE.draw(), draw(BOTH[:1])
    options = dict(runs, is_causal=True, max_segments_per_seq=3)
    described = operands, segment_descriptor(ids), d_output
    got = checks.prepared("te", *described, **options)(*described)
    checks.assert_right(got, *checks.expected(operands, d_output, ids, **options))
    assert "as parts" in str(plans[-1])


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(is_causal=False), "needs causal attention"),
        (dict(runs=np.zeros((2, 7), int)), r"one value for each key, shape \(2, 8\)"),
        (dict(runs=True), "pass is_causal=False"),
        (dict(runs=np.zeros((2, 8))), "integers or bools"),
        (dict(query=np.zeros((2, 3, 1, 8), np.float32)), "pass query_offset"),
        (dict(causal_alignment="bottom_right", query_seq_lengths=[3, 4]), "Leave it out"),
    ],
)
def test_bad_arguments_are_named(name, changes, message):
    x = np.zeros((2, 8, 1, 8), np.float32)
    given = dict(query=x, key=x, value=x, is_causal=True, runs=np.zeros((2, 8), int)) | changes
    given[name] = given.pop("runs")
    with pytest.raises(ArgumentError, match=f"{name}.*{message}"):
        fused_attention(**given, implementation="xla")
