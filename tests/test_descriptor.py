"""`segment_descriptor`: its ids and positions, and what TransformerEngine makes of them."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from harness import checks, gaps, raw_te
from harness.checks import Shape
from harness.environment import current
from te_compat import ArgumentError, SegmentError, segment_descriptor
from te_compat._src import reference
from tests import cases, needs
from tests.meshes import legacy_context


def fields(descriptor):
    return [np.asarray(x).tolist() for x in (*descriptor.segment_ids, *descriptor.segment_pos)]


def both_ways(*arrays, **options):
    """The fields from concrete arrays, once it is clear that traced ones give the same."""
    arrays = [tuple(map(np.int32, x)) if isinstance(x, tuple) else np.int32(x) for x in arrays]
    concrete = fields(segment_descriptor(*arrays, **options))
    assert fields(jax.jit(lambda *xs: segment_descriptor(*xs, **options))(*arrays)) == concrete
    return concrete


def marked_rows(ids, **options):
    operands, _ = Shape(*ids.shape, heads=1, qk_dim=8).draw()
    run = jax.jit(lambda ids: checks.attention("xla")(operands, segment_descriptor(ids, **options)))
    return np.isnan(checks.as_float(run(ids))).any(axis=(1, 2, 3)).tolist()


@pytest.mark.parametrize("case", cases.GOOD, ids=cases.named)
def test_documents_are_numbered_from_one_with_positions_from_zero(case):
    positions = np.zeros((2, 8), int)
    for row in range(2):
        for _, start, length in reference.documents(case.numbered[row]):
            positions[row, start : start + length] = range(length)
    want = [case.numbered.tolist()] * 2 + [positions.tolist()] * 2
    assert both_ways(case.ids, **case.options) == want
    assert both_ways(case.ids, positions, **case.options) == want


@pytest.mark.parametrize("case", cases.BAD, ids=cases.named)
def test_a_bad_row_raises_or_is_marked(case):
    with pytest.raises(SegmentError, match=f"row 0: {case.cause}"):
        segment_descriptor(case.ids, **case.options)
    assert marked_rows(case.ids, **case.options) == [True, False]


@pytest.mark.parametrize(
    ("ids", "positions", "want"),
    [
        ([4, 4, 4, 4, 0], [0, 1, 0, 1, 0], [1, 1, 1, 1, 0]),
        ([4, 4, 2, 4, 4], [0, 1, 2, 3, 4], [1, 1, 2, 3, 3]),
        ([4, 4, 2, 4, 4], [70, 71, 0, 0, 1], [1, 1, 2, 3, 3]),
        ([4, 4, 2, 2, 1], [5, 6, 30, 31, 9], [1, 1, 2, 2, 3]),
    ],
    ids=["restart inside", "along the row", "continued from the row before", "arbitrary"],
)
def test_given_positions_are_kept_and_neither_split_nor_join_documents(ids, positions, want):
    assert both_ways([ids], [positions])[::2] == [[want], [positions]]


@pytest.mark.parametrize("devices", [2, 4, 8])
@pytest.mark.parametrize("as_pair", [False, True])
def test_striped_rows_keep_their_documents(devices, as_pair):
    """What a loader hands over for ring attention: right for raw TE, so it must stay as it is."""
    rng = np.random.default_rng(devices)
    ids = np.int32([checks.random_row(rng, 16, range(1, rng.integers(2, 7))) for _ in range(300)])
    positions = np.asarray(segment_descriptor(ids).segment_pos[0])
    ids, positions = (
        x.reshape(300, -1, devices).swapaxes(1, 2).reshape(300, 16) for x in (ids, positions)
    )
    wrap = (lambda x: (x, x.copy())) if as_pair else (lambda x: x)
    got = np.array(both_ways(wrap(ids * 10), wrap(positions), max_segments_per_seq=5))
    is_split = ((ids > 0) & (np.diff(ids, prepend=0) != 0)).sum(axis=1) > ids.max(axis=1)
    assert sum(is_split) > 250
    np.testing.assert_array_equal(
        got[:, is_split], np.array([ids, ids, positions, positions])[:, is_split]
    )
    # Where no document is split, its number may change, but not which tokens it has.
    np.testing.assert_array_equal(reference.visibility(got[0]), reference.visibility(ids))


def test_cross_attention_gives_a_pair_one_number_and_pads_the_unpaired():
    got = both_ways(([[9, 9, 5, 0, 3, 3]], [[8, 9, 3, 3, 3]]))
    assert got == [[[1, 1, 0, 0, 2, 2]], [[0, 1, 2, 2, 2]], [[0, 1, 0, 0, 0, 1]], [[0, 0, 0, 1, 2]]]


def test_the_unpacked_layout_takes_one_right_padded_document():
    assert both_ways([[7, 7, 0], [0, 0, 0]], layout="bshd")[0] == [[1, 1, 0], [0, 0, 0]]
    swapped = both_ways([[7, 7, 0, 0, 7, 7]], [[0, 1, 0, 0, 2, 3]], layout="bshd")
    assert swapped[0] == [[1, 1, 0, 0, 1, 1]]
    for row, cause in ([0, 7, 7], "left padding"), ([7, 8, 0], "2 documents"):
        ids = np.int32([[1, 1, 0], row])
        with pytest.raises(SegmentError, match=f"row 1: {cause}"):
            segment_descriptor(ids, layout="bshd")
        assert marked_rows(ids, layout="bshd") == [False, True]


def test_sharded_ids_stay_sharded():
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")[:2]), ("x",)), PartitionSpec("x"))
    described = segment_descriptor(jax.device_put(cases.CASES[0].ids, sharding))
    assert described.segment_ids[0].sharding == described.segment_pos[1].sharding == sharding


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(segment_pos=[[0, 1]]), "segment_pos must have the shape"),
        (dict(segment_pos=([[0, 1, 2]],) * 2), "both as tuples"),
        (dict(layout="sbhd"), "layout must be 'thd' or 'bshd'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        segment_descriptor([[1, 1, 0]], **arguments)


@pytest.mark.te
@pytest.mark.smoke
def test_it_is_tes_own_class_where_there_is_one():
    described = segment_descriptor([[1, 1, 0]])
    assert raw_te.has_descriptor() != current.before("2.1")
    assert type(described) is getattr(raw_te.module(), "SequenceDescriptor", type(described))
    assert [leaf.size for leaf in jax.tree.leaves(described)] == [0] * 4 + [3] * 4


@pytest.mark.te
@pytest.mark.smoke
@needs.own_axis_names
@pytest.mark.parametrize("route", [raw_te.fused_attn, raw_te.flax_layer])
@needs.descriptor
def test_te_reads_it_right(route, monkeypatch, record_property):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "1")
    operands, d_output = Shape(batch=2, q_length=8).draw()
    backward = checks.has_backward("te")
    passes = checks.both_passes(lambda operands, segments: route(operands, segments, 8), backward)
    described = segment_descriptor(cases.CASES[0].ids)
    with raw_te.guard():
        run = checks.compiled("te", passes, operands, described, d_output, backward=backward)
    for case in cases.GOOD:
        got = run(operands, segment_descriptor(case.ids, **case.options), d_output)
        want = checks.expected(operands, d_output, case.numbered, is_causal=True)
        checks.assert_right(got, *want)
    gap = gaps.gaps_of("te", "backward")
    record_property(
        f"descriptor in {route.__name__}",
        {"served": "forward", "gap": gap[0].name} if gap else {"served": "native"},
    )


def test_positions_do_not_hide_padding_inside_a_document():
    ids = [[1, 1, 0, 1, 1]]
    for positions in None, [[0, 1, 1, 2, 3]], [[0, 1, 2, 3, 4]]:
        with pytest.raises(SegmentError, match=r"padding inside a document.* mask="):
            segment_descriptor(ids, positions)


def through_te(route):
    return lambda operands, ids: route(operands, segment_descriptor(ids, max_segments_per_seq=2), 2)


def unpacked(operands, descriptor, _):
    """In this layout, TransformerEngine ignores the positions that it is given."""
    return raw_te.fused_attn(operands, descriptor, 1, layout="BSHD_BSHD_BSHD")


TOO_MANY = np.int32([[1] * 8, [1, 1, 2, 2, 3, 3, 0, 0]])


@pytest.fixture
def _forget_failed_programs():
    """JAX keeps a device's last error for the next ``effects_barrier``."""
    from jax._src.dispatch import runtime_tokens

    yield
    runtime_tokens.clear()


