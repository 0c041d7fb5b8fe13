"""`te_compat.flax.DotProductAttention`: TransformerEngine's spelling, and dense masks."""

import dataclasses
import inspect
import runpy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from harness import checks, gaps, raw_te
from harness.checks import Shape
from harness.environment import current
from matrix import ROOT
from te_compat import (
    ArgumentError,
    ContextParallel,
    SegmentError,
    UnsupportedError,
    segment_descriptor,
)
from te_compat._src import reference
from te_compat._src.layers import dense_masks, mask_documents
from te_compat._src.mask import Band
from te_compat._src.segments.spans import RowLengths
from te_compat._src.te.polyfills import mask_as_bias
from te_compat.flax import DotProductAttention
from tests import cases, needs
from tests.context import make_mesh
from tests.meshes import legacy_context, on_a_mesh, shard_map

SMALL = Shape(batch=2, q_length=8)
OPERANDS, D_OUTPUT = SMALL.draw()
QKV = tuple(OPERANDS.values())
IDS = cases.GOOD[6].ids
ONES = np.ones((2, 8), int)


def make(implementation="xla", **fields):
    fields = dict(head_dim=64, num_attention_heads=4, implementation=implementation) | fields
    return DotProductAttention(**fields)


def run(implementation, attend, operands, segments, uses=""):
    backward = checks.has_backward(implementation, uses)
    passes = checks.both_passes(attend, backward)
    program = checks.compiled(
        implementation, passes, operands, segments, D_OUTPUT, backward=backward
    )
    return program(operands, segments, D_OUTPUT)


def assert_output(output, ids, operands=OPERANDS, **options):
    checks.assert_right({"output": output}, *checks.expected(operands, D_OUTPUT, ids, **options))


@pytest.mark.smoke
def test_packed_input_through_a_descriptor(implementation, record_outcome):
    layer = make(
        implementation,
        attn_mask_type="padding_causal",
        qkv_layout="THD_THD_THD",
        max_segments_per_seq=3,
    )
    got = run(
        implementation,
        lambda x, ids: layer.apply({}, **x, sequence_descriptor=segment_descriptor(ids)),
        OPERANDS,
        IDS,
    )
    checks.assert_right(got, *checks.expected(OPERANDS, D_OUTPUT, IDS, is_causal=True))
    record_outcome("flax layer")


@pytest.mark.parametrize("layout", ["t3hd", "THD_T2HD", "bs3hd", "bshd_bs2hd", "thd_thd_thd"])
@pytest.mark.parametrize("transposed", [False, True])
def test_layouts(layout, transposed):
    arrays = QKV
    if "3" in layout:
        arrays = np.stack(QKV, axis=2), None, None
    elif "2" in layout:
        arrays = QKV[0], np.stack(QKV[1:], axis=2), None

    def swapped(tree):
        return jax.tree.map(lambda x: x.swapaxes(0, 1), tree) if transposed else tree

    layer = make(qkv_layout=layout, transpose_batch_sequence=transposed)
    assert_output(swapped(layer.apply({}, *swapped(arrays), IDS)), IDS, is_causal=True)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (dict(attn_mask_type="no_mask", window_size=(-1, -1), dtype=jnp.bfloat16), {}),
        (dict(attn_mask_type="padding", window_size=[1, 2]), dict(local_window_size=(1, 2))),
        (dict(window_size=(2, -1), float32_logits=True), dict(local_window_size=(2, 0))),
        (dict(head_dim=1, scale_factor=0.3), dict(is_causal=True, scale=0.3)),
        (dict(attention_dropout=0.5), dict(is_causal=True)),
    ],
)
def test_fields(fields, options):
    assert_output(make(**fields).apply({}, *QKV, deterministic=True), ONES, **options)


