"""`te_compat.flax.attention_fn` inside flax's own multi-head layers."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_compat import ArgumentError, UnsupportedError, fused_attention, segment_descriptor
from te_compat.flax import attention_fn
from tests import checks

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


def test_decoding_sees_what_training_sees():
    ours = partial(PORTABLE, is_causal=True, local_window_size=(2, 0))
    layer = nn.MultiHeadDotProductAttention(2, attention_fn=ours, decode=True)
    variables, steps = layer.init(RNGS, X), []
    step = jax.jit(partial(layer.apply, mutable=["cache"]))
    for at in range(8):
        output, cache = step(variables, X[:, at : at + 1])
        variables, steps = variables | cache, [*steps, output]
    assert_close(jnp.concatenate(steps, axis=1), linen(ours))


def test_a_layer_that_always_passes_is_causal_does_not_undo_a_bound_one():
    """Newer releases of NNX call like this."""

    class Layer:
        attention_fn = staticmethod(partial(attention_fn, is_causal=True, implementation="xla"))

        def __call__(self, x):
            return self.attention_fn(x, x, x, is_causal=False)

    x = X.reshape(2, 8, 2, 16)
    assert_close(Layer()(x), nn.dot_product_attention(x, x, x, mask=CAUSAL))


@pytest.mark.nnx
def test_nnx(implementation):
    from flax import nnx

    def run(mask, **fields):
        return nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(0), **fields)(X, mask=mask)

    ours = partial(attention_fn, is_causal=True, implementation=implementation)
    for mask in PACKED, IDS, segment_descriptor(IDS):
        assert_close(run(mask, attention_fn=ours, dtype=jnp.bfloat16), run(PACKED))
