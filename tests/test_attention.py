"""What `fused_attention` makes of segments: odd ids, bad rows, descriptors and no limit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks, raw_te
from harness.checks import Shape
from harness.environment import current
from te_compat import ArgumentError, SegmentError, fused_attention, segment_descriptor
from te_compat._src import reference
from te_compat._src.descriptor import _Descriptor
from te_compat._src.te import shard
from tests import cases

SMALL = Shape(batch=2, q_length=8)
OPERANDS, D_OUTPUT = SMALL.draw()
IDS = cases.CASES[0].ids


@functools.cache
def traced(implementation, limit=3, pad_id=None):
    options = dict(max_segments_per_seq=limit, pad_id=pad_id, is_causal=True)
    run = checks.prepared(implementation, OPERANDS, IDS, D_OUTPUT, **options)
    return lambda ids, operands=OPERANDS: run(operands, ids, D_OUTPUT)


def eager(implementation, segments, **options):
    attend = checks.attention(implementation, is_causal=True, **options)
    passes = checks.both_passes(attend, checks.has_backward(implementation))
    return passes(jax.tree.map(jnp.asarray, OPERANDS), segments, jnp.asarray(D_OUTPUT))


def right_for(ids):
    return checks.expected(OPERANDS, D_OUTPUT, ids, is_causal=True)


def marked_tokens(got):
    """The [row, token] of each output that is NaN throughout."""
    output = checks.as_float(got["output"])
    assert (np.isnan(output).all(axis=(2, 3)) == np.isnan(output).any(axis=(2, 3))).all()
    return np.argwhere(np.isnan(output).all(axis=(2, 3))).tolist()


def may_be_real(case):
    """Where a row is bad because of its zeros, they may be a document."""
    return np.flatnonzero(case.ids[0] >= (0 if " 0" in case.cause else 1))


@pytest.mark.parametrize("case", cases.GOOD, ids=cases.named)
def test_case_is_right_traced_and_concrete(implementation, case):
    want = right_for(case.numbered)
    checks.assert_right(traced(implementation, case.limit, case.pad_id)(case.ids), *want)
    checks.assert_right(eager(implementation, case.ids, **case.options), *want)


@pytest.mark.parametrize("case", cases.BAD, ids=cases.named)
@pytest.mark.parametrize("row", [0, 1])
def test_bad_row_raises_or_is_marked_and_spares_the_other(implementation, case, row):
    ids, numbered = np.roll(case.ids, row, axis=0), np.roll(case.numbered, row, axis=0)
    with pytest.raises(SegmentError, match=f"row {row}: {case.cause}"):
        eager(implementation, ids, **case.options)
    got = traced(implementation)(ids)
    assert marked_tokens(got) == [[row, token] for token in may_be_real(case)]
    checks.assert_right(got, *right_for(numbered), rows=[1 - row])


@pytest.mark.te
@pytest.mark.thorough
def test_a_large_output_is_marked_like_a_small_one(monkeypatch):
    monkeypatch.setattr(shard, "_SMALL_OUTPUT", 0)
    options = dict(max_segments_per_seq=2, is_causal=True)
    good, bad = [1, 1, 1, 2, 2, 2, 0, 0], [1, 1, 2, 2, 3, 3, 0, 0]
    ids = np.int32([good, good])
    run = checks.prepared("te", OPERANDS, ids, D_OUTPUT, **options)
    checks.assert_right(run(OPERANDS, ids, D_OUTPUT), *right_for(ids))
    got = run(OPERANDS, np.int32([good, bad]), D_OUTPUT)
    assert marked_tokens(got) == [[1, token] for token in range(6)]
    checks.assert_right(got, *right_for(ids), rows=[0])


def test_a_batch_of_padding_gives_zero(implementation):
    checks.assert_right(traced(implementation)(0 * IDS), *right_for(0 * IDS))


def test_changing_one_document_changes_no_other(implementation):
    ids = np.array([[5, 5, 5, 0, 2, 2, 5, 5], cases.ORDINARY], np.int32)
    before = traced(implementation)(ids)
    for row, tokens in [(0, slice(0, 3)), (0, slice(3, 4)), (0, slice(4, 6)), (1, slice(0, 4))]:
        changed = {name: array.copy() for name, array in OPERANDS.items()}
        for array in changed.values():
            array[row, tokens] *= -30
        others = np.ones(ids.shape, bool)
        others[row, tokens] = False
        for name, after in traced(implementation)(ids, changed).items():
            np.testing.assert_array_equal(
                *(checks.as_float(x)[others] for x in (after, before[name]))
            )


@pytest.mark.thorough
def test_bad_rows_of_cross_attention_are_marked(implementation):
    q_ids = [[1, 1, 2, 2, 1, 1, 0, 0], [1, 1, 1, 1, 2, 2, 2, 0], [9, 9, 4, 4, 4, 0, 0, 0]]
    kv_ids = [[1, 1, 1, 2, 2, 2, 0, 0], [2, 2, 1, 1, 0, 0, 0, 0], [9, 9, 9, 0, 3, 4, 4, 4]]
    ids = np.int32([*q_ids, [1] * 8]), np.int32([*kv_ids, [1, 2, 3, 4, 0, 0, 0, 0]])
    operands, d_output = Shape(batch=4, q_length=8).draw()
    run = checks.prepared(implementation, operands, ids, d_output, max_segments_per_seq=3)
    got = run(operands, ids, d_output)
    assert marked_tokens(got) == [[row, at] for row, at in np.argwhere(ids[0] > 0) if row != 2]
    checks.assert_right(got, *checks.expected(operands, d_output, ids), rows=[2])


@pytest.mark.thorough
def test_no_limit_is_right_for_few_and_for_many_documents(implementation):
    """The counts lie on both sides of each size that the kernel is prepared for."""
    shape = Shape(batch=2, q_length=160, heads=2)
    operands, d_output = shape.draw()
    ids = np.ones((2, 160), np.int32)
    run = checks.prepared(implementation, operands, ids, d_output, is_causal=True)
    for count in (1, 16, 17, 160):
        ids[1] = np.arange(160) * count // 160 + 1
        want = checks.expected(operands, d_output, ids, is_causal=True)
        checks.assert_right(run(operands, ids.copy(), d_output), *want)


@pytest.mark.thorough
def test_our_descriptor_gives_what_its_ids_give(implementation):
    ids = np.array([[0, 0, 7, 7, 7, 0, -1, -1], [3, 3, 3, 3, 3, 0, 0, 0]])
    options = dict(max_segments_per_seq=3, pad_id=-1)
    described = segment_descriptor(ids, **options)
    want = checks.expected(OPERANDS, D_OUTPUT, ids, is_causal=True, pad_id=-1)
    run = checks.prepared(implementation, OPERANDS, described, D_OUTPUT, is_causal=True, **options)
    checks.assert_right(run(OPERANDS, described, D_OUTPUT), *want)
    checks.assert_right(eager(implementation, described, **options), *want)


@pytest.mark.parametrize("sides", [1, 2])
def test_a_hole_that_the_positions_skip_is_a_bad_row_and_no_reordering(sides):
    operands, _ = checks.Shape(batch=2, q_length=8).draw()
    ids = np.int32([[1, 1, 0, 1, 1, 2, 2, 2], [1, 1, 1, 1, 1, 2, 2, 2]])
    positions = np.int32([[0, 1, 0, 2, 3, 0, 1, 2], [0, 1, 2, 3, 4, 0, 1, 2]])

    def attend(ids, positions):
        both = ids[0], ids[-1]
        descriptor = _Descriptor(*[(np.zeros(0),) * 2] * 2, both, (positions,) * 2)
        return checks.attention("xla")(operands, descriptor)

    with pytest.raises(SegmentError, match="row 0: padding inside a document"):
        attend([ids] * sides, positions)
    output = checks.as_float(jax.jit(attend)([ids] * sides, positions))
    assert np.isnan(output[0]).all() and np.isfinite(output[1]).all()


@pytest.mark.parametrize("case", cases.BAD, ids=cases.named)
def test_a_bad_row_is_marked_through_our_descriptor(implementation, case):
    @jax.jit
    def describe(ids):
        """Without the keys' positions, which raise for TransformerEngine's own layers."""
        whole = segment_descriptor(ids, **case.options)
        positions = (whole.segment_pos[0],) * 2
        return _Descriptor(whole.seqlens, whole.seq_offsets, whole.segment_ids, positions)

    got = described(implementation, describe(IDS))(describe(case.ids))
    assert marked_tokens(got) == [[0, token] for token in may_be_real(case)]
    checks.assert_right(got, *right_for(case.numbered), rows=[1])
    with pytest.raises(SegmentError, match="row 0: segment_descriptor found it bad"):
        eager(implementation, describe(case.ids))


@pytest.mark.parametrize(
    ("ids", "positions", "pad_id"),
    [
        ([0, 0, 0, 1, 1, 2, 2, 2], [0, 1, 2, 0, 1, 0, 1, 2], -1),
        ([1, 1, 1, 2, 2, 9, 9, 9], [0, 1, 2, 0, 1, 0, 0, 0], 9),
        ([1, 1, 2, 2, 1, 1, 0, 0], [1, 2, 1, 2, 1, 2, 0, 0], 0),
    ],
    ids=["ids-from-0", "padded-with-9", "positions-from-1"],
)
def test_tes_own_descriptor_is_read_as_its_ids_are(implementation, ids, positions, pad_id):
    ids, at = np.int32([ids] * 2), np.int32([positions] * 2)
    theirs = descriptor("from_segment_ids_and_pos", segment_ids=(ids, ids), segment_pos=(at, at))
    want = checks.expected(OPERANDS, D_OUTPUT, ids, is_causal=True, pad_id=pad_id)
    checks.assert_right(eager(implementation, theirs, pad_id=pad_id), *want)


def descriptor(factory, **fields):
    """One of TransformerEngine's making if there is one, else a pytree with its fields."""
    fields = {name: tuple(map(jnp.asarray, pair)) for name, pair in fields.items()}
    if raw_te.has_descriptor():
        return raw_te.make_descriptor(factory, **fields)
    return _Descriptor(**dict.fromkeys(_Descriptor._fields, (jnp.zeros(0),) * 2) | fields)


