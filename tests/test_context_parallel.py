"""Context parallelism on CPU meshes, and with all ranks on one device, as a single GPU runs it."""

import contextlib
import inspect
import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from harness import checks, raw_te
from harness.checks import Shape
from harness.environment import current
from te_compat import (
    ArgumentError,
    ContextParallel,
    SegmentError,
    UnsupportedError,
    fused_attention,
    segment_descriptor,
)
from te_compat._src.context_parallel import ring
from tests import needs
from tests.context import CAUSAL, LIMIT, ORDERS, SHAPE, TOKENS, Problem, make_mesh, split
from tests.meshes import legacy_context, modern_context, on_a_mesh


@on_a_mesh
@pytest.mark.parametrize(
    ("strategy", "order"),
    [pytest.param("ring", "striped", marks=pytest.mark.smoke), ("all_gather", "mirrored")],
)
def test_two_devices(implementation, strategy, order, record_outcome):
    shape = replace(SHAPE, q_length=128)  # Release 2.1 needs a multiple of 64 tokens on each rank.
    problem = Problem(implementation, split(strategy, 2, order), CAUSAL, make_mesh(2), shape)
    gap = problem.check(8)
    if implementation == "te" and not gap:
        assert problem.collectives() == {
            "collective-permute" if strategy == "ring" else "all-gather"
        }
    record_outcome(f"sharded {strategy}", refused=gap)


@on_a_mesh
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("strategy", "size", "order", "mask"),
    [
        ("ring", 4, "striped", dict(local_window_size=(9, 0))),
        ("ring", 8, "striped", {}),
        ("ring", 4, "mirrored", {}),
        ("ring", 4, "contiguous", {}),
        ("ring", 2, "mirrored", dict(is_causal=False)),
        ("all_gather", 2, "striped", {}),
        ("all_gather", 8, "striped", dict(local_window_size=(2, 0))),
        ("all_gather", 8, "mirrored", dict(local_window_size=(9, 0))),
        ("all_gather", 4, "contiguous", {}),
        ("all_gather", 4, "striped", dict(is_causal=False)),
    ],
    ids=lambda value: next(iter(value), "causal") if isinstance(value, dict) else None,
)
def test_sixty_packings(implementation, strategy, size, order, mask):
    problem = Problem(implementation, split(strategy, size, order), CAUSAL | mask, make_mesh(size))
    if not problem.check(60 // SHAPE.batch) and implementation == "te":
        assert problem.collectives() == {
            "collective-permute" if strategy == "ring" else "all-gather"
        }


@pytest.mark.parametrize(
    ("strategy", "order", "mask"),
    [
        ("ring", "striped", dict(local_window_size=(40, 0))),
        ("ring", "mirrored", {}),
        ("all_gather", "mirrored", {}),
    ],
    ids=["ring-striped", "ring-mirrored", "all_gather"],
)
@pytest.mark.thorough
def test_all_ranks_on_one_device(implementation, strategy, order, mask, record_outcome):
    shape = Shape(batch=2, q_length=288, kv_heads=2)
    gap = Problem(implementation, split(strategy, 3, order), CAUSAL | mask, shape=shape).check(4)
    if current.kernel == "real" and not gap:
        record_outcome(f"steps of {strategy}")


def loaders_descriptor(cp):
    """Reordered in the data loader, with `segment_descriptor(ids, positions)` the only change."""

    def describe(ids):
        plain = segment_descriptor(ids)
        arrays = np.asarray(plain.segment_ids[0]) * 7, np.asarray(plain.segment_pos[0])
        return jax.jit(segment_descriptor)(*map(cp.reorder, arrays))

    return describe


@on_a_mesh
@pytest.mark.thorough
def test_descriptors_and_bad_rows(implementation):
    cp = split()
    problem = Problem(implementation, cp, CAUSAL, make_mesh(2))
    if problem.check(4, loaders_descriptor(cp)):
        return
    problem.check(4, lambda ids: segment_descriptor(ids, context_parallel=cp))

    ids = np.int32([[1] * 20 + [2] * 25 + [0] * 3] * 4)
    right = segment_descriptor(ids, context_parallel=cp)
    want = checks.expected(problem.operands, problem.d_output, ids, **CAUSAL)
    for wrong in (
        segment_descriptor(ids),
        loaders_descriptor(split(size=4))(ids),
        loaders_descriptor(split(order="mirrored"))(ids),
    ):
        mixed = jax.tree.map(lambda a, b: a.at[1].set(b[1]) if a.size else a, right, wrong)
        got = problem.run(mixed)
        assert np.isnan(checks.as_float(got["output"])[1, 0]).all()
        checks.assert_right(got, *want, rows=[0, 2, 3])
        with pytest.raises(SegmentError, match=r"row 1: .*not in the order"):
            problem.attend(problem.arrays[0], mixed)

    crossed = jax.tree.leaves(right)
    crossed[5] = crossed[5].at[2, -1].set(2)
    got = problem.run(jax.tree.structure(right).unflatten(crossed))
    marked = np.argwhere(np.isnan(checks.as_float(got["output"])[..., 0, 0])).tolist()
    assert marked == [[2, token] for token in range(45)]


@on_a_mesh
@pytest.mark.thorough
@pytest.mark.parametrize("context", [legacy_context, modern_context])
def test_a_mesh_in_context_shards_replicated_operands(implementation, context):
    """Without a limit, under vmap and remat, and beside sharded heads."""
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(2, 2, 2), ("context", "model", "data"))

    def wrap(attend):
        def mapped(*arguments):
            return jax.vmap(jax.checkpoint(attend))(*jax.tree.map(lambda x: x[None], arguments))[0]

        return mapped if context is modern_context else attend

    problem = Problem(implementation, split(), dict(is_causal=True), wrap=wrap)
    problem.arrays = jax.device_put(problem.arrays, NamedSharding(mesh, P("data", None, "model")))
    with context(mesh):
        if not problem.check(2) and implementation == "te":
            assert "collective-permute" in problem.collectives()
            assert re.search(r"\[(1,)?2,(1,)?24,1,16\]", problem.program.as_text())


