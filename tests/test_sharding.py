"""Any sharding of any operand gives the same result, on eight CPU devices."""

import contextlib
import inspect
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from harness import checks, raw_te
from harness.checks import Shape
from te_compat import UnsupportedError
from te_compat._src.jax_ext import placement
from tests import needs
from tests.meshes import legacy_context, modern_context, on_a_mesh, shard_map
from tests.test_transformations import assert_dropped, dropout_problem

pytestmark = on_a_mesh

OPTIONS = dict(is_causal=True, max_segments_per_seq=3)
PACKED = Shape(batch=4, q_length=16, qk_dim=16)
IDS = checks.random_ids(np.random.default_rng(1), PACKED, 3)
ALIKE = P(("x", "y"), None, "z")


def make_mesh(shape=(2, 2, 2), **options):
    return Mesh(np.array(jax.devices("cpu")).reshape(shape), ("x", "y", "z"), **options)


def place(operands, mesh, **specs):
    return {
        k: jax.device_put(x, NamedSharding(mesh, specs.get(k, P()))) for k, x in operands.items()
    }


def check(implementation, operands, ids, d_output, **options):
    run = checks.prepared(implementation, operands, ids, d_output, **options)
    segments = np.ones(d_output.shape[:2]) if ids is None else np.asarray(ids)
    want = checks.expected(operands, d_output, segments, **options)
    checks.assert_right(run(operands, ids, d_output), *want)


@pytest.mark.parametrize(
    "ids_are",
    [
        pytest.param("replicated", marks=pytest.mark.smoke),
        pytest.param("sharded", marks=pytest.mark.thorough),
        pytest.param("constant", marks=pytest.mark.thorough),
    ],
)
def test_batch_and_heads_sharded_alike_gathers_no_operand(implementation, ids_are, record_outcome):
    operands, d_output = PACKED.draw()
    mesh = make_mesh()
    operands = place(operands, mesh, query=ALIKE, key=ALIKE, value=ALIKE)
    d_output = jax.device_put(d_output, NamedSharding(mesh, ALIKE))
    ids = place({"ids": IDS}, mesh, ids=P(("x", "y") if ids_are == "sharded" else None))["ids"]
    attend = checks.attention(implementation, **OPTIONS)
    passes = checks.both_passes(lambda x, ids: attend(x, IDS if ids_are == "constant" else ids))
    program = checks.compiled(implementation, passes, operands, ids, d_output)
    want = checks.expected(operands, d_output, IDS, **OPTIONS)
    checks.assert_right(program(operands, ids, d_output), *want)
    assert not re.findall(r"(?:f32|bf16)\[\S* all-(?:gather|to-all)", program.as_text())
    record_outcome("sharded")


@pytest.mark.parametrize(
    ("kv_heads", "specs"),
    [
        (
            4,
            dict(
                query=P("z", "x", "y"), key=P(None, "y", None, "x"), value=P("y"), ids=P("x", "z")
            ),
        ),
        pytest.param(
            2, dict(query=P("x", None, ("z", "y")), ids=P("y")), marks=pytest.mark.thorough
        ),
        pytest.param(4, dict(key=ALIKE), marks=pytest.mark.thorough),
    ],
    ids=["all-unlike", "more-shards-than-key-heads", "query-replicated"],
)
def test_operands_sharded_unlike(implementation, kv_heads, specs):
    operands, d_output = Shape(batch=4, q_length=16, qk_dim=16, kv_heads=kv_heads).draw()
    operands = place(operands | {"ids": IDS}, make_mesh(), **specs)
    check(implementation, operands, operands.pop("ids"), d_output, **OPTIONS)


@pytest.mark.thorough
def test_a_mesh_of_six_devices_and_a_batch_that_it_does_not_divide(implementation):
    mesh = Mesh(np.array(jax.devices("cpu")[5::-1]).reshape(2, 3), ("x", "y"))
    operands, d_output = Shape(batch=4, q_length=16, qk_dim=16, heads=6, kv_heads=2).draw()

    def attend(operands, _):
        uneven = NamedSharding(mesh, P("y", None, "x"))
        query = jax.lax.with_sharding_constraint(operands["query"], uneven)
        return checks.attention(implementation)(operands | {"query": query}, None)

    got = jax.jit(checks.both_passes(attend))(place(operands, mesh), None, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, np.ones((4, 16))))


