"""The routes of a GPU without a packed kernel, and polyfills together with JAX's transformations.

The `a100` fixture only changes the plan. On a real kernel, those routes run on the GPU at hand.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from harness import checks
from harness.checks import Shape
from harness.environment import current
from te_compat import UnsupportedError, segment_descriptor
from te_compat._src.te import bindings
from te_compat._src.te.polyfills import halved_rows
from te_compat.flax import DotProductAttention
from tests import needs

pytestmark = pytest.mark.te

SHAPE = Shape(kv_heads=2)
RIGHT_PADDED = (np.arange(136) < np.c_[[136, 0, 77]]).astype(np.int32)
DENSE = "a dense mask as the bias"


def run(attend, operands, segments, d_output):
    backward = checks.has_backward("te")
    passes = checks.both_passes(attend, backward)
    program = checks.compiled("te", passes, operands, segments, d_output, backward=backward)
    return program(operands, segments, d_output)


@pytest.mark.parametrize(
    "form", ["descriptor", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("ids", "mask"))]
)
def test_one_right_padded_document_runs_unpacked(a100, plans, form, record_outcome):
    operands, d_output = SHAPE.draw()
    attend = checks.attention(
        "te", is_causal=True, max_segments_per_seq=1 if form == "ids" else None
    )
    segments = segment_descriptor(RIGHT_PADDED, layout="bshd") if form != "ids" else RIGHT_PADDED
    want, visible = checks.expected(operands, d_output, RIGHT_PADDED, is_causal=True)
    if form == "mask":
        layer = DotProductAttention(64, 4, attn_mask_type="padding_causal", implementation="te")
        attend, segments = lambda x, mask: layer.apply({}, **x, mask=mask), ~visible[:, None]
    checks.assert_right(run(attend, operands, segments, d_output), want, visible)
    assert plans[-1].kernel.startswith("unpacked") and DENSE not in plans[-1].polyfills
    if form == "ids":
        record_outcome("A100's route, one document")


@pytest.mark.parametrize(("limit", "polyfill"), [(3, "a row for each document"), (None, DENSE)])
def test_packed_input_runs_unpacked(a100, plans, limit, polyfill, record_outcome):
    shape = Shape(kv_heads=2, extras={"sinks": (4,)})
    options = dict(is_causal=True, max_segments_per_seq=limit, return_residual=True)
    operands, d_output = shape.draw()
    ids = checks.random_ids(np.random.default_rng(3), shape, 3)
    with jax.numpy_rank_promotion("raise"):
        program = checks.prepared("te", operands, ids, d_output, **options)
    want = checks.expected(operands, d_output, ids, **options)
    if limit is None:  # Under a dense mask the kernel reads the padding too.
        for array in operands["query"], operands["key"], operands["value"], d_output:
            array[ids <= 0] = np.nan
    checks.assert_right(program(operands, ids, d_output), *want)
    assert polyfill in plans[-1].polyfills and "sm80" in plans[-1].reason

    ids[0, :4] = 0, -1, 5, 5
    got = program(operands, ids, d_output)
    assert np.isnan(checks.as_float(got["output"][0, 2])).all() and np.isnan(got["lse"][0, 2]).all()
    got.pop("sinks", None)  # That gradient is the whole batch's.
    checks.assert_right(got, *want, rows=[1, 2])
    record_outcome(f"A100's route, {'few' if limit else 'any'} documents")


@pytest.mark.thorough
def test_a_small_batch_without_a_limit_runs_as_a_mask(plans):
    shape, rng = Shape(q_length=384, kv_heads=2), np.random.default_rng(0)
    (operands, d_output), ids = shape.draw(), checks.random_ids(rng, shape, 200)
    got = run(checks.attention("te", is_causal=True), operands, ids, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, ids, is_causal=True))
    assert plans[-1].polyfills[-1] == DENSE and plans[-1].reason.startswith("that is faster")


@pytest.fixture
def implementation():
    return "te"


@pytest.mark.modelled
@pytest.mark.thorough
def test_a_mask_that_would_be_too_large_is_refused_and_the_way_out_works(a100):
    x = jax.ShapeDtypeStruct((8, 8192, 32, 64), jnp.bfloat16)
    ids = jax.ShapeDtypeStruct((8, 8192), jnp.int32)
    assert jax.eval_shape(checks.attention("te"), dict(query=x, key=x, value=x), ids).ndim == 4
    arguments = dict(query=x, key=x, value=x), (ids, ids)  # Cross-attention cannot be halved.
    with pytest.raises(UnsupportedError, match=r'(?s)2\*\*31 logits.*sm80.*\("te", "xla"\)'):
        jax.eval_shape(checks.attention("te"), *arguments)
    assert jax.eval_shape(checks.attention(("te", "xla")), *arguments).shape == x.shape
    assert jax.eval_shape(checks.attention("te", max_segments_per_seq=1), *arguments).ndim == 4


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.thorough
def test_alibi_in_float32_is_not_rounded(packed):
    shape = Shape(batch=1, q_length=1024, heads=2, extras={"sinks": (2,)} if packed else {})
    operands, d_output = shape.draw()
    operands["bias"] = 0.5 * np.arange(1024, dtype=np.float32)
    ids = np.int32([[1] * 700 + [2] * 324])
    options = dict(is_causal=True, return_residual=packed, return_max_logit=packed)
    got = run(checks.attention("te", **options), operands, ids if packed else None, d_output)
    checks.assert_right(
        got, *checks.expected(operands, d_output, ids if packed else ids > 0, **options)
    )


def test_a_query_whose_bias_hides_every_key_sees_nothing():
    operands, d_output = Shape(batch=2, q_length=128, heads=2).draw()
    operands["bias"] = np.where(np.tri(128, k=-1), 0, -np.inf).astype(d_output.dtype)
    for options in {}, dict(return_residual=True):
        got = run(checks.attention("te", **options), operands, None, d_output)
        checks.assert_right(got, *checks.expected(operands, d_output, np.ones((2, 128)), **options))


@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.parametrize("extras", [{"sinks": (4,)}, {"sinks": (4,), "bias": (4, 1, 24)}], ids=len)
def test_polyfills_compose_with_sharding_vmap_and_remat(a100, extras):
    shape = Shape(batch=2, q_length=24, kv_heads=2, qk_dim=12, v_dim=20, extras=extras)
    options = dict(local_window_size=(5, 2), max_segments_per_seq=3, return_residual=True)
    operands, d_output = shape.draw()
    ids = checks.random_ids(np.random.default_rng(3), shape, 3)
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
    query = jax.device_put(operands["query"], NamedSharding(mesh, P("x", None, "y")))

    def attend(*arguments):
        mapped = jax.vmap(jax.checkpoint(checks.attention("te", **options)))
        return jax.tree.map(lambda x: x[0], mapped(*jax.tree.map(lambda x: x[None], arguments)))

    got = run(attend, operands | {"query": query}, ids, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, ids, **options))


@pytest.mark.thorough
@pytest.mark.parametrize("window", [(20, None), (None, 9)], ids=str)
@pytest.mark.usefixtures("fresh_plans")
def test_a_window_is_closed_for_a_gate_that_takes_no_open_one(monkeypatch, plans, window):
    """AMD's is such a gate. On a real kernel, the route runs on the GPU at hand."""
    gate = bindings.ask_gate
    monkeypatch.setattr(bindings, "ask_gate", lambda x: "" if -1 in (x.window or ()) else gate(x))
    operands, d_output = SHAPE.draw()
    ids = checks.random_ids(np.random.default_rng(0), SHAPE, 4)
    got = run(checks.attention("te", local_window_size=window), operands, ids, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, ids, local_window_size=window))
    assert ("a bound on both sides of the window" in plans[-1].polyfills) != current.before("2.12")