@on_a_mesh
@pytest.mark.thorough
@pytest.mark.parametrize("context", [modern_context, contextlib.nullcontext])
@needs.explicit_axes
def test_explicit_axes(implementation, context):
    mesh, cp = make_mesh(2, axis_types=(jax.sharding.AxisType.Explicit,) * 2), split()

    def wrap(attend):
        return lambda operands, ids: attend(
            jax.tree.map(lambda x: cp.reorder(cp.restore(x)), operands),
            segment_descriptor(ids, context_parallel=cp),
        )

    with context(mesh):
        Problem(implementation, cp, CAUSAL, mesh, wrap=wrap).check(2)


@pytest.mark.parametrize("order", ORDERS)
def test_restore_undoes_reorder(order):
    cp, tokens = split(size=3, order=order), np.arange(12)
    want = dict(
        striped=[0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11],
        mirrored=[0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7],
        contiguous=list(tokens),
        wide=[0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11],
    )[order]
    assert cp.reorder(tokens, seq_dim=-1).tolist() == cp.reorder([tokens])[0].tolist() == want
    assert jax.jit(cp.restore)(np.int32([want])).tolist() == [tokens.tolist()]


def test_reordered_ids_with_positions_are_renumbered_in_their_original_order():
    cp, ids = split(), np.int32([[9, 9, 9, 4, 4, 9, 9, -1]])
    positions = np.int32([[0, 1, 2, 0, 1, 0, 1, 0]])
    want = cp.reorder([[1, 1, 1, 2, 2, 3, 3, 0]]).tolist(), cp.reorder(positions).tolist()
    for arguments in [ids], map(cp.reorder, (ids, positions)):
        got = segment_descriptor(*arguments, context_parallel=cp)
        assert (got.segment_ids[0].tolist(), got.segment_pos[0].tolist()) == want
    with pytest.raises(SegmentError, match="not in the order"):
        segment_descriptor(ids, positions, context_parallel=cp)


