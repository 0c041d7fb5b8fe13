"""Context parallelism by all-to-all, which takes all that an unsplit call takes."""

import contextlib
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from harness import checks
from harness.checks import Shape
from harness.environment import current
from te_compat import ContextParallel, segment_descriptor
from te_compat._src.call import Operands
from te_compat._src.context_parallel import all_to_all
from tests import needs
from tests.context import CAUSAL, Problem, make_mesh, split
from tests.meshes import modern_context, on_a_mesh
from tests.test_transformations import assert_dropped, dropout_problem

EXTRAS = dict(return_residual=True, return_max_logit=True)
MASK = np.random.default_rng(0).random((2, 1, 48, 48)) < 0.7


def shape(heads=4, kv_heads=2, **fields):
    return Shape(batch=2, q_length=48, heads=heads, kv_heads=kv_heads, qk_dim=16, **fields)


def on_ranks(size):
    """On a GPU all ranks lie on one device."""
    return None if current.kernel == "real" else make_mesh(size)


def test_fewer_key_heads_than_ranks(implementation, record_outcome):
    options = dict(CAUSAL, local_window_size=(9, 0))
    cp, sizes = split("all_to_all", 4), shape(extras={"sinks": (4,)})
    problem = Problem(implementation, cp, options, on_ranks(4), sizes)
    problem.check(4)
    assert problem.collectives() == (set() if current.kernel == "real" else {"all-to-all"})
    record_outcome("all-to-all")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("order", "sizes", "options"),
    [
        ("mirrored", shape(extras={"bias": (1, 4, 48, 48)}), dict(CAUSAL, **EXTRAS)),
        ("wide", shape(8, 1), dict(local_window_size=(5, 3), mask=MASK)),
        ("contiguous", shape(kv_length=24), dict(CAUSAL, causal_alignment="bottom_right")),
        ("striped", shape(7, 1, extras={"sinks": (7,)}), dict(CAUSAL, **EXTRAS)),
        ("striped", shape(2, 2), dict(local_window_size=3)),
    ],
    ids=["bias", "mask", "cross", "seven-heads", "two-heads-two-sided"],
)
def test_every_option_and_order(implementation, order, sizes, options):
    Problem(implementation, split("all_to_all", 4, order), options, on_ranks(4), sizes).check(2)


@pytest.mark.te
@pytest.mark.thorough
@pytest.mark.parametrize("order", ["striped", "mirrored", "contiguous"])
def test_more_ranks_than_heads_form_a_ring(order):
    sizes = shape(2, 1, extras={"sinks": (2,)})
    problem = Problem("te", split("all_to_all", 8, order), CAUSAL | EXTRAS, on_ranks(8), sizes)
    problem.check(2)
    if current.kernel != "real" and not current.before("1.13"):
        assert problem.collectives() == {"all-to-all", "collective-permute"}


@on_a_mesh
@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Auto", pytest.param("Explicit", marks=needs.explicit_axes)])
def test_beside_sharded_batch_and_heads_nothing_is_gathered(implementation, kind):
    types = {"axis_types": (jax.sharding.AxisType[kind],) * 3} if kind == "Explicit" else {}
    devices = np.array(jax.devices("cpu")).reshape(2, 2, 2)
    mesh = Mesh(devices, ("data", "context", "model"), **types)
    spec = P("data", "context", "model")
    problem = Problem(implementation, split("all_to_all"), CAUSAL, mesh, shape(8, 2), spec=spec)
    with modern_context(mesh):
        problem.check(2)
    assert problem.collectives() == {"all-to-all"}
    if implementation == "te":
        assert re.search(r"bf16\[1,48,2,16\].*te_fused_attn_forward", problem.program.as_text())


@pytest.mark.thorough
def test_each_rank_draws_its_own_dropout_mask(implementation):
    cp, (operands, d_output) = split("all_to_all"), dropout_problem()
    options = dict(dropout_rate=0.25, dropout_key=jax.random.key(0), context_parallel=cp)
    arguments = jax.tree.map(cp.reorder, (operands, None, d_output))
    attend = jax.checkpoint(checks.attention(implementation, **options))
    got = jax.jit(checks.both_passes(attend, checks.has_backward(implementation)))(*arguments)
    kept = assert_dropped(jax.tree.map(cp.restore, got), d_output, np.ones((2, 64, 64), bool), 0.25)
    assert len({mask.tobytes() for mask in kept.reshape(8, -1)}) == 8


def test_it_is_the_default():
    assert ContextParallel("context", 2).strategy == "all_to_all"


@on_a_mesh
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    ("ranks", "heads", "kv_heads"),
    [
        (8, 28, 4),
        (8, 12, 12),
        pytest.param(8, 14, 2, marks=pytest.mark.thorough),
        pytest.param(6, 32, 8, marks=pytest.mark.thorough),
    ],
)
def test_beside_spare_heads_each_head_keeps_its_bias_and_sink(
    implementation, ranks, heads, kv_heads
):
    mesh = Mesh(np.array(jax.devices("cpu")[:ranks])[None], ("data", "context"))
    sizes = shape(heads, kv_heads, extras={"bias": (1, heads, 48, 48), "sinks": (heads,)})
    Problem(implementation, split("all_to_all", ranks), CAUSAL | EXTRAS, mesh, sizes).check(1)


@pytest.mark.parametrize(
    ("ranks", "heads", "kv_heads", "each"),
    [(8, 7, 7, 1), (8, 25, 25, 4), (8, 28, 4, 4), (6, 32, 8, 6), (8, 32, 8, 4), (4, 7, 1, 2)],
)
def test_a_rank_computes_its_share_of_the_heads(ranks, heads, kv_heads, each):
    operands = Operands(*map(jax.numpy.asarray, shape(heads, kv_heads).draw()[0].values()))
    exchange = all_to_all.choose_exchange(split("all_to_all", ranks), operands, may_use_ring=False)
    assert exchange.heads == each * ranks


@pytest.mark.parametrize("described", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_keys_that_the_ranks_do_not_divide_stay_whole(implementation, described):
    sizes, cp = shape(kv_length=77), split("all_to_all", 4)
    operands, d_output = sizes.draw()
    ids = checks.random_pairs(np.random.default_rng(0), sizes, 3)
    segments = segment_descriptor(ids, context_parallel=cp) if described else ids
    arrays = operands | {"query": cp.reorder(operands["query"])}, segments, cp.reorder(d_output)
    options = dict(context_parallel=cp, max_segments_per_seq=3)
    with modern_context(on_ranks(4)) if on_ranks(4) else contextlib.nullcontext():
        got = checks.prepared(implementation, *arrays, **options)(*arrays)
    got |= {name: cp.restore(np.asarray(got[name])) for name in {"output", "query"} & {*got}}
    checks.assert_right(got, *checks.expected(operands, d_output, ids))


@pytest.mark.parametrize(
    "strategy", ["ring", pytest.param("all_gather", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("side", ["query_seq_lengths", "key_value_seq_lengths"])
def test_it_serves_steps_whose_sides_have_other_lengths(implementation, strategy, side):
    options = CAUSAL | {side: np.int32([31, 48])}
    problem = Problem(implementation, split(strategy), options, on_ranks(2), shape())
    ids = np.ones((2, 48), np.int32)
    want = checks.expected(problem.operands, problem.d_output, ids, **options)
    checks.assert_right(problem.run(ids), *want)
