"""A call of `jax.nn.dot_product_attention` with keywords moves over by changing its name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks
from harness.checks import Shape
from te_compat import fused_attention

pytestmark = pytest.mark.thorough

SHAPE = Shape(batch=2, q_length=16, kv_heads=2, extras={"bias": (1, 4, 16, 16)})
MASK = (np.random.default_rng(0).random((2, 1, 16, 16)) < 0.5) | np.eye(16, dtype=bool)
LENGTHS = dict(query_seq_lengths=np.int32([16, 9]), key_value_seq_lengths=np.int32([12, 99]))


def compare(implementation, operands, d_output, traced, **static):
    def passes(function, dtype, **more):
        def attend(operands, traced):
            operands = jax.tree.map(lambda x: x.astype(dtype), operands)
            return function(**operands, **traced, **static, **more).astype(d_output.dtype)

        both = checks.both_passes(attend, checks.has_backward(implementation))
        return jax.jit(both)(operands, traced, d_output)

    want = jax.tree.map(checks.as_float, passes(jax.nn.dot_product_attention, "float32"))
    checks.assert_right(passes(fused_attention, "bfloat16", implementation=implementation), want)


@pytest.mark.parametrize(
    ("traced", "static"),
    [
        (dict(mask=MASK), dict(is_causal=True)),
        (LENGTHS, dict(local_window_size=(8, 2), scale=jnp.bfloat16(0.25))),
        (dict(scale=np.float32(0.125)), {}),
    ],
    ids=["mask", "lengths", "traced-scale"],
)
def test_the_same_keywords_give_the_same_result(implementation, traced, static):
    operands, d_output = SHAPE.draw()
    compare(implementation, operands, d_output, traced, **static)


def test_the_batch_axis_may_be_left_out(implementation):
    operands, d_output = jax.tree.map(lambda x: x[0], SHAPE.draw())
    compare(implementation, operands, d_output, dict(mask=MASK[0]))


def test_forward_mode_raises(implementation):
    operands, _ = Shape(batch=1, q_length=8).draw()

    def jvp(operands):
        return jax.jvp(lambda x: checks.attention(implementation)(x, None), [operands], [operands])

    if checks.has_backward(implementation):
        for run in jvp, jax.jit(jvp):
            with pytest.raises(TypeError, match="forward-mode"):
                run(jax.tree.map(jnp.asarray, operands))


def test_symbolic_shapes_are_refused_by_name():
    from jax import export

    x = jax.ShapeDtypeStruct(export.symbolic_shape("b, 8, 2, 16"), jnp.bfloat16)
    with pytest.raises(ValueError, match="one program for each shape"):
        jax.eval_shape(fused_attention, x, x, x)