@pytest.mark.parametrize(
    ("extra", "shape", "context", "guard"),
    [
        ("bias", (1, 4, 16, 16), legacy_context, dict(dp_resource="z", cp_resource="x")),
        ("bias", (4, 1, 16, 16), modern_context, None),
        ("sinks", (4,), legacy_context, {}),
        pytest.param("sinks", (4,), modern_context, None, marks=pytest.mark.smoke),
        pytest.param("bias", (1, 4, 16, 16), modern_context, {}, marks=pytest.mark.thorough),
        pytest.param(
            "sinks", (4,), modern_context, dict(cp_resource="y"), marks=pytest.mark.thorough
        ),
    ],
    ids=[
        *("bias-misleading-guard", "row-bias-no-guard", "sinks-empty-guard", "sinks-no-guard"),
        *("bias-empty-guard", "sinks-misleading-guard"),
    ],
)
def test_shared_gradients_ignore_the_guard(implementation, extra, shape, context, guard):
    operands, d_output = Shape(batch=4, q_length=16, qk_dim=16, extras={extra: shape}).draw()
    mesh = make_mesh()
    operands = place(operands, mesh, query=P("x", "y", "z"))
    with contextlib.ExitStack() as stack:
        stack.enter_context(context(mesh))
        if implementation == "te" and guard is not None:
            fields = inspect.signature(raw_te.module("sharding").MeshResource).parameters
            stack.enter_context(raw_te.guard(**{k: v for k, v in guard.items() if k in fields}))
        before = implementation == "te" and raw_te.module("sharding")._GLOBAL_MESH_RESOURCE
        check(implementation, operands, None, d_output, is_causal=True)
        assert implementation != "te" or raw_te.module("sharding")._GLOBAL_MESH_RESOURCE is before


def test_shard_map(implementation):
    shape = Shape(batch=4, q_length=16, qk_dim=16, extras={"sinks": (4,)})
    operands, d_output = shape.draw()
    specs = {name: P("z") if name == "sinks" else ALIKE for name in operands}
    mapping = dict(mesh=make_mesh(), in_specs=(specs, P(("x", "y"))), out_specs=ALIKE)
    attend = shard_map(checks.attention(implementation, **OPTIONS), **mapping)
    got = jax.jit(checks.both_passes(attend))(operands, IDS, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, IDS, **OPTIONS))


def test_shards_draw_different_dropout_masks(implementation):
    operands, d_output = dropout_problem(batch=2, heads=2)
    operands = place(operands, make_mesh(), query=P("x", None, "y"))
    options = dict(dropout_rate=0.25, dropout_key=jax.random.key(0))
    got = checks.prepared(implementation, operands, None, d_output, **options)(
        operands, None, d_output
    )
    kept = assert_dropped(got, d_output, np.ones((2, 64, 64), bool), 0.25)
    assert len({mask.tobytes() for mask in kept.reshape(4, -1)}) == 4


@pytest.mark.parametrize(
    "context",
    [
        pytest.param(modern_context, marks=pytest.mark.smoke),
        pytest.param(contextlib.nullcontext, marks=pytest.mark.thorough),
    ],
)
@needs.explicit_axes
def test_explicit_axes(implementation, context):
    mesh = make_mesh(axis_types=(jax.sharding.AxisType.Explicit,) * 3)
    operands, d_output = PACKED.draw()
    arrays = operands | {"ids": IDS, "d_output": d_output}
    spec = P("x", "y", "z")
    arrays = place(arrays, mesh, query=spec, d_output=spec, key=ALIKE, ids=P("y"))
    with context(mesh):
        ids, d_output = arrays.pop("ids"), arrays.pop("d_output")
        check(implementation, arrays, ids, d_output, **OPTIONS)


