"""TransformerEngine's attention functions under the patch, held to the oracle."""

import inspect
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks, gaps
from harness.environment import current
from te_compat import (
    ArgumentError,
    FallbackWarning,
    SegmentError,
    UnsupportedError,
    segment_descriptor,
)
from te_compat._src.te.loading import unpatched
from tests import needs
from tests.patch import calls
from tests.patch.calls import OPERANDS, PACKED, PADDED, SHAPE, WHOLE, by_ids, hidden

pytestmark = [pytest.mark.te, pytest.mark.usefixtures("te")]
QKV = OPERANDS["query"], OPERANDS["key"], OPERANDS["value"]


@pytest.mark.smoke
def test_each_spelling_of_ids_reaches_the_kernel(plans):
    for keywords in {"segment_pos": None}, {"is_thd": True, "is_segment_ids_reordered": False}:
        described = by_ids(PACKED, **keywords)
        assert described.segment_pos[0][0, 50] == (0 if "is_thd" in keywords else 50)
    jax.eval_shape(partial(calls.packed_attn, described=described), OPERANDS)
    assert [bool(plan.kernel) for plan in plans] == [True]


def test_ids_that_te_misreads_are_right():
    calls.check(lambda operands, ids: calls.packed_attn(operands, by_ids(ids)), PACKED, PACKED)


@pytest.mark.thorough
def test_fused_attn_thd_with_stacked_arrays_and_a_window(te):
    lengths = np.int32([[50, 30, 40], [60, 60, -1]])
    offsets = np.int32([[0, 50, 80, 120], [8, 68, 128, -1]])

    def attend(operands, arrays):
        qkv = jnp.stack([operands[name] for name in ("query", "key", "value")], axis=2)
        types = te.AttnBiasType.NO_BIAS, te.AttnMaskType.PADDING_CAUSAL_MASK, te.QKVLayout.T3HD
        lengths, offsets = arrays
        where = lengths, lengths, offsets, offsets
        return te.fused_attn_thd((qkv,), None, *where, None, *types, 0.125, 0.0, True, 3, (9, 0))

    calls.check(attend, (lengths, offsets), PACKED, local_window_size=(9, 0))


@pytest.mark.parametrize(
    "layout", [pytest.param("BS3HD", marks=pytest.mark.thorough), "BSHD_BS2HD"]
)
def test_stacked_operands_reach_the_kernel_as_one_array(layout, plans):
    def attend(operands, _):
        arrays, at = [operands[name] for name in ("query", "key", "value")], int(layout != "BS3HD")
        qkv = *arrays[:at], jnp.stack(arrays[at:], axis=2)
        return calls.fused_attn(operands, None, "CAUSAL", layout, qkv=qkv)

    calls.check(attend, None, WHOLE)
    assert "stacked" in plans[0].kernel


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["ids", "mask"])
def test_an_unpacked_layout_is_right_with_and_without_documents(form):
    describe = by_ids if form == "ids" else hidden
    for ids in PADDED, PACKED:
        calls.check(calls.fused_attn, describe(ids), ids)


@pytest.mark.thorough
def test_lengths_with_the_last_diagonal_and_nan_in_the_padding(te):
    q_ids, kv_ids = np.int32(np.arange(128) < np.c_[[20, 70]]), PADDED
    lengths = te.SequenceDescriptor.from_seqlens((q_ids.sum(1), kv_ids.sum(1)))
    spoiled = OPERANDS | {"value": checks.with_nan_at(kv_ids == 0, OPERANDS["value"])}
    got = jax.jit(partial(calls.fused_attn, mask_type="PADDING_CAUSAL_BOTTOM_RIGHT"))(
        spoiled, lengths
    )
    options = dict(is_causal=True, causal_alignment="bottom_right")
    checks.assert_right(
        {"output": got}, *checks.expected(OPERANDS, got, (q_ids, kv_ids), **options)
    )