def described(implementation, segments):
    options = dict(is_causal=True, max_segments_per_seq=3)
    run = checks.prepared(implementation, OPERANDS, segments, D_OUTPUT, **options)
    return lambda segments: run(OPERANDS, segments, D_OUTPUT)


@pytest.mark.thorough
def test_descriptor_of_raw_ids_is_read_by_runs_unless_it_was_reordered(implementation):
    def of(row, positions):
        ids, at = np.int32([row, cases.ORDINARY]), np.int32([positions, [0, 1, 2, 3] * 2])
        return descriptor("from_segment_ids_and_pos", segment_ids=(ids, ids), segment_pos=(at, at))

    reused = of([1, 1, 2, 2, 2, 1, 0, 0], [0, 1, 0, 1, 2, 0, 0, 0])
    striped = of([1, 1, 1, 0, 1, 1, 0, 0], [0, 2, 4, 0, 1, 3, 0, 0])
    run = described(implementation, reused)
    checks.assert_right(run(reused), *right_for(np.asarray(reused.segment_ids[0])))
    assert marked_tokens(run(striped)) == [[0, token] for token in range(6)]
    with pytest.raises(SegmentError, match=r"row 0: .*reordered"):
        eager(implementation, striped)


def test_descriptor_of_lengths_is_right_padded_rows(implementation):
    good = descriptor("from_seqlens", seqlens=([5, 0], [3, 8]))
    run = described(implementation, good)
    ids = tuple((np.arange(8) < np.array(n)[:, None]).astype(int) for n in ([5, 0], [3, 8]))
    checks.assert_right(run(good), *right_for(ids))
    too_long = descriptor("from_seqlens", seqlens=([5, 9], [3, 8]))
    assert marked_tokens(run(too_long)) == [[1, token] for token in range(8)]


