"""Queries over a cache of keys, however the call is spelled."""

from functools import partial

import jax
import numpy as np
import pytest

from harness import checks, structure
from harness.checks import Shape
from harness.environment import current
from te_compat import ArgumentError, SegmentError, fused_attention
from te_compat._src.xla import blocks
from te_compat.flax import attention_fn

KEYS = 600
IDS = np.int32([np.repeat([0, 1], [37, 563]), np.repeat([3, 0, 5], [290, 2, 308]), [1] * KEYS])
OFFSETS = np.int32([555, 287, 0])
PIECES = "the cache cut into pieces"
CAUSAL = dict(is_causal=True)


def cache(q_length, **changes):
    return Shape(q_length=q_length, kv_length=KEYS, kv_heads=2, **changes)


def thorough(*values, **names):
    return pytest.param(*values, marks=pytest.mark.thorough, **names)


def in_pieces(plans):
    """Before 1.13 the packed kernel keeps no statistics by token."""
    return (PIECES in plans[-1].polyfills) != current.before("1.13")


@pytest.mark.parametrize(
    ("q_length", "options"),
    [
        thorough(1, CAUSAL, id="one"),
        pytest.param(8, dict(CAUSAL, local_window_size=(90, 0), return_residual=True), id="few"),
        thorough(40, CAUSAL, id="chunk"),
        thorough(40, dict(CAUSAL, local_window_size=(90, 0)), id="chunk-window"),
        thorough(8, dict(CAUSAL, local_window_size=(2, 0)), id="few-narrow"),
        thorough(1, dict(local_window_size=(70, 9), return_max_logit=True), id="one-two-sided"),
        thorough(40, dict(local_window_size=(9, 5)), id="chunk-two-sided"),
        thorough(8, {}, id="few-not-causal"),
    ],
)
def test_queries_at_an_offset_get_what_whole_rows_give(
    implementation, plans, record_outcome, q_length, options
):
    operands, d_output = cache(q_length, extras={"sinks": (4,)}).draw()
    checks.checked(implementation, operands, d_output, IDS, dict(query_offset=OFFSETS), **options)
    if options.get("is_causal") and q_length <= 16:
        assert implementation == "xla" or in_pieces(plans)
        record_outcome("decoding")


@pytest.mark.thorough
@pytest.mark.parametrize("q_length", [1, 8, 40])
def test_lengths_cut_queries_and_keys_and_move_no_diagonal(implementation, q_length):
    traced = dict(
        query_offset=np.int32([599, 100, 20]),
        query_seq_lengths=np.int32([1, q_length, q_length]),
        key_value_seq_lengths=np.int32([600, 104, 0]),
    )
    options = dict(CAUSAL, local_window_size=(20, 0))
    checks.checked(implementation, *cache(q_length).draw(), None, traced, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["bidirectional", "branches"])
def test_blocks_and_branches_describe_the_keys(implementation, name):
    rng, documents = np.random.default_rng(0), checks.numbered(IDS)
    runs = {name: structure.random_runs(rng, documents, as_branches=name == "branches")}
    traced = dict(runs, query_offset=OFFSETS)
    checks.checked(implementation, *cache(8).draw(), IDS, traced, **CAUSAL, local_window_size=200)


