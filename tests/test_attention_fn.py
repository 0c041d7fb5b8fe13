"""`te_compat.flax.attention_fn` inside flax's own multi-head layers."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks
from te_compat import ArgumentError, UnsupportedError, fused_attention, segment_descriptor
from te_compat.flax import attention_fn, make_attention_fn
from tests import needs

X = np.random.default_rng(0).normal(size=(2, 8, 32)).astype(np.float32)
IDS = np.int32([[1, 1, 1, 2, 2, 2, 2, 3], [1] * 8])
CAUSAL = np.asarray(nn.make_causal_mask(IDS))
PACKED = CAUSAL * np.asarray(nn.make_attention_mask(IDS, IDS, jnp.equal))
RNGS = {"params": jax.random.key(0), "dropout": jax.random.key(1)}


def linen(function=nn.dot_product_attention, x=X, call=None, **fields):
    layer = nn.MultiHeadDotProductAttention(2, attention_fn=function, **fields)
    variables = nn.MultiHeadDotProductAttention(2).init(RNGS, x)
    return layer.apply(variables, x, rngs=RNGS, **call or {})


def assert_close(got, want):
    checks.assert_right({"output": got}, {"output": checks.as_float(want)})


@pytest.mark.parametrize(
    ("bound", "mask", "meant"),
    [
        ({}, PACKED, PACKED),
        (dict(is_causal=True, segments=IDS), None, PACKED),
        (dict(is_causal=True), IDS, PACKED),
        (dict(segments=IDS), CAUSAL, PACKED),
    ],
    ids=["mask", "bound-ids", "ids-as-mask", "both"],
)
@pytest.mark.thorough
def test_linen(implementation, bound, mask, meant):
    ours = partial(attention_fn, implementation=implementation, **bound)
    got = linen(ours, call=dict(mask=mask), dtype=jnp.bfloat16)
    assert got.dtype == jnp.bfloat16
    assert_close(got, linen(call=dict(mask=meant)))


PORTABLE = partial(attention_fn, implementation="xla")


@pytest.mark.parametrize("x", [X[0], np.stack([X, -X, X])], ids=["no-batch", "two-batch-axes"])
def test_any_number_of_batch_axes(x):
    call = dict(mask=PACKED[0] if x.ndim == 2 else PACKED)
    assert_close(linen(PORTABLE, x, call), linen(x=x, call=call))


def test_fused_attention_itself_honours_the_mask_or_says_why_not():
    ours = partial(fused_attention, implementation="xla")
    assert_close(linen(ours, call=dict(mask=CAUSAL > 0)), linen(call=dict(mask=CAUSAL)))
    with pytest.raises(ArgumentError, match=r"te_compat\.flax\.attention_fn"):
        linen(ours, call=dict(mask=CAUSAL))


def test_dropout_follows_deterministic():
    fields = dict(dropout_rate=0.5, broadcast_dropout=False)
    assert_close(linen(PORTABLE, deterministic=True, **fields), linen())
    assert np.abs(linen(PORTABLE, deterministic=False, **fields) - linen()).max() > 0.1


@pytest.mark.parametrize(
    ("fields", "call", "feature"),
    [
        (dict(dropout_rate=0.5, deterministic=False), {}, "broadcast_dropout=False"),
        ({}, dict(sow_weights=True), "sow_weights"),
    ],
)
def test_what_it_cannot_honour_is_refused(fields, call, feature):
    with pytest.raises(UnsupportedError, match=feature):
        linen(PORTABLE, call=call, **fields)


@pytest.mark.parametrize(
    "bound",
    [
        dict(is_causal=True, local_window_size=(2, 0)),
        dict(local_window_size=(2, 0)),
        dict(local_window_size=2, causal_alignment="bottom_right"),
    ],
    ids=["causal", "window", "two-sided"],
)
def test_decoding_sees_what_training_sees(bound):
    ours = partial(PORTABLE, **bound)
    layer = nn.MultiHeadDotProductAttention(2, attention_fn=ours, decode=True)
    variables, steps = layer.init(RNGS, X), []
    step = jax.jit(partial(layer.apply, mutable=["cache"]))
    for at in range(8):
        output, cache = step(variables, X[:, at : at + 1])
        variables, steps = variables | cache, [*steps, output]
    assert_close(jnp.concatenate(steps, axis=1), linen(ours, call=dict(mask=CAUSAL)))


def test_linen_takes_either_way_of_binding():
    assert_close(linen(partial(PORTABLE, is_causal=False)), linen())
    ours = make_attention_fn(is_causal=True, implementation="xla")
    assert_close(linen(ours, call=dict(mask=IDS)), linen(call=dict(mask=PACKED)))


QKV = (X.reshape(2, 8, 2, 16),) * 3


@pytest.mark.parametrize("dtype", [np.int32, np.float32, list])
def test_ids_as_the_mask_in_any_dtype_and_batch(dtype):
    want = nn.dot_product_attention(*QKV, mask=PACKED)
    attend, ids = partial(PORTABLE, is_causal=True), IDS.tolist() if dtype is list else dtype(IDS)
    assert_close(attend(*QKV, mask=ids), want)
    assert_close(attend(*QKV, mask=(ids, ids)), want)
    assert_close(jax.vmap(attend)(*QKV, mask=np.asarray(ids)), want)
    assert_close(attend(*(x[None] for x in QKV), mask=np.asarray(ids)[None])[0], want)


@pytest.mark.parametrize("ids", [IDS[0], IDS[:1], IDS[:, None], IDS[:, None, None]], ids=np.shape)
def test_ids_in_another_shape_are_loud(ids):
    attend = jax.jit(lambda mask: PORTABLE(*QKV, mask=mask))
    with pytest.raises(ArgumentError, match="could be segment ids or a mask"):
        PORTABLE(*QKV, mask=ids)
    if ids.ndim < 4:
        with pytest.raises(ArgumentError, match="could be segment ids or a mask"):
            attend(ids)
    else:
        assert np.isnan(attend(ids)).all(axis=(1, 2, 3)).tolist() == [True, False]
    keeps = np.int32(ids == 1)
    assert_close(PORTABLE(*QKV, mask=keeps), nn.dot_product_attention(*QKV, mask=keeps))


def in_nnx(function=None, mask=None, decode=False, call=None, **fields):
    from flax import nnx

    fields |= {"attention_fn": function} if function else {}
    layer = nnx.MultiHeadAttention(2, 32, decode=decode, rngs=nnx.Rngs(0), **fields)
    if not decode:
        return layer(X, mask=mask, **call or {})
    layer.init_cache(X.shape)
    return jnp.concatenate([layer(X[:, at : at + 1]) for at in range(8)], axis=1)


def wrapped(function):
    return lambda *arrays, **keywords: function(*arrays, **keywords)


@pytest.mark.nnx
def test_nnx(implementation):
    ours = make_attention_fn(is_causal=True, implementation=implementation)
    for mask in PACKED, IDS, segment_descriptor(IDS):
        for function in ours, wrapped(ours):
            assert_close(in_nnx(function, mask, dtype=jnp.bfloat16), in_nnx(mask=PACKED))


@pytest.mark.nnx
def test_nnx_decodes_with_a_window():
    ours = make_attention_fn(is_causal=True, local_window_size=(2, 0), implementation="xla")
    assert_close(in_nnx(ours, decode=True), in_nnx(ours))


@pytest.mark.nnx
@needs.nnx_is_causal
@pytest.mark.parametrize("wrap", [wrapped, lambda function: function], ids=["wrapped", "bare"])
def test_nnx_cannot_silently_undo_an_is_causal_that_partial_bound(wrap):
    with pytest.raises(ArgumentError, match="make_attention_fn"):
        in_nnx(wrap(partial(PORTABLE, is_causal=True)))
    assert_close(in_nnx(wrap(PORTABLE), PACKED), in_nnx(mask=PACKED))
    assert_close(in_nnx(wrap(PORTABLE), IDS, call=dict(is_causal=True)), in_nnx(mask=PACKED))