def test_bias_and_off_by_one_softmax():
    bias = np.random.default_rng(0).normal(size=(1, 4, 8, 8)).astype(np.float32) * 4
    for kind, factor in (None, 1), ("post_scale_bias", 1), ("PRE_SCALE_BIAS", 1 / 8):
        output = make(attn_bias_type=kind, softmax_type="off_by_one").apply({}, *QKV, None, bias)
        operands = OPERANDS | {"bias": bias * factor, "sinks": np.zeros(4)}
        assert_output(output, ONES, operands, is_causal=True)


def test_dropout_draws_from_the_named_stream():
    layer = make(attention_dropout=0.5, dropout_rng_name="aqt")
    a, b, c = (layer.apply({}, *QKV, rngs={"aqt": jax.random.key(seed)}) for seed in (0, 0, 1))
    assert (a == b).all() and (a != c).any()


@pytest.mark.parametrize("name", ["context", "attention"])
@pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("te", marks=[pytest.mark.te, pytest.mark.thorough])]
)
def test_remat_policies_find_the_checkpoint_name(implementation, name):
    layer = make(implementation, **({} if name == "context" else {"context_checkpoint_name": name}))

    def outputs_kept(policy_name):
        policy = jax.checkpoint_policies.save_only_these_names(policy_name)
        attend = jax.checkpoint(lambda *qkv: layer.apply({}, *qkv), policy=policy)
        return len(jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(attend, *QKV)[1])))

    if not gaps.refusal(implementation, "backward", lambda: outputs_kept(name)):
        statistics = 1 if implementation == "te" else 3
        assert outputs_kept(name) == outputs_kept("other") + 1 + statistics


def test_the_stored_form_of_learnable_sinks():
    """These names are in users' checkpoints."""
    layer = make(softmax_type="learnable")
    ((scope, parameters),) = layer.init(jax.random.key(0), *QKV)["params"].items()
    assert (scope, list(parameters)) == ("_FusedDotProductAttention_0", ["softmax_offset"])
    box = parameters["softmax_offset"]
    assert (box.names, box.value.shape) == ((None, "nvte_head", None, None), (1, 4, 1, 1))
    sinks = np.float32([0, 1, 2, 3])
    for scope in "_FusedDotProductAttention_0", "_UnfusedDotProductAttention_0":
        stored = {"params": {scope: {"softmax_offset": sinks.reshape(1, 4, 1, 1)}}}
        assert_output(layer.apply(stored, *QKV), ONES, OPERANDS | {"sinks": sinks}, is_causal=True)


@pytest.mark.te
def test_it_has_every_field_and_argument_of_tes_layer():
    theirs = raw_te.module("flax").DotProductAttention
    for names in (
        lambda layer: {field.name for field in dataclasses.fields(layer)},
        lambda layer: set(inspect.signature(layer.__call__).parameters),
    ):
        assert names(theirs) <= names(DotProductAttention)


@pytest.mark.te
@needs.own_axis_names
@needs.te_from("2.10", "a learnable softmax")
def test_a_checkpoint_of_tes_layer_loads():
    fields = dict(head_dim=64, num_attention_heads=4, num_gqa_groups=4, softmax_type="learnable")
    typed = {"dtype": jnp.bfloat16} if current.before("2.12") else {}
    theirs = raw_te.module("flax").DotProductAttention(
        **fields, **typed, transpose_batch_sequence=False
    )
    with raw_te.guard(), warnings.catch_warnings():
        # TE takes None for a mask, and deprecates masks.
        warnings.filterwarnings("ignore", ".*mask", DeprecationWarning)
        shapes = jax.eval_shape(theirs.init, jax.random.key(0), *QKV)
    layer = make("te", **fields)
    assert jax.eval_shape(layer.init, jax.random.key(0), *QKV) == shapes

    def attend(x, _):
        stored = jax.tree.map(lambda leaf: x["sinks"].reshape(leaf.shape), shapes)
        return layer.apply(stored, x["query"], x["key"], x["value"])

    operands = OPERANDS | {"sinks": np.float32([0, 1, 2, 3])}
    want = checks.expected(operands, D_OUTPUT, ONES, is_causal=True)
    checks.assert_right(run("te", attend, operands, None), *want)


