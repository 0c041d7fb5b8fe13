"""The gradient of the log-sum-exp, against JAX's own differentiation of dense attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks, gaps
from harness.checks import Shape
from te_compat import fused_attention
from tests.context import split

IDS = np.repeat(np.int32([[1, 2, 0], [3, 3, 3]]), [20, 17, 11], axis=1)


def dense_lse(operands, visible):
    query, key = (operands[name].astype(jnp.float32) for name in ("query", "key"))
    key = key.repeat(query.shape[2] // key.shape[2], axis=2)
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[3] ** -0.5
    logits = jnp.where(visible, logits + operands.get("bias", jnp.zeros(())), -1e30)
    lse = jax.nn.logsumexp(logits, axis=3).swapaxes(1, 2)
    return jnp.logaddexp(lse, operands["sinks"][None, None]) if "sinks" in operands else lse


def assert_gradients(got, want):
    for name, gradient in got.items():
        right = checks.as_float(want[name])
        error = np.abs(checks.as_float(gradient) - right).max()
        assert error <= 0.03 * np.abs(right).max(), name


@pytest.mark.parametrize(
    ("extras", "options"),
    [
        pytest.param({}, {}, marks=pytest.mark.smoke, id="packed"),
        pytest.param({"sinks": (4,)}, {}, id="sinks"),
        pytest.param({"bias": (1, 4, 48, 48), "sinks": (4,)}, {}, id="bias"),
        pytest.param({}, dict(dropout_rate=0.5, dropout_key=np.uint32([0, 1])), id="dropout"),
        pytest.param({}, dict(context_parallel=split("all_to_all", 2, "contiguous")), id="ranks"),
        pytest.param({}, dict(context_parallel=split("ring", 2, "contiguous")), id="ring"),
    ],
)
def test_a_z_loss(implementation, extras, options):
    operands, _ = Shape(2, 48, kv_heads=2, extras=extras).draw()
    visible = checks.visibility(IDS, is_causal=True)
    attend = checks.attention(
        implementation, is_causal=True, max_segments_per_seq=2, return_residual=True, **options
    )

    def z_loss(lse):
        return (jnp.where(IDS[..., None] > 0, lse, 0) ** 2).sum()

    def gradients():
        return jax.jit(jax.grad(lambda x, ids: z_loss(attend(x, ids)[1]["lse"])))(operands, IDS)

    in_steps = getattr(options.get("context_parallel"), "strategy", "") == "ring"
    if not gaps.refusal(implementation, "backward" + " steps" * in_steps, gradients):
        assert_gradients(gradients(), jax.grad(lambda x: z_loss(dense_lse(x, visible)))(operands))


def test_two_attentions_merge_into_one(implementation):
    operands, d_output = Shape(2, 48, kv_length=96).draw()

    def merged(operands, _):
        query, key, value = operands["query"], operands["key"], operands["value"]
        options = dict(return_residual=True, implementation=implementation)
        (a, lse_a), (b, lse_b) = (
            fused_attention(query, key[:, half], value[:, half], **options)
            for half in (slice(48), slice(48, None))
        )
        share = jax.nn.sigmoid(lse_a - lse_b)[..., None]
        return (a * share + b * (1 - share)).astype(a.dtype)

    got = jax.jit(checks.both_passes(merged, checks.has_backward(implementation)))(
        operands, None, d_output
    )
    checks.assert_right(got, *checks.expected(operands, d_output, Shape(2, 48, 96).unpacked_ids()))


@pytest.mark.te
@pytest.mark.parametrize("parallel", [None, split("all_to_all")], ids=["plain", "all-to-all"])
def test_an_unused_gradient_costs_no_pass(parallel, plans):
    operands, _ = Shape(2, 48).draw()
    options = dict(max_segments_per_seq=2, return_residual=True, context_parallel=parallel)

    def passes(weigh):
        def loss(operands):
            output, extras = checks.attention("te", **options)(operands, IDS)
            return output.astype(jnp.float32).sum() + weigh(extras["lse"]).max(), extras

        text = jax.jit(jax.grad(loss, has_aux=True)).lower(operands).compile().as_text()
        return text.count('custom_call_target="te_fused_attn_backward')

    if not gaps.refusal("te", "backward", lambda: passes(jnp.abs)):
        counts = passes(jax.lax.stop_gradient), passes(jnp.abs)
        # An unpacked pass stands twice in the program: once more for padding that holds NaN.
        each = 1 if plans[0].kernel.startswith("packed") else 2
        assert counts == (each, 2 * each)