@pytest.mark.te
@needs.descriptor
@needs.own_axis_names
@pytest.mark.usefixtures("_forget_failed_programs")
@pytest.mark.parametrize(
    "route",
    [pytest.param(raw_te.fused_attn, marks=pytest.mark.smoke), raw_te.flax_layer, unpacked],
)
def test_a_traced_bad_row_raises_in_te_at_run_time(route, monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "1")
    operands, d_output = Shape(batch=2, q_length=8).draw()
    run = jax.jit(checks.both_passes(through_te(route), checks.has_backward("te")))
    good = np.minimum(TOO_MANY, 1)
    with raw_te.guard():
        with pytest.raises(Exception, match="row 1: 3 documents, limit 2"):
            jax.block_until_ready(run(operands, TOO_MANY, d_output))
        got = run(operands, good, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, good, is_causal=True))


@pytest.mark.te
@pytest.mark.modelled
@needs.descriptor
@pytest.mark.usefixtures("_forget_failed_programs")
@pytest.mark.parametrize("how", ["jit", "shard_map", "vmap"])
def test_on_a_mesh_it_raises_too(how):
    """Every device must raise, or the others would wait in the sum for ever."""
    operands, _ = Shape(batch=2, q_length=8).draw()
    mesh, attend = Mesh(np.array(jax.devices("cpu")[:2]), ("x",)), through_te(raw_te.fused_attn)
    rows = PartitionSpec("x")
    if how == "shard_map":
        attend = jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    arrays = jax.device_put((operands, TOO_MANY), NamedSharding(mesh, rows))
    if how == "vmap":
        attend = jax.vmap(
            lambda _, ids: segment_descriptor(ids[None], max_segments_per_seq=2).segment_pos[1]
        )
    run = jax.jit(attend if how == "shard_map" else lambda *xs: attend(*xs).sum())
    cause = f"row {0 if how == 'shard_map' else 1}: 3 documents"
    context = contextlib.nullcontext() if how == "shard_map" else legacy_context(mesh)
    with context, raw_te.guard(dp_resource=None if how == "shard_map" else "x"):
        with pytest.raises(Exception, match=cause):
            np.asarray(run(*arrays))
        assert np.isfinite(checks.as_float(run(arrays[0], arrays[1] * 0 + 1))).all()


def test_our_own_attention_reads_it_without_a_callback(implementation):
    operands, d_output = Shape(batch=2, q_length=8).draw()
    inner = jax.checkpoint(checks.attention(implementation, max_segments_per_seq=2))

    def attend(operands, ids):
        return jax.jit(inner)(operands, segment_descriptor(ids, max_segments_per_seq=2))

    backward = checks.has_backward(implementation)
    arguments = operands, TOO_MANY, d_output
    passes = checks.both_passes(attend, backward)
    got = checks.compiled(implementation, passes, *arguments, backward=backward)(*arguments)
    assert np.isnan(checks.as_float(got["output"])).all(axis=(2, 3)).sum(axis=1).tolist() == [0, 6]
