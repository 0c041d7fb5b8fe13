"""Each feature of `fused_attention`, forward and backward, on seeded random packings.

`matrix/features.py` names these cases, for the support page.
"""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from harness import checks, gaps
from harness.checks import Shape
from harness.environment import current

LIMIT = 6
CAUSAL = dict(is_causal=True)
LOWER_RIGHT = dict(is_causal=True, causal_alignment="bottom_right")
MORE_KEYS, FEWER_KEYS = Shape(q_length=64, kv_length=192), Shape(kv_length=72)
_MASK = np.random.default_rng(0).random((3, 4, 136, 136)) < 0.5


class Feature(NamedTuple):
    name: str
    uses: str
    shape: Shape
    options: dict


FEATURES = (
    Feature("packed causal", "packed", Shape(), CAUSAL),
    Feature("packed, no mask, fp16", "packed", Shape(dtype="float16"), dict(scale=0.2)),
    Feature("packed GQA", "packed", Shape(kv_heads=2), CAUSAL),
    Feature("packed MQA, size 128", "packed", Shape(kv_heads=1, qk_dim=128), CAUSAL),
    Feature("unequal head sizes", "packed", Shape(qk_dim=192, v_dim=128), CAUSAL),
    Feature("packed window", "packed", Shape(), dict(local_window_size=(5, 0))),
    Feature("packed, left unbounded", "packed", Shape(), dict(local_window_size=(None, 0))),
    Feature("packed two-sided", "packed", Shape(), dict(local_window_size=(5, 3))),
    Feature("packed sinks", "packed", Shape(extras={"sinks": (4,)}), CAUSAL),
    Feature("packed bias", "packed", Shape(extras={"bias": (1, 4, 136, 136)}), CAUSAL),
    Feature("cross", "packed cross", MORE_KEYS, {}),
    Feature("cross top-left", "packed cross", FEWER_KEYS, CAUSAL),
    Feature("cross bottom-right", "packed cross", MORE_KEYS, LOWER_RIGHT),
    Feature(
        "cross window",
        "packed cross",
        FEWER_KEYS,
        dict(is_causal=True, local_window_size=4),
    ),
    Feature(
        "cross bottom-right window",
        "packed cross",
        Shape(kv_length=136),
        dict(LOWER_RIGHT, local_window_size=(9, 0)),
    ),
    Feature("unpacked causal GQA", "", Shape(kv_heads=2), dict(LOWER_RIGHT, scale=0.3)),
    Feature("unpacked cross", "", FEWER_KEYS, {}),
    Feature("unpacked bottom-right", "", MORE_KEYS, LOWER_RIGHT),
    Feature("unpacked window", "", Shape(), dict(is_causal=True, local_window_size=7)),
    Feature("unpacked two-sided", "", Shape(), dict(local_window_size=7)),
    Feature("unpacked sinks", "", Shape(extras={"sinks": (4,)}), CAUSAL),
    Feature("bias", "", Shape(q_length=128, extras={"bias": (128, 128)}), dict(CAUSAL, scale=0.1)),
    Feature(
        "window with bias",
        "",
        Shape(q_length=128, extras={"bias": (128, 128)}),
        dict(local_window_size=(9, 0)),
    ),
    Feature(
        "bias for each row",
        "",
        Shape(q_length=128, kv_heads=2, extras={"bias": (3, 1, 1, 128)}),
        {},
    ),
    Feature(
        "packed sinks with a window",
        "packed",
        Shape(kv_heads=2, extras={"sinks": (4,)}),
        dict(local_window_size=(9, 0), return_residual=True),
    ),
    Feature("head size 72", "packed", Shape(qk_dim=72), CAUSAL),
    Feature("head sizes 20 and 140", "packed", Shape(qk_dim=20, v_dim=140), CAUSAL),
    Feature("mask", "", Shape(), dict(mask=_MASK)),
    Feature("packed mask", "packed", Shape(kv_heads=2), dict(CAUSAL, mask=_MASK[:, :1])),
    Feature(
        "two-sided window with bias",
        "",
        Shape(extras={"bias": (4, 1, 136)}),
        dict(local_window_size=(9, 4)),
    ),
    Feature(
        "lengths",
        "",
        Shape(),
        dict(CAUSAL, query_seq_lengths=[136, 0, 50], key_value_seq_lengths=[100, 9, 50]),
    ),
    Feature(
        "log-sum-exp and largest logit",
        "packed",
        Shape(),
        dict(CAUSAL, return_residual=True, return_max_logit=True),
    ),
    Feature("soft cap", "packed soft-cap", Shape(), dict(CAUSAL, logits_soft_cap=1.5)),
)
_SMOKE = ("packed causal", "unpacked sinks")


def _parameter(feature):
    name = feature.name.replace(",", "").replace(" ", "-")
    return pytest.param(feature, id=name, marks=[pytest.mark.smoke] * (feature.name in _SMOKE))


def _draw_ids(feature, seed):
    if "packed" not in feature.uses:
        return None
    draw = checks.random_pairs if "cross" in feature.uses else checks.random_ids
    return draw(np.random.default_rng(seed), feature.shape, LIMIT)


@pytest.mark.parametrize("feature", [_parameter(feature) for feature in FEATURES])
# For "xla" on older JAX, test_properties and test_portable draw from the same options.
@pytest.mark.parametrize(
    "implementation",
    [pytest.param("xla", marks=pytest.mark.thorough), pytest.param("te", marks=pytest.mark.te)],
)
def test_feature_is_right_or_refused(implementation, feature, record_outcome):
    options = dict(feature.options, max_segments_per_seq=LIMIT)
    operands, d_output = feature.shape.draw()
    arguments = operands, _draw_ids(feature, 0), d_output

    def refusal(backward):
        passes = checks.both_passes(checks.attention(implementation, **options), backward)
        uses = feature.uses + " backward" * backward
        return gaps.refusal(implementation, uses, lambda: jax.eval_shape(passes, *arguments))

    if gap := refusal(backward=False):
        record_outcome(feature.name, refused=gap)
        return
    refusal(backward=True)
    run = checks.prepared(implementation, *arguments, feature.uses, **options)
    # On a CPU the oracle takes the time, and other tests draw many more packings.
    packings = 8 if current.kernel == "real" else 2
    for seed in range(packings if "packed" in feature.uses else 1):
        ids = _draw_ids(feature, seed)
        segments = feature.shape.unpacked_ids() if ids is None else ids
        want = checks.expected(operands, d_output, segments, **options)
        checks.assert_right(run(operands, ids, d_output), *want)
    record_outcome(feature.name)


def test_unpacked_queries_without_keys_give_zero(implementation):
    operands, d_output = FEWER_KEYS.draw()

    run = checks.prepared(implementation, operands, None, d_output, **LOWER_RIGHT)
    want = checks.expected(operands, d_output, FEWER_KEYS.unpacked_ids(), **LOWER_RIGHT)
    checks.assert_right(run(operands, None, d_output), *want)


def test_a_masking_bias_does_not_overflow_float16(implementation):
    shape = Shape(q_length=128, dtype="float16")
    operands, d_output = shape.draw()
    operands["bias"] = np.where(np.tri(128, k=-1), 0, -1e9).astype(np.float32)
    run = checks.prepared(implementation, operands, None, d_output, scale=0)
    got = run(operands, None, d_output)
    want, _ = checks.expected(operands, d_output, shape.unpacked_ids(), scale=0)
    # The first query has every key masked, so it weighs all alike. A mask has no useful gradient.
    got, want = ({k: x[1:] if k == "bias" else x for k, x in side.items()} for side in (got, want))
    checks.assert_right(got, want)