@pytest.mark.parametrize(
    ("length", "window"),
    [
        (300, (None, 0)),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [(600, (300, 0)), (1100, (40, None))]
        ),
    ],
    ids=str,
)
@pytest.mark.usefixtures("fresh_plans")
def test_long_packed_rows_are_halved(a100, monkeypatch, plans, record_outcome, length, window):
    monkeypatch.setattr(halved_rows, "CHUNK", 128)
    shape, rng = (
        Shape(q_length=length, kv_heads=2, extras={"sinks": (4,)}),
        np.random.default_rng(3),
    )
    ids = checks.random_ids(rng, shape, 9)
    ids[0], ids[1, :256], ids[1, 256:258] = 1, 5, 6
    ids[1] = np.maximum(ids[1], 0)
    options = dict(local_window_size=window, max_segments_per_seq=12, return_residual=True)
    checks.checked("te", *shape.draw(), ids, {}, **options)
    assert "rows halved down to small dense masks" in plans[-1].polyfills
    record_outcome("A100's route, long rows")


@pytest.mark.thorough
@needs.descriptor
@pytest.mark.usefixtures("fresh_plans")
def test_a_traced_descriptor_is_halved_if_its_sides_are_equal(a100, monkeypatch, plans):
    monkeypatch.setattr(halved_rows, "CHUNK", 128)
    operands, d_output = Shape(batch=1, q_length=300, heads=2).draw()
    ids, other = (np.repeat([1, 2], [n, 300 - n])[None] for n in (200, 90))
    options = dict(is_causal=True, max_segments_per_seq=5)
    program = checks.prepared("te", operands, segment_descriptor((ids, ids)), d_output, **options)
    assert "halved" in plans[-1].kernel
    for sides in (ids, ids), (ids, other):
        got = program(operands, segment_descriptor(sides), d_output)
        checks.assert_right(got, *checks.expected(operands, d_output, sides, **options))
