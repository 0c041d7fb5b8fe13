"""Any mix of shapes, dtypes, options and kinds of ids gives the oracle's result."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from tests import checks
from tests.checks import Shape
from tests.environment import current


@st.composite
def problems(draw, dtypes):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    rng = np.random.default_rng(draw(st.integers(0, 99)))
    q_length = pick(300, 40, 530)  # The portable path's blocks hold 256 tokens.
    kv_length = pick(None, None, 24, 320)
    logits = 2, 2, q_length, kv_length or q_length
    extras = pick({}, {"sinks": (2,)}) | pick({}, {}, {"bias": tuple(pick(n, 1) for n in logits)})
    sizes = pick((8, 8), (64, 64), (20, 12))
    shape = Shape(2, q_length, kv_length, 2, pick(1, 2), *sizes, pick(*dtypes), extras)
    options = dict(
        is_causal=pick(True, False),
        causal_alignment=pick("top_left", "bottom_right"),
        local_window_size=pick(None, None, (30, 0), (7, 3), (None, 5)),
        max_segments_per_seq=pick(None, 3, 10**12),
        mask=pick(None, None, "drawn") and rng.random([pick(n, 1) for n in logits]) < 0.8,
        query_seq_lengths=pick(None, None, [q_length, 17]),
        key_value_seq_lengths=pick(None, None, [20, logits[3]]),
        return_residual=pick(False, True),
        return_max_logit=pick(False, False, True),
    )
    ids = (checks.random_pairs if kv_length else checks.random_ids)(rng, shape, 3)
    return shape, options, pick(ids, ids, None), pick("constant", "traced")


def check(implementation, shape, options, ids, ids_are):
    operands, d_output = shape.draw()
    attend = checks.attention(implementation, **options)
    passes = checks.both_passes(
        lambda operands, traced: attend(operands, ids if ids_are == "constant" else traced),
        checks.has_backward(implementation),
    )
    segments = shape.unpacked_ids() if ids is None else ids
    want = checks.expected(operands, d_output, segments, **options)
    got = jax.jit(passes)(operands, ids, d_output)
    if "bias" in got and shape.extras["bias"][3] == 1:
        del got["bias"]  # A softmax ignores such a bias, so its gradient is rounding alone.
    checks.assert_right(got, *want)


@pytest.fixture(scope="module")
def _optimised():
    """The suite compiles without optimisations, and the fault below needs constant folding."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.usefixtures("_optimised")
def test_constant_ids_over_several_blocks():
    """XLA in JAX 0.6 folded the constant ranges of keys wrongly into the backward loop."""
    ids = np.repeat(np.int32([[1, 2, 0]] * 2), 100, axis=1)
    shape = Shape(2, 300, heads=1, qk_dim=8, dtype="float32")
    check("xla", shape, dict(is_causal=True), ids, "constant")


def examples(few, many):
    """Each example is a program to compile, so only the thorough runs draw many."""
    counts = [
        pytest.param(few, id="few"),
        pytest.param(many, id="many", marks=pytest.mark.thorough),
    ]
    return pytest.mark.parametrize("count", counts)


@pytest.mark.usefixtures("_optimised")
@examples(3, 8)
def test_xla(count):
    @hypothesis.settings(max_examples=count, phases=["generate"])
    @hypothesis.given(problems(["float32", "bfloat16", "float16"]), st.sampled_from([None, 2.0]))
    def each(problem, cap):
        shape, options, *ids = problem
        check("xla", shape, options | {"logits_soft_cap": cap}, *ids)

    each()


@pytest.mark.te
@examples(3, 12 if current.kernel == "real" else 5)
def test_te(count):
    @hypothesis.settings(max_examples=count, phases=["generate"])
    @hypothesis.given(problems(["bfloat16", "float16"]))
    def each(problem):
        check("te", *problem)

    each()
