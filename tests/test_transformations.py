"""`fused_attention` under vmap, scan, remat, x64, threads and determinism, and with dropout."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks, gaps
from harness.checks import Shape
from te_compat import segment_descriptor
from te_compat._src.jax_ext import versions as _jax
from tests import cases, needs

OPTIONS = dict(is_causal=True, max_segments_per_seq=3)
SMALL = Shape(batch=2, q_length=8)
EXAMPLES = [(*SMALL.draw(seed), case.ids) for seed, case in enumerate(cases.GOOD[5:7])]


def stacked(trees):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def scanned(attend):
    def layers(operands, ids):
        return jax.lax.map(lambda x: attend(x, ids), jax.tree.map(lambda x: x[None], operands))[0]

    return layers


def use_remat3(request):
    request.addfinalizer(lambda: jax.config.update("jax_remat3", False))
    jax.config.update("jax_remat3", True)


def run(implementation, attend, operands, ids, d_output, uses=""):
    backward = checks.has_backward(implementation, uses)
    passes = checks.both_passes(attend, backward)
    program = checks.compiled(implementation, passes, operands, ids, d_output, backward=backward)
    return program(operands, ids, d_output)


@pytest.mark.parametrize(
    "over", ["vmap", pytest.param("nested vmap", marks=pytest.mark.thorough), "scan"]
)
def test_mapping_over_examples(implementation, over):
    attend = checks.attention(implementation, **OPTIONS)
    mapped = {
        "vmap": jax.vmap(attend),
        "nested vmap": lambda *xs: jax.vmap(jax.vmap(attend))(*jax.tree.map(lambda x: x[None], xs))[
            0
        ],
        "scan": lambda *xs: jax.lax.map(lambda x: jax.checkpoint(attend)(*x), xs),
    }[over]
    operands, d_output, ids = stacked(EXAMPLES)
    want = stacked(checks.expected(*example, **OPTIONS)[0] for example in EXAMPLES)
    checks.assert_right(run(implementation, mapped, operands, ids, d_output), want)


@pytest.mark.thorough
def test_vmap_over_the_cotangent_alone(implementation):
    operands, _, ids = EXAMPLES[0]
    passes = checks.both_passes(checks.attention(implementation, **OPTIONS))
    mapped = jax.jit(jax.vmap(passes, in_axes=(None, None, 0)))
    cotangents = np.stack([example[1] for example in EXAMPLES])
    if not gaps.refusal(implementation, "backward", lambda: mapped(operands, ids, cotangents)):
        want = stacked(checks.expected(operands, d, ids, **OPTIONS)[0] for d in cotangents)
        checks.assert_right(mapped(operands, ids, cotangents), want)


@pytest.mark.thorough
def test_vmap_gives_each_example_its_own_bias_gradient(implementation):
    shape = Shape(batch=2, q_length=128, extras={"bias": (1, 4, 128, 128)})
    examples = [shape.draw(seed) for seed in range(2)]
    operands, d_output = stacked(examples)
    got = run(implementation, jax.vmap(checks.attention(implementation)), operands, None, d_output)
    checks.assert_right(
        got, stacked(checks.expected(*x, shape.unpacked_ids())[0] for x in examples)
    )


@pytest.mark.smoke
def test_x64(implementation):
    operands, d_output, ids = EXAMPLES[0]
    ids = ids.astype(np.int64) << 32  # All equal, and all padding, if cut to 32 bits.
    with _jax.enable_x64(True):
        got = run(
            implementation, checks.attention(implementation, **OPTIONS), operands, ids, d_output
        )
    checks.assert_right(got, *checks.expected(operands, d_output, ids, **OPTIONS))


@pytest.mark.thorough
def test_tracing_from_several_threads(implementation):
    def job(limit):
        operands, d_output, ids = EXAMPLES[limit % 2]
        attend = checks.attention(implementation, is_causal=True, max_segments_per_seq=limit)
        got = run(implementation, attend, operands, ids, d_output)
        return got, *checks.expected(operands, d_output, ids, is_causal=True)

    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(job, (4, 5, 6)):
            checks.assert_right(*result)


@pytest.mark.te
def test_a_remat_policy_can_keep_the_context():
    def kernels(policy):
        attend = jax.checkpoint(checks.attention("te", is_causal=True), policy=policy)
        operands, d_output, _ = EXAMPLES[0]
        program = jax.make_jaxpr(checks.both_passes(attend))(operands, None, d_output)
        return str(program).count("custom_vmap_call")

    if not gaps.refusal("te", "backward", lambda: kernels(None)):
        assert kernels(None) == 3
        assert kernels(jax.checkpoint_policies.save_only_these_names("context")) == 2


def dropout_problem(batch=2, heads=4, length=64):
    """Zero queries and one-hot values: the output is the matrix of attention weights itself."""
    operands, d_output = Shape(batch=batch, q_length=length, heads=heads, qk_dim=length).draw()
    operands["query"] *= 0
    operands["value"] = 0 * operands["value"] + np.eye(length, dtype=d_output.dtype)[:, None]
    return operands, d_output


def assert_dropped(got, d_output, visible, rate):
    """Check the mask that the output shows, and that the backward pass used it too."""
    weights = checks.as_float(got["output"]).swapaxes(1, 2)
    visible = np.broadcast_to(visible[:, None], weights.shape)
    kept = weights > 0
    undropped = 1 / np.maximum(visible.sum(axis=3, keepdims=True), 1)
    np.testing.assert_allclose(weights, visible * kept * undropped / (1 - rate), rtol=0.02)
    assert kept[visible].mean() == pytest.approx(1 - rate, abs=0.02)
    if "value" in got:
        d_value = weights.swapaxes(2, 3) @ checks.as_float(d_output).swapaxes(1, 2)
        np.testing.assert_allclose(
            checks.as_float(got["value"]).swapaxes(1, 2), d_value, 2**-7, atol=0.02
        )
    return kept


@pytest.mark.parametrize(
    ("make_key", "packed", "remat"),
    [(jax.random.key, True, True), (jax.random.PRNGKey, False, False)],
    ids=["typed-packed-remat", "raw-unpacked"],
)
def test_dropout(implementation, make_key, packed, remat, record_outcome):
    operands, d_output = dropout_problem()
    ids = np.repeat(np.int32([[3, 3, 1, 0], [1, 1, 1, 2]]), 16, axis=1) if packed else None
    options = dict(dropout_rate=0.25, max_segments_per_seq=2)

    def attend(operands, others):
        ids, key = others
        return checks.attention(implementation, dropout_key=key, **options)(operands, ids)

    backward = checks.has_backward(implementation)
    passes = checks.both_passes(jax.checkpoint(attend) if remat else attend, backward)
    arguments = [(operands, (ids, make_key(seed)), d_output) for seed in range(2)]
    program = checks.compiled(implementation, passes, *arguments[0], backward=backward)
    _, visible = checks.expected(operands, d_output, ids if packed else np.ones((2, 64)))
    first, second = (assert_dropped(program(*x), d_output, visible, 0.25) for x in arguments)
    assert (first != second).any() and (first[0, 0] != first[0, 1]).any()
    if packed:  # The unpacked call's 64 keys meet a known fault, with or without dropout.
        record_outcome("dropout")


def test_a_window_with_dropout(implementation, record_outcome):
    operands, d_output = dropout_problem()
    options = dict(local_window_size=(20, 0), dropout_rate=0.25, dropout_key=jax.random.key(0))

    program = checks.prepared(implementation, operands, None, d_output, **options)
    _, visible = checks.expected(operands, d_output, np.ones((2, 64)), **options)
    assert_dropped(program(operands, None, d_output), d_output, visible, 0.25)
    record_outcome("window with dropout")


@pytest.mark.thorough
@pytest.mark.parametrize("layers", ["one", "scanned"])
@needs.remat3
def test_dropout_under_remat3_draws_one_mask(implementation, layers, request):
    operands, d_output = dropout_problem()
    options = dict(dropout_rate=0.25, dropout_key=jax.random.key(0))
    use_remat3(request)
    layer = jax.checkpoint(checks.attention(implementation, **options))
    got = run(
        implementation, layer if layers == "one" else scanned(layer), operands, None, d_output
    )
    assert_dropped(got, d_output, np.ones((2, 64, 64), bool), 0.25)


@pytest.mark.thorough
def test_a_key_without_a_rate_changes_nothing(implementation):
    operands, d_output, ids = EXAMPLES[0]
    attend = checks.attention(implementation, dropout_key=jax.random.key(0, impl="rbg"), **OPTIONS)
    got = {"output": attend(jax.tree.map(jnp.asarray, operands), ids)}
    checks.assert_right(got, *checks.expected(operands, d_output, ids, **OPTIONS))


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["ids", "pair", "descriptor"])
def test_no_scatter_is_rewritten_for_determinism(implementation, form):
    """XLA rewrites a scatter that depends on the order of its updates, and then lets an index
    that should be dropped land in the next row. That happens on a GPU only."""
    operands, d_output, ids = EXAMPLES[0]
    attend = checks.attention(implementation, **OPTIONS)
    segments = {"ids": lambda x: x, "pair": lambda x: (x, x + 0), "descriptor": segment_descriptor}
    passes = checks.both_passes(
        lambda operands, ids: attend(operands, segments[form](ids)),
        checks.has_backward(implementation),
    )
    text = str(jax.make_jaxpr(passes)(operands, ids, d_output))
    scatters = re.findall(r"(?s)(\w+)\[[\d,]*\] = (scatter[\w-]*)\[.*?unique_indices=(\w+)", text)
    assert scatters and len(scatters) == text.count("unique_indices=") - text.count("= gather[")
    for dtype, kind, unique in scatters:
        assert unique == "True" or (dtype == "i32" and kind != "scatter"), (dtype, kind)


@pytest.mark.te
@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["te", "xla"])
def test_deterministic_ops_change_no_result(implementation):
    shape = Shape()
    operands, d_output = shape.draw()
    ids = checks.random_ids(np.random.default_rng(0), shape, 3)
    attend = checks.attention(implementation, **OPTIONS)
    passes = jax.jit(checks.both_passes(attend, checks.has_backward(implementation)))
    program = passes.lower(operands, ids, d_output).compile({"xla_gpu_deterministic_ops": True})
    want = checks.expected(operands, d_output, ids, is_causal=True)
    checks.assert_right(program(operands, ids, d_output), *want)