@pytest.mark.thorough
def test_sinks_and_a_shared_bias_have_their_gradients(te):
    operands, _ = replace(SHAPE, extras={"sinks": (4,)}).draw()

    def with_sinks(operands, _):
        kind, offset = te.AttnSoftmaxType.LEARNABLE_SOFTMAX, operands["sinks"].reshape(1, 4, 1, 1)
        return calls.fused_attn(operands, None, "CAUSAL", softmax_type=kind, softmax_offset=offset)

    def with_bias(operands, _):
        kind = te.AttnBiasType.POST_SCALE_BIAS
        return calls.fused_attn(
            operands, None, "CAUSAL", attn_bias_type=kind, bias=operands["bias"]
        )

    calls.check(with_sinks, None, WHOLE, operands=operands)
    operands, _ = replace(SHAPE, extras={"bias": (1, 1, 128, 128)}).draw()
    calls.check(with_bias, None, WHOLE, operands=operands, uses="bias")


@pytest.mark.thorough
def test_one_document_too_many_is_loud_and_spoils_no_other_row():
    attend = partial(calls.packed_attn, max_segments_per_seq=2)
    with pytest.raises(SegmentError, match="row 0"):
        attend(OPERANDS, by_ids(PACKED))
    got = checks.as_float(jax.jit(attend)(OPERANDS, by_ids(PACKED)))
    assert np.isnan(got[0, :120]).all() and np.isfinite(got[1]).all()


@pytest.mark.thorough
def test_a_row_that_our_descriptor_found_bad_is_not_taken_for_padding():
    def attend(ids):
        return calls.fused_attn(OPERANDS, segment_descriptor(ids, layout="bshd"))

    got = checks.as_float(jax.jit(attend)(np.stack([PACKED[0], PADDED[0]])))
    assert np.isnan(got[0, :120]).all() and np.isfinite(got[1]).all()


@pytest.mark.thorough
def test_dropout_follows_the_seed_and_is_off_outside_training():
    def attend(seed, is_training=True):
        options = dict(seed=seed, dropout_probability=0.5, is_training=is_training)
        return checks.as_float(calls.fused_attn(OPERANDS, None, "CAUSAL", **options))

    # TransformerEngine's own backward pass drops weights even outside training.
    options = dict(mask_type="CAUSAL", dropout_probability=0.5, is_training=False)
    calls.check(partial(calls.fused_attn, **options), None, WHOLE)
    plain = attend(None, is_training=False)
    for seed in jax.random.split(jax.random.PRNGKey(0), 8), jax.random.key(1):
        assert np.abs(attend(seed) - plain).max() > 0.5
    with pytest.raises(ArgumentError, match="needs a seed"):
        attend(None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(qkv=QKV[:2]), "tuple of 3 arrays"),
        (dict(softmax_offset=np.zeros((1, 4, 1, 1))), "softmax_type is not given, but"),
        (dict(softmax_type="learnable"), "has no softmax_offset"),
        (dict(bias=np.zeros((1, 4, 128, 128))), "attn_bias_type is 'no_bias'"),
    ],
)
def test_no_argument_is_dropped(changes, message):
    with pytest.raises(ArgumentError, match=message):
        calls.fused_attn(OPERANDS, None, "CAUSAL", **changes)


def test_reordered_ids_need_their_positions():
    with pytest.raises(ArgumentError, match="pass them as segment_pos"):
        by_ids(PACKED, is_thd=True, is_segment_ids_reordered=True)


def test_score_mod_goes_to_te_or_is_refused(te, caplog):
    def attend():
        kind = te.AttnSoftmaxType.VANILLA_SOFTMAX
        calls.fused_attn(OPERANDS, None, "CAUSAL", softmax_type=kind, score_mod=lambda *_: None)

    if "score_mod" not in inspect.signature(te.fused_attn).parameters:
        with pytest.raises(UnsupportedError, match="fused_attn with score_mod"):
            attend()
        return
    # This refusal is TransformerEngine's own.
    with (
        caplog.at_level("INFO", "te_compat"),
        pytest.raises(ValueError, match="score_mod") as error,
    ):
        attend()
    assert not isinstance(error.value, ArgumentError)
    assert "TransformerEngine's own code" in caplog.text