def attend(length=8, kv_length=8, cp=None, **options):
    query, key = (np.zeros((2, n, 2, 8), "float16") for n in (length, kv_length))
    return fused_attention(query, key, key, context_parallel=cp or split(), **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ContextParallel(("x",), 2), TypeError, "name of one mesh axis"),
        (lambda: ContextParallel("x", 0), ArgumentError, "size must be 1 or more"),
        (lambda: ContextParallel("x", 2, strategy="a2a"), ArgumentError, "'ring' or 'all_gather'"),
        (lambda: split(order="mirrored").reorder([[0] * 6]), ArgumentError, "multiple of 4"),
        (lambda: split().reorder(np.zeros(4)), ArgumentError, "seq_dim"),
        (lambda: split().reorder({"ids": 1}), TypeError, "jax.tree.map"),
        (lambda: attend(cp="context"), TypeError, "must be a ContextParallel"),
        (lambda: attend(7, 7), ArgumentError, "multiple of 2, not 7"),
        (lambda: ContextParallel("x", 2, layout="bshd", stripe_size=2), ArgumentError, "stripes"),
        (lambda: split(order="wide").reorder([[0] * 6]), ArgumentError, "multiple of 4"),
        (
            lambda: jax.vmap(lambda _: attend(), axis_name="context")(np.zeros(2)),
            UnsupportedError,
            "shard_map",
        ),
        (
            lambda: segment_descriptor([[1] * 4], layout="bshd", context_parallel=split()),
            ArgumentError,
            "one layout",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_size_must_be_that_of_the_meshs_axis():
    with legacy_context(make_mesh(4)), pytest.raises(ArgumentError, match="'context': 4"):
        attend()


def test_a_size_of_one_is_no_context_parallelism():
    assert attend(cp=split(size=1), sinks=np.zeros(2), implementation="xla").shape == (2, 8, 2, 8)


@pytest.mark.te
@pytest.mark.parametrize(
    ("order", "options", "feature"),
    [
        ("striped", dict(local_window_size=2), "past the diagonal"),
        ("mirrored", dict(local_window_size=(2, 0)), "over chunks"),
        ("striped", dict(kv_length=16), "cross-attention"),
        ("striped", dict(bias=np.zeros((8, 8)), mask=np.eye(8) > 0), "bias and a dense mask"),
        ("wide", dict(is_causal=True), "stripes of 2 tokens"),
    ],
)
def test_what_a_ring_cannot_take_is_refused_and_the_way_out_works(order, options, feature):
    def trace(strategy):
        cp = split(strategy, order=order)
        return jax.eval_shape(lambda: attend(cp=cp, implementation="te", **options))

    with pytest.raises(UnsupportedError, match=f'(?s){feature}.*strategy="all_to_all"'):
        trace("ring")
    assert trace("all_to_all").shape == (2, 8, 2, 8)


@pytest.mark.thorough
@pytest.mark.parametrize("strategy", ["ring", "all_gather"])
def test_sinks_extra_results_and_wide_stripes(implementation, strategy, monkeypatch):
    """The stripes are dealt out again as chunks, over which the ring skips empty steps."""
    monkeypatch.setattr(ring, "_LONG_SHARE", 0)
    shape = Shape(batch=2, q_length=128, heads=2, qk_dim=16, extras={"sinks": (2,)})
    options = dict(CAUSAL, return_residual=True, return_max_logit=True)
    mesh = None if current.kernel == "real" else make_mesh(4)
    Problem(implementation, split(strategy, 4, "wide"), options, mesh, shape).check(4)


@pytest.mark.te
@needs.te_from("2.2", "a striped order")
def test_the_orders_are_tes():
    te, tokens = raw_te.module(), jax.numpy.arange(32)[None]
    for order, theirs in ("striped", "Striped"), ("mirrored", "DualChunkSwap"):
        want = te.reorder_causal_load_balancing(tokens, te.ReorderStrategy[theirs], 4, 1)
        assert split(size=4, order=order).reorder(tokens).tolist() == want.tolist()
    if "stripe_size" in inspect.signature(te.reorder_causal_load_balancing).parameters:
        want = te.reorder_causal_load_balancing(tokens, te.ReorderStrategy.Striped, 4, 1, 2)
        assert split(size=4, order="wide").reorder(tokens).tolist() == want.tolist()


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.thorough
@needs.te_from("2.2", "a striped order")
def test_tes_own_ring_reads_our_descriptor_right_from_2_20_and_not_before():
    cp, mesh = split(), make_mesh(2)
    ring = dict(
        context_parallel_strategy=raw_te.module().CPStrategy.RING,
        context_parallel_causal_load_balanced=True,
        context_parallel_axis="context",
    )
    problem = Problem("te", cp, CAUSAL, mesh)
    problem.attend = lambda *arguments: raw_te.fused_attn(*arguments, LIMIT, **ring)

    def describe(ids):
        described = segment_descriptor(ids, context_parallel=cp)
        return jax.tree.map(
            lambda x: jax.device_put(x, NamedSharding(mesh, TOKENS if x.size else P())),
            described,
        )

    with legacy_context(mesh), raw_te.guard(dp_resource="data", cp_resource="context"):
        if current.before("2.20"):
            with pytest.raises(AssertionError, match=r"is off by|is not zero"):
                problem.check(15, describe)
        else:
            problem.check(15, describe)