def test_one_query_in_each_row_of_a_sharded_batch(implementation):
    operands, d_output = Shape(4, 1, qk_dim=16).draw()
    operands = place(operands, make_mesh(), query=P("x"), key=P("x"), value=P("x"))
    check(implementation, operands, None, d_output)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@needs.explicit_axes
def test_a_mesh_in_context_that_no_operand_is_on(implementation, kind):
    operands, d_output = PACKED.draw()
    with modern_context(make_mesh(axis_types=(jax.sharding.AxisType[kind],) * 3)):
        check(implementation, operands, IDS, d_output, **OPTIONS)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        (Shape(4, 16, qk_dim=16, extras={"sinks": (4,)}), P("x")),
        (Shape(4, 16, qk_dim=16, extras={"bias": (1, 4, 16, 16)}), P("x")),
        (Shape(4, 16, qk_dim=16, kv_heads=1), P("x", None, "y")),
    ],
    ids=["sinks", "bias", "one-key-head"],
)
@needs.explicit_axes
def test_gradients_that_are_summed_over_explicit_axes(implementation, shape, spec):
    mesh = make_mesh(axis_types=(jax.sharding.AxisType.Explicit,) * 3)
    operands, d_output = shape.draw()
    arrays = place(operands | {"d": d_output}, mesh, query=spec, d=spec, key=P("x"))
    extras = dict(return_residual=True, return_max_logit=True)
    with modern_context(mesh):
        d_output = arrays.pop("d")
        check(implementation, arrays, None, d_output, is_causal=True, **extras)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@needs.some_axes
def test_a_shard_map_over_some_axes(implementation, kind):
    mesh = make_mesh(axis_types=(jax.sharding.AxisType[kind],) * 3)
    operands, d_output = Shape(4, 16, qk_dim=16, extras={"sinks": (4,)}).draw()
    spec, arrays = P("x", None, "y"), operands | {"d": d_output, "ids": IDS}
    arrays = place(arrays, mesh, query=spec, key=spec, value=spec, d=spec, ids=P("x"))
    specs = {name: P() if name == "sinks" else P("x") for name in operands}
    attend = jax.shard_map(
        checks.attention(implementation, **OPTIONS),
        mesh=mesh,
        in_specs=(specs, P("x")),
        out_specs=P("x"),
        axis_names={"x"},
    )
    with modern_context(mesh):
        ids, cotangent = arrays.pop("ids"), arrays.pop("d")
        passes = jax.jit(checks.both_passes(attend))
        if jax.__version_info__ < (0, 7) and (implementation, kind) != ("xla", "Auto"):
            with pytest.raises(UnsupportedError, match="Map over all axes"):
                passes(arrays, ids, cotangent)
            return
        got = passes(arrays, ids, cotangent)
    checks.assert_right(got, *checks.expected(operands, d_output, IDS, **OPTIONS))


@needs.some_axes
def test_axes_of_size_one_that_are_left_over_do_not_end_the_process(implementation):
    mesh = make_mesh((8, 1, 1))
    operands, d_output = Shape(8, 16, qk_dim=16).draw()

    def gradients(*axes):
        mapping = dict(mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names=set(axes))
        attend = jax.shard_map(checks.attention(implementation), **mapping)
        return jax.jit(checks.both_passes(attend))(operands, None, d_output)

    want = checks.expected(operands, d_output, np.ones((8, 16), int))
    with modern_context(mesh):
        checks.assert_right(gradients(*"xyz"), *want)
        if jax.__version_info__ >= (0, 7):
            checks.assert_right(gradients("x"), *want)
        else:
            with pytest.raises(UnsupportedError, match="Map over all axes"):
                gradients("x")