@pytest.mark.parametrize("step", [1, -1], ids=["for-keys", "for-queries"])
def test_descriptor_of_lengths_may_have_more_slots_on_one_side(implementation, step):
    lengths = ([[3, 2], [8, 0]], [[2, 4, 1], [5, 0, 0]])[::step]
    offsets = ([[0, 4, -1], [0, -1, -1]], [[0, 2, 6, -1], [1, -1, -1, -1]])[::step]
    ids = [[1, 1, 1, 0, 2, 2, 0, 0], [1] * 8], [[1, 1, 2, 2, 2, 2, 3, 0], [0, 1, 1, 1, 1, 1, 0, 0]]
    given = descriptor("from_seqlens_and_offsets", seqlens=lengths, seq_offsets=offsets)
    checks.assert_right(described(implementation, given)(given), *right_for(ids[::step]))


@pytest.mark.parametrize("options", [dict(is_causal=True), dict(local_window_size=3)], ids=str)
def test_one_query_over_many_keys_must_say_where_it_stands(options):
    operands, d_output = (shape := Shape(batch=2, q_length=1, kv_length=64)).draw()
    with pytest.raises(ArgumentError, match=r"query_offset.*bottom_right.*top_left"):
        checks.attention("xla", **options)(operands, None)
    for alignment in "top_left", "bottom_right":
        options = options | {"causal_alignment": alignment}
        want = checks.expected(operands, d_output, shape.unpacked_ids(), **options)
        checks.assert_right({"output": checks.attention("xla", **options)(operands, None)}, *want)