_KEYS = np.arange(KEYS)
_SEEN = (np.c_[[37, 0, 5]] <= _KEYS) & (np.c_[[556, 288, 5]] > _KEYS)
_TREE = np.tile(_KEYS < 300, (4, 1))
_TREE[:, 300:304] = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]]
_LAST = dict(CAUSAL, causal_alignment="bottom_right")
SPELLINGS = {
    "ids": (1, (np.ones((3, 1), np.int32), _SEEN.astype(np.int32)), {}, _LAST),
    "lengths": (4, None, dict(key_value_seq_lengths=np.int32([556, 288, 2])), _LAST),
    "mask": (1, None, dict(mask=_SEEN[:, None, None]), {}),
    "mask with holes": (1, None, dict(mask=(_SEEN & (_KEYS % 7 > 0))[:, None, None]), {}),
    "tree of guesses": (4, None, dict(mask=_TREE), {}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_takes_the_fast_route(implementation, plans, spelling):
    """A forward pass alone, which "xla" computes in another way."""
    q_length, ids, traced, options = SPELLINGS[spelling]
    shape = cache(q_length)
    operands, d_output = shape.draw()
    options = dict(options, **traced, return_residual=True)
    want, visible = checks.expected(operands, d_output, ids or shape.unpacked_ids(), **options)
    for name in "key", "value":
        operands[name] = checks.with_nan_at(~visible.any(axis=1), operands[name])

    def attend(operands, arrays):
        return checks.attention(implementation, **options | arrays[1])(operands, arrays[0])

    got = jax.jit(checks.both_passes(attend, backward=False))(operands, (ids, traced), d_output)
    checks.assert_right(got, want, visible)
    assert implementation == "xla" or in_pieces(plans)


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_xla_decodes_with_every_option_in_one_pass(monkeypatch, device):
    monkeypatch.setattr(blocks, "on_a_cpu", lambda: device == "cpu")
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    operands, d_output = cache(3, v_dim=24, extras={"sinks": (4,), "bias": (4, 1, KEYS)}).draw()
    options = dict(CAUSAL, logits_soft_cap=2.0, local_window_size=99, query_offset=OFFSETS)
    options |= dict(return_residual=True, return_max_logit=True)
    forward = checks.both_passes(checks.attention("xla", **options), backward=False)
    program = jax.jit(lambda x: forward(x, IDS, None))
    assert "while" not in str(jax.make_jaxpr(program)(operands))
    checks.assert_right(program(operands), *checks.expected(operands, d_output, IDS, **options))


@pytest.mark.te
@pytest.mark.thorough
@pytest.mark.parametrize("window", [None, (90, 0)], ids=str)
def test_an_a100_decodes_on_the_unpacked_kernel(a100, plans, window):
    options = dict(CAUSAL, local_window_size=window)
    checks.checked("te", *cache(1).draw(), None, dict(query_offset=OFFSETS), **options)
    assert plans[-1].kernel.startswith("unpacked")
    assert ("the cache cut down to the window" in plans[-1].polyfills) == bool(window)


@pytest.mark.thorough
@pytest.mark.parametrize("offset", [-1, 6, 2**31 - 1])
def test_a_query_outside_the_keys_makes_a_bad_row(implementation, offset):
    operands, _ = Shape(batch=2, q_length=3, kv_length=8, heads=1).draw()
    attend = partial(fused_attention, **operands, **CAUSAL, implementation=implementation)
    with pytest.raises(SegmentError, match=f"row 1: query_offset={offset} puts its 3 queries"):
        attend(query_offset=[5, offset])
    output = checks.as_float(jax.jit(attend)(query_offset=np.int32([5, offset])))
    assert np.isnan(output[1]).all()
    good = attend(query_offset=5, implementation="xla")
    np.testing.assert_allclose(output[0], checks.as_float(good[0]), atol=0.03)


@pytest.mark.thorough
def test_bad_ids_mark_the_queries_at_real_keys():
    operands, _ = Shape(batch=1, q_length=3, kv_length=8, heads=1).draw()
    attend = partial(fused_attention, **operands, **CAUSAL, query_offset=4, implementation="xla")
    ids = np.int32([[1, 1, 1, 2, 2, 2, 0, 0]])
    output = jax.jit(partial(attend, max_segments_per_seq=1))(segments=ids)
    assert np.isnan(checks.as_float(output)[0, :, 0, 0]).tolist() == [True, True, False]


@pytest.mark.thorough
def test_concrete_ids_may_have_a_hole():
    operands, d_output = Shape(batch=1, q_length=3, kv_length=8, heads=1).draw()
    ids, options = np.int32([[1, 1, 0, 0, 1, 1, 1, 0]]), dict(CAUSAL, query_offset=np.int32(3))
    attend = jax.jit(
        partial(fused_attention, **operands, **CAUSAL, segments=ids, implementation="xla")
    )
    got = {"output": attend(query_offset=3)}
    checks.assert_right(got, *checks.expected(operands, d_output, ids, **options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(query_offset=[[1], [2]]), r"take indices\[:, 0\]"),
        (dict(query_offset=1.0), "must hold integers"),
        (dict(causal_alignment="bottom_right"), "Pass one of them"),
        (dict(segments=(np.ones((2, 1), int), np.ones((2, 8), int))), "not a tuple"),
        (dict(segments=np.ones((2, 1), int)), "ids of the keys"),
        (dict(query_offset=None), "pass its index among the keys as query_offset"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    operands, _ = Shape(batch=2, q_length=1, kv_length=8, heads=1).draw()
    with pytest.raises(ArgumentError, match=message):
        fused_attention(**operands, **dict(CAUSAL, query_offset=3) | changes, implementation="xla")


@pytest.mark.thorough
@pytest.mark.parametrize("spelling", ["offset", "flax"])
def test_with_a_window_xla_computes_no_logits_for_the_rest_of_the_cache(spelling):
    operands, _ = cache(1).draw()
    options = dict(local_window_size=(30, 0), implementation="xla")
    if spelling == "flax":
        attend = partial(attention_fn, mask=(_KEYS <= 99)[None, None, None], **options)
    else:
        attend = partial(fused_attention, query_offset=99, **options)
    program = str(jax.make_jaxpr(attend)(**operands))
    assert "f32[3,4,1,31]" in program and f"f32[3,4,1,{KEYS}]" not in program
