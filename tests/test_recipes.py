"""The code of docs/recipes.md, against dense attention under each model's own mask."""

import re

import jax
import numpy as np
import pytest

from harness import checks
from harness.checks import Shape
from matrix import ROOT
from te_compat._src import reference

pytestmark = pytest.mark.thorough

SHAPE = Shape(batch=2, q_length=40, kv_heads=2)
IDS = np.int32([[1] * 15 + [2] * 22 + [0] * 3, [1] * 40])
IMAGE = np.int32([[0] * 17 + [1] * 6 + [2] * 6 + [0] * 11] * 2)
SAME = (IDS[:, :, None] == IDS[:, None]) & (IDS[:, None] > 0)
BEHIND = np.arange(40)[:, None] - np.arange(40)
CAUSAL, NEAR = SAME & (BEHIND >= 0), abs(BEHIND) < 5
IN_IMAGE = (IMAGE[:, :, None] == IMAGE[:, None]) & (IMAGE[:, None] > 0)
PREFIX = np.array([[1] * 4 + [0] * 11 + [1] * 9 + [0] * 16, [1] * 7 + [0] * 33], bool)
FRAME = np.tile(np.arange(40) // 5, (2, 1))
BRANCHES = np.int32([np.repeat([0, 1, 2, 0, 2, 3, 0], [4, 5, 6, 9, 6, 7, 3]), [1] * 20 + [2] * 20])
IN_BRANCH = (BRANCHES[:, :, None] == BRANCHES[:, None]) | (BRANCHES[:, None] == 0)
IN_CHUNK = np.arange(40)[:, None] // 16 == np.arange(40) // 16
CROSS = (IDS[:, :, None] == IDS[::-1, None]) & (IDS[:, :, None] > 0)
SINKS = np.float32([0, 1, 2, 3])
TABLE, BUCKETS = np.random.default_rng(0).normal(size=(9, 4)), BEHIND.clip(-4, 4) + 4
SLOPES = np.float32([1 / 4, 1 / 16, 1 / 64, 1 / 256])[:, None, None]


@pytest.fixture
def recipes(implementation, monkeypatch):
    monkeypatch.setenv("TE_COMPAT_IMPLEMENTATION", implementation)
    names = {}
    for code in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text()):
        exec(code, names)
    return names


@pytest.mark.parametrize(
    ("name", "arguments", "visible", "meant"),
    [
        ("llama", [], CAUSAL, {}),
        ("mistral", [5], CAUSAL & NEAR, {}),
        ("gemma2", [5, 0.5], CAUSAL & NEAR, dict(scale=1 / 16, soft_cap=0.5)),
        ("gemma3", [IMAGE, 5], (CAUSAL & NEAR) | (SAME & IN_IMAGE), {}),
        ("prefix_lm", [PREFIX], CAUSAL | (SAME & PREFIX[:, None]), {}),
        ("video", [FRAME], SAME & (FRAME[:, :, None] >= FRAME[:, None]), {}),
        ("shared_prompts", [BRANCHES], CAUSAL & IN_BRANCH, {}),
        ("gpt_oss", [SINKS, 5], CAUSAL & NEAR, dict(sinks=SINKS)),
        ("llama4", [16], CAUSAL & IN_CHUNK, {}),
        ("alibi", [], CAUSAL, dict(bias=-SLOPES * BEHIND)),
        ("t5_encoder", [TABLE, BUCKETS], SAME, dict(scale=1, bias=TABLE.T[:, BUCKETS])),
        ("t5_cross_attention", [IDS[::-1]], CROSS, dict(scale=1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_recipe(implementation, recipes, name, arguments, visible, meant):
    operands, d_output = SHAPE.draw()
    operands["query"] /= 4 if "t5" in name else 1
    passes = checks.both_passes(
        lambda x, ids: recipes[name](x["query"], x["key"], x["value"], ids, *arguments),
        checks.has_backward(implementation),
    )
    extras = {key: meant[key] for key in ("bias", "sinks") if key in meant}
    logits = meant.get("scale"), meant.get("soft_cap")
    want = reference.attention(operands | extras, visible, d_output, *logits)
    checks.assert_right(jax.jit(passes)(operands, IDS, d_output), want, visible)


def test_mla(recipes):
    operands, d_output = Shape(batch=2, q_length=40, heads=2, qk_dim=192, v_dim=128).draw()
    query, key, value = operands.values()
    key[:, :, 1, 128:] = key[:, :, 0, 128:]
    output = jax.jit(recipes["mla"])(query, key[..., :128], value, IDS, key[:, :, :1, 128:])
    checks.assert_right({"output": output}, reference.attention(operands, CAUSAL, d_output))


def test_qk_clip(recipes):
    operands, _ = SHAPE.draw()
    _, largest = reference.statistics(operands, CAUSAL)
    threshold = float(np.median(largest))
    _, factors = recipes["qk_clip"](*operands.values(), IDS, threshold)
    np.testing.assert_allclose(factors, np.minimum(threshold / largest, 1), rtol=0.01)


def test_hugging_face(recipes):
    operands, d_output = SHAPE.draw()
    kept = np.int32([[0] * 7 + [1] * 33, [1] * 9 + [0] * 5 + [1] * 26])
    output = jax.jit(recipes["hugging_face"])(*operands.values(), kept)
    want = reference.attention(operands, (BEHIND >= 0) & (kept[:, None] > 0), d_output)
    checks.assert_right({"output": output}, want)


@pytest.mark.parametrize("implementation", ["xla"])
def test_a_branch_counts_on_from_its_prompt(recipes):
    positions, predictors = recipes["positions_and_predictors"](IDS, BRANCHES)
    before = (CAUSAL & IN_BRANCH & (BEHIND > 0))[IDS > 0]
    assert np.array_equal(positions[IDS > 0], before.sum(axis=1))
    last, has_any = (before * np.arange(40)).max(axis=1), before.any(axis=1)
    assert np.array_equal(predictors[IDS > 0][has_any], last[has_any])


@pytest.mark.parametrize(
    ("name", "keys", "steps"),
    [("with_cache", 40, [20, 3, 1, 1]), ("with_ring_buffer", 5, [1] * 12)],
)
def test_generating(recipes, name, keys, steps):
    operands, d_output = SHAPE.draw()
    ids = np.int32([[0] * 6 + [1] * 34, [1] * 40])
    extras, visible = ([ids], (BEHIND >= 0) & (ids[:, None] > 0))
    if name == "with_ring_buffer":
        extras, visible = [], ((BEHIND >= 0) & NEAR)[None]
    cache = (np.full((2, keys, 2, 64), np.nan, d_output.dtype),) * 2
    step, outputs = jax.jit(recipes[name]), []
    for stop, count in zip(np.cumsum(steps), steps, strict=True):
        new = (array[:, stop - count : stop] for array in operands.values())
        output, cache = step(*new, cache, np.full(2, stop - count, np.int32), *extras)
        outputs.append(output)
    want = reference.attention(operands, visible, d_output)["output"][:, : sum(steps)]
    checks.assert_right({"output": np.concatenate(outputs, axis=1)}, {"output": want})