@pytest.mark.thorough
def test_the_gate_says_whether_a_call_gets_the_kernel(te):
    def ask(*first, dtype=jnp.bfloat16, layout="THD_THD_THD", last=()):
        types = te.QKVLayout[layout], te.AttnBiasType.NO_BIAS, te.AttnMaskType.PADDING_CAUSAL_MASK
        sizes = 0.0, 4, 4, 128, 128, 64
        return te.is_fused_attn_kernel_available(*first, dtype, dtype, *types, *sizes, *last)

    assert ask(False, last=(64,)) and ask(False, 2, layout="BS3HD", last=(64, (9, 0)))
    assert ask() == ask(last=(None, True)) == (not gaps.gaps_of("te", "backward"))
    assert not ask(dtype=jnp.float32)
    wide = jax.tree.map(checks.as_float, OPERANDS)
    with pytest.warns(FallbackWarning):
        jax.eval_shape(
            partial(calls.packed_attn, described=by_ids(PACKED[:, :127])),
            jax.tree.map(lambda x: x[:, :127], wide),
        )


@pytest.mark.skipif(current.kernel != "none" and current.before("1.11"), reason="needs TE 1.11")
def test_tokens_are_reordered_as_this_release_does(te):
    tokens = jnp.arange(32).reshape(2, 16)
    names = inspect.signature(te.reorder_causal_load_balancing).parameters
    ways = [(2, te.QKVFormat.BSHD)]
    if "strategy" in names:
        ways = [(strategy, 2, 1) for strategy in te.ReorderStrategy]
        ways += [(te.ReorderStrategy.Striped, 2, 1, 4)] * ("stripe_size" in names)
    for function in te.reorder_causal_load_balancing, te.inverse_reorder_causal_load_balancing:
        for way in ways:
            assert (function(tokens, *way) == unpatched(function)(tokens, *way)).all()


def test_each_spelling_of_reordering_gives_the_same_order(te):
    tokens, reorder = np.arange(8)[None], te.reorder_causal_load_balancing
    chunks = [0, 1, 6, 7, 2, 3, 4, 5]
    assert reorder(tokens, 2, te.QKVFormat.BSHD)[0].tolist() == chunks
    assert reorder(tokens.T, cp_size=2, tensor_format=te.QKVFormat.SBHD)[:, 0].tolist() == chunks
    assert reorder(tokens, te.ReorderStrategy.DualChunkSwap, 2, 1)[0].tolist() == chunks
    stripes = reorder(tokens, te.ReorderStrategy.Striped, 2, seq_dim=1, stripe_size=2)
    assert stripes[0].tolist() == [0, 1, 4, 5, 2, 3, 6, 7]


@needs.te_from("1.12", "make_swa_mask")
def test_the_window_is_the_mask_that_this_release_makes(te):
    theirs = unpatched(te.make_swa_mask)
    names = inspect.signature(theirs).parameters
    q_ids, kv_ids = jnp.array([[1, 1, 2, 0]]), jnp.array([[1, 1, 1, 2, 2, 2]])
    positions = jnp.array([[0, 1, 0, 0]]), jnp.array([[0, 1, 2, 0, 1, 2]])
    ways = [(*positions, window) for window in (None, (1, 0), (-1, 1))]
    ways += [(*positions, (1, 0), bool, q_ids, kv_ids)] * ("segment_ids_q" in names)
    if "max_seqlen_q" in names:
        ways = [(4, 6, (1, 0), kind) for kind in te.AttnMaskType] + [(4, 6)]
    got, want = (
        jax.jit(lambda f=f: [f(*way) for way in ways])() for f in (te.make_swa_mask, theirs)
    )
    for found, right in zip(got, want, strict=True):
        np.testing.assert_array_equal(found, right, strict=True)


def test_the_enums_answer_alike_on_every_release(te):
    layout, kind = te.QKVLayout, te.canonicalize_attn_mask_type("causal_padding_bottom_right")
    assert kind is te.AttnMaskType.PADDING_CAUSAL_BOTTOM_RIGHT_MASK
    assert kind.is_causal() and kind.is_padding() and kind.is_bottom_right()
    assert not te.AttnMaskType.NO_MASK.is_padding()
    assert [x.name for x in layout if x.is_thd() and x.is_kvpacked()] == ["THD_T2HD"]
    assert [x.name for x in layout if x.is_qkvpacked()] == ["BS3HD", "T3HD"]
    assert layout.T3HD.to_separate().is_separate() and layout.BS3HD.to_kvpacked().is_kvpacked()
    assert te.get_qkv_format(layout.T3HD) is layout.T3HD.get_qkv_format() is te.QKVFormat.THD
    assert te.AttnSoftmaxType.from_str("off_by_one") is te.AttnSoftmaxType.OFF_BY_ONE_SOFTMAX
