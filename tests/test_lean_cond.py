"""The condition that picks a route gives what ``lax.cond`` gives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_compat import UnsupportedError
from te_compat._src.jax_ext import lean_cond
from te_compat._src.jax_ext.control_flow import if_differentiated

X, Y = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
PICKED = np.int32([2, 0, 2])


def loss(cond, x, y, picked, flag):
    """The branches keep operands, results and arrays of their own, and one has an inner choice."""

    def nested():
        return cond(x[0, 0] > 0, lambda: jnp.exp(x), lambda: jnp.sin(y)[picked])

    return (cond(flag, nested, lambda: jnp.tanh(x * y) * jnp.cos(x)) ** 2).sum()


@pytest.mark.parametrize("has_dropout", [False, True])
def test_values_and_gradients_are_those_of_lax_cond_and_no_tracer_leaks(has_dropout):
    ours, theirs = (
        jax.jit(jax.vmap(jax.value_and_grad(partial(loss, cond), (0, 1)), (None, 0, None, None)))
        for cond in (partial(lean_cond.cond, has_dropout=has_dropout), jax.lax.cond)
    )
    for x, flag in (X, True), (-X, True), (X, False):
        arguments = x, np.stack([Y, 2 * Y]), PICKED, flag
        with jax.checking_leaks():
            got = ours(*arguments)
        jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), got, theirs(*arguments))


def test_dropout_without_a_backward_pass_is_refused_only_under_grad():
    def refuse(x):
        raise UnsupportedError("a gradient", "a backward kernel", "none", "Take no gradient.")

    def choose(x):
        usual = partial(if_differentiated(jnp.sin, refuse), x)
        return lean_cond.cond(x > 0, usual, lambda: -x, has_dropout=True)

    assert jax.jit(choose)(1.0) == pytest.approx(np.sin(1))
    with pytest.raises(UnsupportedError, match="a gradient"):
        jax.jit(jax.grad(choose))(1.0)
