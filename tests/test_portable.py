"""What only `implementation="xla"` does: any dtype and any mix of options, in linear memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks
from harness.checks import Shape
from te_compat import fused_attention
from te_compat._src.dispatch import bad_rows
from te_compat._src.jax_ext import versions as _jax
from te_compat._src.xla import blocks, tiles


def run_as_on_one(device, monkeypatch):
    """A "gpu" joins rows, runs blocks together and multiplies 16-bit input in 16 bits."""
    for module in blocks, tiles:
        monkeypatch.setattr(module, "on_a_cpu", lambda: device == "cpu")
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(bad_rows, "attend_and_mark", bad_rows.attend_and_mark.__wrapped__)


@pytest.mark.parametrize(
    "seed", [0, 5, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in (1, 2, 3, 4, 6, 7))]
)
def test_random_options_over_several_blocks(seed, monkeypatch):
    if seed >= 4:
        run_as_on_one("gpu", monkeypatch)
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    is_cross = bool(seed % 2)
    q_length, kv_length = 601, pick(300, 801) if is_cross else None
    bias = tuple(pick(1, n) for n in (2, 4, q_length, kv_length or q_length))
    extras = pick({}, {"bias": bias}, {"bias": bias}) | pick({}, {"sinks": (4,)})
    shape = Shape(2, q_length, kv_length, 4, pick(1, 2, 4), 5, pick(3, 5), "float32", extras)
    options = dict(
        is_causal=pick(False, True),
        causal_alignment=pick("top_left", "bottom_right"),
        local_window_size=pick(None, 0, 40, (300, 2), (None, 7), (7, None)),
        max_segments_per_seq=pick(None, 4),
    )
    operands, d_output = shape.draw(seed)
    draw = checks.random_pairs if is_cross else checks.random_ids
    run = checks.prepared("xla", operands, draw(rng, shape, 4), d_output, **options)
    for _ in range(3):
        ids = draw(rng, shape, 4)
        want = checks.expected(operands, d_output, ids, **options)
        checks.assert_right(run(operands, ids, d_output), *want)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_blocks_share_their_keys_and_a_nan_stays_in_its_document(dtype, monkeypatch):
    run_as_on_one("gpu", monkeypatch)
    shape = Shape(batch=1, q_length=4096, kv_length=600, heads=2, kv_heads=1, qk_dim=8, dtype=dtype)
    operands, d_output = shape.draw()
    ids = np.repeat([[1, 2]], [4000, 96], axis=1), np.repeat([[1, 0, 2]], [560, 10, 30], axis=1)
    want, _ = checks.expected(operands, d_output, ids)
    operands["key"][0, 565] = operands["value"][0, 580] = np.nan
    got = checks.prepared("xla", operands, ids, d_output)(operands, ids, d_output)
    assert np.isnan(checks.as_float(got["output"][0, 4000:])).all()
    sound = {"output": 4000, "query": 4000, "key": 570, "value": 570}
    checks.assert_right(*({x: both[x][:, :n] for x, n in sound.items()} for both in (got, want)))


@pytest.mark.parametrize("dropout_rate", [0, pytest.param(0.5, marks=pytest.mark.thorough)])
def test_a_key_that_takes_all_the_weight_has_no_gradient(dropout_rate, monkeypatch):
    """Two large terms cancel, so neither may be rounded first. Each query would add its error."""
    run_as_on_one("gpu", monkeypatch)
    shape = Shape(batch=1, q_length=300, kv_length=300, heads=1)
    operands, d_output = shape.draw()
    operands["query"][..., 0] = 16
    options = dict(dropout_rate=dropout_rate, dropout_key=jax.random.key(0))
    run = checks.prepared("xla", operands, None, d_output, **options)
    for heavy in 3, 299:  # In the first tile, and in a later one.
        key = operands["key"].copy()
        key[0, heavy, 0, 0] = 32
        got = run(operands | {"key": key}, None, d_output)
        assert np.abs(checks.as_float(got["key"])).max() < 1e-2


@pytest.mark.thorough
def test_a_scaled_loss_does_not_overflow_float16_before_its_gradients_do(monkeypatch):
    run_as_on_one("gpu", monkeypatch)
    operands, d_output = Shape(batch=1, q_length=300, heads=1, dtype="float16").draw()
    d_output *= 4096
    assert np.abs(np.einsum("bqhd,bkhd->qk", np.float32(d_output), operands["value"])).max() > 2**16
    got = checks.prepared("xla", operands, None, d_output)(operands, None, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, np.ones((1, 300))))


def test_float64_is_computed_in_float64():
    with _jax.enable_x64(True):
        operands, _ = Shape(batch=2, q_length=9, dtype="float64").draw()
        got = fused_attention(**operands, implementation="xla")
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", operands["query"], operands["key"]) / 8)
    want = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(3, keepdims=True), operands["value"])
    np.testing.assert_allclose(got, want, atol=1e-13)


def test_float8():
    operands, d_output = Shape(batch=2, q_length=9, dtype="float8_e4m3fn").draw()
    got = fused_attention(**operands, implementation="xla")
    want, _ = checks.expected(operands, d_output, np.ones((2, 9)))
    assert got.dtype == jnp.float8_e4m3fn
    np.testing.assert_allclose(checks.as_float(got), want["output"], rtol=0.07, atol=2e-3)


@pytest.mark.parametrize("spoilt", ["query", "key", "value", "d_output"])
def test_nan_stays_in_its_document_and_padding_may_hold_anything(spoilt):
    operands, d_output = Shape(batch=2, q_length=8, dtype="float32").draw()
    ids = np.int32([[1, 1, 0, 2, 2, 2, 3, 3], [1] * 8])
    want = checks.expected(operands, d_output, ids)
    (operands | {"d_output": d_output})[spoilt][0, 2:4] = np.nan
    got = checks.prepared("xla", operands, ids, d_output)(operands, ids, d_output)
    assert np.isnan(got["query"][0, 3]).all()
    checks.assert_right(got, *want, rows=ids != 2)


def test_a_bias_that_masks_a_whole_row():
    """Minus infinity leaves no key, so zero. A softmax ignores any finite value on all keys."""
    operands, d_output = Shape(batch=2, q_length=4, dtype="float32").draw()
    operands["bias"] = np.float32([[-np.inf], [-1e30], [0], [0]])
    got = checks.prepared("xla", operands, None, d_output)(operands, None, d_output)
    meant = operands | {"bias": np.float32([[-np.inf], [0], [0], [0]])}
    checks.assert_right(got, checks.expected(meant, d_output, np.ones((2, 4)))[0])


def test_dropout_repeats_with_its_key_and_has_the_gradient_of_its_mask():
    """Over several blocks. The output is linear in the values, which gives that gradient."""
    operands, d_output = Shape(batch=2, q_length=600, heads=1, qk_dim=4, dtype="float32").draw()
    options = dict(dropout_rate=0.5, dropout_key=jax.random.key(1), is_causal=True)
    run = checks.prepared("xla", operands, None, d_output, **options)
    got = run(operands, None, d_output)
    np.testing.assert_array_equal(got["output"], run(operands, None, d_output)["output"])

    direction = Shape(batch=2, q_length=600, heads=1, qk_dim=4, dtype="float32").draw(1)[0]
    for name in operands:
        ahead, behind = (
            run(operands | {name: operands[name] + step * direction[name]}, None, d_output)[
                "output"
            ]
            for step in (0.01, -0.01)
        )
        slope = ((ahead - behind) * d_output).sum() / 0.02
        assert float(slope) == pytest.approx(np.vdot(got[name], direction[name]), rel=0.01)


@pytest.mark.thorough
def test_memory_is_linear_and_65536_tokens_are_right():
    def compile_for(length):
        operands, d_output = Shape(
            batch=1, q_length=length, heads=1, qk_dim=8, dtype="float32"
        ).draw()
        arguments = operands, np.arange(length, dtype=np.int32)[None] // 200 + 1, d_output
        return checks.prepared("xla", *arguments, is_causal=True), arguments

    (short, _), (long, (operands, ids, d_output)) = compile_for(8192), compile_for(65536)
    scratch = [program.memory_analysis().temp_size_in_bytes for program in (short, long)]
    assert scratch[1] <= 8.5 * scratch[0] and scratch[1] < 64 * 2**20

    tail = jax.tree.map(lambda x: x[:, 65000:], (operands, d_output, ids))
    got = {name: x[:, 65000:] for name, x in long(operands, ids, d_output).items()}
    checks.assert_right(got, *checks.expected(*tail, is_causal=True))


@pytest.mark.parametrize(
    ("ids", "options", "touched"),
    [
        (np.ones(1024), {}, 16),
        (np.ones(1024), dict(is_causal=True), 10),
        (np.ones(1024), dict(local_window_size=(3, 0)), 7),
        (np.arange(1024) // 256 + 1, {}, 4),
        (np.arange(1024) > 800, {}, 1),
    ],
)
@pytest.mark.thorough
def test_untouched_blocks_are_skipped_in_both_passes(monkeypatch, ids, options, touched):
    visits = []

    def count(*arguments):
        jax.debug.callback(lambda: visits.append(1))
        return 1.0

    monkeypatch.setattr(tiles, "_dropout", count)  # Called once for each tile that is computed.
    run_as_on_one("cpu", monkeypatch)  # One query block at a time.
    operands, d_output = Shape(batch=1, q_length=1024, heads=1, qk_dim=2).draw()
    passes = checks.both_passes(checks.attention("xla", **options))
    jax.block_until_ready(jax.jit(passes)(operands, ids[None].astype(np.int32), d_output))
    jax.effects_barrier()
    assert len(visits) == 2 * touched


@pytest.mark.usefixtures("optimised")
def test_constant_ids_over_several_blocks():
    """XLA in JAX 0.6 folded the constant ranges of keys wrongly into the backward loop."""
    ids = np.repeat(np.int32([[1, 2, 0]] * 2), 100, axis=1)
    operands, d_output = Shape(2, 300, heads=1, qk_dim=8, dtype="float32").draw()
    attend = checks.attention("xla", is_causal=True)
    got = jax.jit(checks.both_passes(lambda x, _: attend(x, ids)))(operands, None, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, ids, is_causal=True))