@pytest.mark.parametrize(
    "fields",
    [
        dict(implementation="cudnn"),
        dict(max_segments_per_seq=0),
        dict(context_parallel_strategy="rnig"),
        dict(context_parallel="context"),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_init_hides_no_mistake_in_the_fields(fields):
    with pytest.raises(ArgumentError, match=next(iter(fields))):
        make(**fields).init(jax.random.key(0), *QKV, IDS[:1])


def test_init_hides_no_bad_row():
    with pytest.raises(SegmentError, match="limit 1"):
        make(max_segments_per_seq=1).init(jax.random.key(0), *QKV, IDS)


def test_one_query_must_say_where_it_stands():
    with pytest.raises(ArgumentError, match="padding_causal_bottom_right"):
        make().apply({}, QKV[0][:, :1], *QKV[1:])


def test_the_largest_logit_follows_the_output(implementation):
    output, largest = make(implementation, return_max_logit=True).apply({}, *QKV, IDS)
    want = checks.expected(OPERANDS, D_OUTPUT, IDS, is_causal=True, return_max_logit=True)
    checks.assert_right({"output": output, "max_logit": largest}, *want)


@pytest.mark.nnx
def test_through_the_nnx_bridge_with_stand_ins_that_do_not_fit():
    from flax import nnx

    layer = nnx.bridge.ToNNX(make(softmax_type="learnable"), rngs=nnx.Rngs(0))
    described = segment_descriptor(IDS)
    layer.lazy_init(*(x[:1] for x in QKV), sequence_descriptor=described)
    assert [x.shape for x in jax.tree.leaves(nnx.state(layer, nnx.Param))] == [(1, 4, 1, 1)]
    output = layer(*QKV, sequence_descriptor=described)
    assert_output(output, IDS, OPERANDS | {"sinks": np.zeros(4)}, is_causal=True)


@on_a_mesh
@pytest.mark.nnx
@pytest.mark.thorough
def test_the_example(implementation):
    example = runpy.run_path(ROOT / "examples" / "maxtext_block.py")
    batch = example["load"]()

    def output():
        return example["run"](batch, jax.devices("cpu")[:2], implementation)

    if not gaps.refusal(implementation, "steps window", output):
        operands = dict(zip(OPERANDS, batch, strict=False))
        want = checks.expected(operands, batch[0], batch[3], local_window_size=(31, 0))
        checks.assert_right({"output": output()}, *want)


@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_tes_fields_and_our_object_mean_the_same_order(layout):
    cp = ContextParallel("context", 2, strategy="all_gather", layout=layout)
    fields = dict(context_parallel_axis="context", context_parallel_causal_load_balanced=True)
    spelled = make(qkv_layout="_".join([layout] * 3), **fields)
    with legacy_context(make_mesh(2)):
        outputs = [spelled.apply({}, *map(cp.reorder, QKV))]
    outputs.append(make(context_parallel=cp).apply({}, *map(cp.reorder, QKV)))
    for output in outputs:
        assert_output(cp.restore(output), ONES, is_causal=True)


@pytest.mark.parametrize(
    ("fields", "call", "error", "message"),
    [
        (dict(score_mod=abs), {}, UnsupportedError, "score_mod"),
        ({}, dict(score_mod_tensors={}), UnsupportedError, "score_mod"),
        (dict(attn_mask_type="casual"), {}, ArgumentError, "attn_mask_type must be"),
        (dict(qkv_layout="t3hd"), {}, ArgumentError, r"\[batch, length, 3,"),
        (dict(window_size=3), {}, ArgumentError, r"\(left, right\)"),
        (dict(dtype=jnp.float32), {}, ArgumentError, "Leave dtype out"),
        (dict(head_dim=32), {}, ArgumentError, "pass scale_factor"),
        (dict(attn_bias_type="no_bias"), dict(bias=np.zeros((8, 8))), ArgumentError, "has a bias"),
        ({}, dict(mask=IDS, sequence_descriptor=IDS), ArgumentError, "one of them"),
        ({}, dict(mask=np.zeros((2, 3, 8, 8), bool)), ArgumentError, "must broadcast"),
        ({}, dict(mask=np.zeros((8, 8), bool)), ArgumentError, "must broadcast"),
        ({}, dict(mask=np.zeros((2, 1, 8, 8))), TypeError, "pass mask == 0"),
        (dict(context_parallel_causal_load_balanced=True), {}, ArgumentError, "no axis is named"),
        (
            dict(context_parallel=ContextParallel("x", 2), context_parallel_axis="x"),
            {},
            ArgumentError,
            "stands in",
        ),
        (
            dict(context_parallel=ContextParallel("x", 2, strategy="ring")),
            dict(mask=np.eye(8, dtype=bool)[None, None]),
            UnsupportedError,
            "dense mask",
        ),
    ],
)
def test_bad_fields_and_arguments(fields, call, error, message):
    with pytest.raises(error, match=message):
        make(**fields).apply({}, *QKV, **call)


PADDING_AS_A_BLOCK = reference.visibility(np.int32([[1] * 5 + [2] * 3, [1] * 8]), is_causal=True)
WINDOW_OF_THREE = reference.visibility(IDS, local_window_size=(2, 0))
LEFT_PADDED = np.broadcast_to(np.arange(8) >= np.c_[[3, 0]][:, None], (2, 8, 8))
WITH_A_HOLE = PADDING_AS_A_BLOCK.copy()
WITH_A_HOLE[1, 6, 2] = False


def masked(implementation, allowed, window, layer=None):
    """What the layer gives for a traced mask, and what it should."""
    layer = (layer or make(implementation)).clone(window_size=(window or -1, 0))
    hidden = np.uint8(~allowed[:, None, None])
    got = run(implementation, lambda x, mask: layer.apply({}, **x, mask=mask), OPERANDS, hidden)
    options = dict(mask=allowed[:, None], local_window_size=(window, 0))
    return got, checks.expected(OPERANDS, D_OUTPUT, ONES, **options)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("allowed", "window"),
    [(PADDING_AS_A_BLOCK, None), (LEFT_PADDED, None), (WINDOW_OF_THREE, 3), (WITH_A_HOLE, None)],
    ids=["padding-as-a-block", "left-padding", "narrower-window", "hole"],
)
def test_a_dense_mask_is_honoured(implementation, allowed, window):
    got, want = masked(implementation, allowed, window)
    checks.assert_right(got, *want)
    layer = make(implementation, window_size=(window or -1, 0))
    checks.assert_right({"output": layer.apply({}, *QKV, ~allowed[:, None])}, *want)


@pytest.mark.te
@pytest.mark.thorough
@pytest.mark.parametrize(("allowed", "window"), [(WINDOW_OF_THREE, 3), (WITH_A_HOLE, None)])
@pytest.mark.parametrize("asked", ["te", None])
def test_a_large_traced_mask_is_honoured(monkeypatch, allowed, window, asked):
    monkeypatch.setattr(dense_masks, "_MOST_LOGITS", 0)
    got, want = masked("te", allowed, window, make(asked))
    checks.assert_right(got, *want)


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.parametrize("outside", ["vmap", "shard_map"])
def test_mapped_masks_that_need_different_routes_work_on_shards(outside):
    def attend(operands, hidden):
        return make("te").apply({}, **operands, mask=hidden)

    def on_shards(function, spec):
        return shard_map(function, mesh=make_mesh(1), in_specs=spec, out_specs=spec)

    if outside == "vmap":
        mapped = jax.vmap(on_shards(attend, PartitionSpec("data")))
    else:
        mapped = on_shards(jax.vmap(attend), PartitionSpec(None, "data"))
    allowed = np.stack([PADDING_AS_A_BLOCK, WITH_A_HOLE])[:, :, None]
    operands, d_output = jax.tree.map(lambda x: jnp.stack([x, x]), (OPERANDS, D_OUTPUT))
    got = jax.jit(checks.both_passes(mapped, checks.has_backward("te")))(
        operands, ~allowed, d_output
    )
    for at, mask in enumerate(allowed):
        want = checks.expected(OPERANDS, D_OUTPUT, ONES, mask=mask, is_causal=True)
        checks.assert_right({name: array[at] for name, array in got.items()}, *want)


@pytest.mark.te
@pytest.mark.usefixtures("a100")
@pytest.mark.filterwarnings("ignore::te_compat.FallbackWarning")
def test_where_a_mask_would_be_too_large_no_limit_is_made_up(monkeypatch, fresh_plans):
    monkeypatch.setattr(mask_as_bias, "_MOST_LOGITS", 0)
    assert_output(jax.jit(make(None).apply)({}, *QKV, IDS), IDS, is_causal=True)
    with pytest.raises(UnsupportedError, match="max_segments_per_seq of at most 4"):
        jax.jit(make("te").apply)({}, *QKV, IDS)


@pytest.mark.parametrize(
    "options", [{}, dict(is_causal=True), dict(local_window_size=(1, 2))], ids=str
)
def test_the_documents_read_from_a_mask_say_all_that_it_says(options):
    rng, shape = np.random.default_rng(0), Shape(batch=400, q_length=8, kv_length=8)
    ids = checks.random_ids(rng, shape, 3)
    allowed = np.concatenate(
        [
            reference.visibility(ids[:50]),
            reference.visibility(ids[50:100], **options),
            reference.visibility(checks.random_pairs(rng, shape, 3))[:150],
            reference.visibility(ids[250:]) ^ (rng.random((150, 8, 8)) < 0.02),
        ]
    )
    band = Band(*options.get("local_window_size", (None, 0 if options else None)))
    found, bad = mask_documents.documents(allowed, band, band, RowLengths(), None)
    assert not bad[:100].any() and 20 < bad.sum() < 280
    meant = allowed & reference.visibility(shape.unpacked_ids(), **options)
    assert (reference.visibility(found, **options) == meant)[~bad].all()


def test_a_padding_mask_is_aligned_bottom_right_by_its_lengths():
    ids = tuple((np.arange(8) < np.array(n)[:, None]).astype(int) for n in ([3, 8], [6, 5]))
    layer = make(attn_mask_type="padding_causal_bottom_right")
    output = layer.apply({}, *QKV, ~reference.visibility(ids)[:, None])
    assert_output(output, ids, is_causal=True, causal_alignment="bottom_right")


def test_a_reordered_mask_has_the_diagonal_of_the_original():
    parallel, ids = ContextParallel("x", 2), (ONES, np.int32(np.arange(8) < np.c_[[5, 8]]))
    hidden = ~reference.visibility(ids)[:, None]
    hidden = parallel.reorder(parallel.reorder(hidden, seq_dim=2), seq_dim=3)
    layer = make(attn_mask_type="padding_causal_bottom_right", context_parallel=parallel)
    output = parallel.restore(layer.apply({}, *map(parallel.reorder, QKV), hidden))
    assert_output(output, ids, is_causal=True, causal_alignment="bottom_right")


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_key_hidden_in_one_row_moves_no_diagonal(implementation, is_traced):
    operands, d_output = Shape(batch=2, q_length=4, kv_length=12).draw()
    ids = np.ones((2, 4), int), (np.arange(12) < np.c_[[8, 12]]).astype(int)
    layer = make(implementation, attn_mask_type="padding_causal_bottom_right")
    attend = jax.jit(layer.apply) if is_traced else layer.apply
    allowed = reference.visibility(ids)[:, None]
    for allowed[1, 0, :, 5] in True, False:
        options = dict(is_causal=True, causal_alignment="bottom_right", mask=allowed)
        output = attend({}, *operands.values(), ~allowed)
        checks.assert_right(
            {"output": output}, *checks.expected(operands, d_output, ids, **options)
        )