@needs.nested_shard_map
@pytest.mark.parametrize("where", ["inside", "around", "with-a-policy"])
@pytest.mark.parametrize("rate", [0.0, pytest.param(1e-9, marks=pytest.mark.thorough)])
def test_remat_with_a_shard_map_over_some_axes(implementation, where, rate):
    mesh = make_mesh(axis_types=(jax.sharding.AxisType.Auto,) * 3)
    operands, d_output = PACKED.draw()
    dropout = dict(dropout_rate=rate, dropout_key=jax.random.PRNGKey(0))
    attend = checks.attention(implementation, **OPTIONS, **dropout)
    mapping = dict(mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    if where == "inside":
        attend = jax.shard_map(jax.checkpoint(attend), **mapping)
    else:
        policy = jax.checkpoint_policies.save_only_these_names(*["context"] * (where != "around"))
        attend = jax.checkpoint(jax.shard_map(attend, **mapping), policy=policy)
    with modern_context(mesh):
        got = jax.jit(checks.both_passes(attend))(operands, IDS, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, IDS, **OPTIONS))


@needs.nested_shard_map
@pytest.mark.thorough
def test_the_names_of_automatic_axes_mean_nothing(implementation):
    operands, _ = PACKED.draw()

    def program(*names):
        auto = (jax.sharding.AxisType.Auto,) * 3
        mesh = Mesh(np.array(jax.devices("cpu")).reshape(2, 2, 2), ("x", *names), axis_types=auto)
        attend = checks.attention(implementation, **OPTIONS)
        mapped = jax.shard_map(
            attend, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"}
        )
        with modern_context(mesh):
            return re.findall(r"bf16\[[\d,]+\]", str(jax.make_jaxpr(mapped)(operands, IDS)))

    assert program("data", "model") == program("a", "b") == program("model", "data")


@needs.explicit_axes
@pytest.mark.parametrize("context", [modern_context, contextlib.nullcontext])
def test_the_gradient_of_a_scan_under_explicit_axes(implementation, context):
    mesh = make_mesh(axis_types=(jax.sharding.AxisType.Explicit,) * 3)
    operands, d_output = PACKED.draw()
    arrays = operands | {"ids": IDS, "d": d_output}
    arrays = place(arrays, mesh, query=ALIKE, key=ALIKE, value=ALIKE, d=ALIKE, ids=P("x"))

    def scanned(operands, ids):
        def layer(query, _):
            return checks.attention(implementation, **OPTIONS)(operands | {"query": query}, ids), ()

        return jax.lax.scan(layer, operands["query"], length=1)[0]

    with context(mesh):
        ids, cotangent = arrays.pop("ids"), arrays.pop("d")
        got = jax.jit(checks.both_passes(scanned))(arrays, ids, cotangent)
    checks.assert_right(got, *checks.expected(operands, d_output, IDS, **OPTIONS))


@needs.explicit_axes
def test_an_axis_of_size_one_shards_no_tokens(implementation, caplog):
    placement.say_that_rows_are_gathered.cache_clear()
    mesh = make_mesh((2, 1, 4), axis_types=(jax.sharding.AxisType.Explicit,) * 3)
    operands = jax.device_put(PACKED.draw()[0], NamedSharding(mesh, P("x", "y")))
    with modern_context(mesh):
        jax.jit(checks.attention(implementation)).lower(operands, None)
    assert "pass context_parallel" not in caplog.text


@pytest.mark.parametrize(("batch", "heads"), [(1, 2), (2, 1), (1, 1)])
def test_sharded_tokens_share_other_work_out_or_the_log_says_so(
    implementation, batch, heads, caplog
):
    placement.say_that_rows_are_gathered.cache_clear()
    operands, _ = Shape(batch, 16, heads=heads, qk_dim=16).draw()
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("x",))
    sharded = jax.device_put(operands, NamedSharding(mesh, P(None, "x")))
    attend = checks.attention(implementation)
    want = checks.expected(operands, operands["query"], np.ones((batch, 16)))
    checks.assert_right({"output": attend(sharded, None)}, *want)
    assert ("pass context_parallel" in caplog.text) == (implementation == "xla" or batch == heads)
    if implementation == "te":
        text = checks.compiled("te", attend, sharded, None, backward=False).as_text()
        assert re.search(r"bf16\[1,16,1,16\].*te_fused_attn_forward", text)