@pytest.mark.thorough
def test_descriptor_of_offsets_may_end_with_the_rows_end_but_not_leave_it(implementation):
    def of(lengths, offsets):
        return descriptor(
            "from_seqlens_and_offsets",
            seqlens=([lengths, [4, 4, -1, -1]],) * 2,
            seq_offsets=([offsets, [0, 4, -1, -1, -1]],) * 2,
        )

    good = of([3, 0, 2, 0], [0, 3, 4, 6, -1])
    want = right_for(np.array([[1, 1, 1, 0, 2, 2, 0, 0], cases.ORDINARY]))
    run = described(implementation, good)
    checks.assert_right(run(good), *want)
    for bad in (
        of([3, 6, 0, 0], [0, 3, -1, -1, -1]),
        of([3, 2, 0, 0], [0, 2, -1, -1, -1]),
        of([3, 2, 0, 0], [0, -1, -1, -1, -1]),
        of([1, 1, 1, 1], [0, 1, 2, 3, -1]),
    ):
        got = run(bad)
        assert {row for row, _ in marked_tokens(got)} == {0}
        checks.assert_right(got, *want, rows=[1])
        with pytest.raises(SegmentError, match="row 0"):
            eager(implementation, bad, max_segments_per_seq=3)


def test_the_default_implementation_follows_the_backend():
    program = jax.jit(fused_attention).lower(*OPERANDS.values()).compile().as_text()
    is_fused = jax.default_backend() == "gpu" or current.kernel == "modelled"
    assert ("te_fused_attn_forward" in program) == is_fused


def test_the_oracle_agrees_with_jax():
    shape = Shape(
        batch=2, q_length=12, kv_heads=2, dtype="float32", extras={"bias": (2, 1, 12, 12)}
    )
    operands, d_output = shape.draw()
    options = dict(is_causal=True, local_window_size=(3, 1), scale=0.2)
    passes = checks.both_passes(lambda x, _: jax.nn.dot_product_attention(**x, **options))
    want, _ = checks.expected(operands, d_output, shape.unpacked_ids(), **options)
    checks.assert_right(jax.jit(passes)(operands, None, d_output), want)
    assert reference.documents([0, 4, 4, 2, -1, 4, 0, 4]) == [(4, 1, 2), (2, 3, 1), (4, 5, 3)]


def test_the_oracles_sink_gradient_is_the_slope_of_its_output():
    shape = Shape(batch=2, q_length=12, dtype="float32", extras={"sinks": (4,)})
    operands, d_output = shape.draw()

    def oracle(step):
        moved = operands | {"sinks": operands["sinks"] + step}
        return checks.expected(moved, d_output, shape.unpacked_ids(), is_causal=True)[0]

    rise = (oracle(0.01)["output"] - oracle(-0.01)["output"]) * d_output
    np.testing.assert_allclose(oracle(0)["sinks"], rise.sum(axis=(0, 1, 3)) / 0.02, atol=1e-3)


@pytest.mark.te
@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "length"), [(1, 65536), (4, 8192)])
def test_rows_of_one_token_documents_without_a_limit(batch, length):
    """Such a token attends to itself alone: its value is the output, and alone has a gradient."""
    operands, d_output = Shape(batch=batch, q_length=length, heads=2).draw()
    ids = np.tile(np.arange(1, length + 1, dtype=np.int32), (batch, 1))
    got = checks.prepared("te", operands, ids, d_output, is_causal=True)(operands, ids, d_output)
    zero = np.zeros(d_output.shape, np.float32)
    want = dict(output=operands["value"], value=d_output, query=zero, key=zero)
    checks.assert_right(got, jax.tree.map(checks.as_float, want))


@pytest.mark.te
@pytest.mark.gpu
def test_long_documents_span_many_tiles():
    shape = Shape(batch=2, q_length=1531, heads=2)
    operands, d_output = shape.draw()
    ids = np.int32([checks.random_row(np.random.default_rng(n), 1531, [4, 2, 4]) for n in (0, 1)])
    run = checks.prepared("te", operands, ids, d_output, is_causal=True, max_segments_per_seq=3)
    want = checks.expected(operands, d_output, ids, is_causal=True)
    checks.assert_right(run(operands, ids, d_output), *want)
