"""Each feature of `fused_attention`, forward and backward, on seeded random packings.

These tests are the columns of the support table.
"""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from tests import checks, gaps
from tests.checks import Shape
from tests.environment import current

LIMIT = 6
CAUSAL = dict(is_causal=True)
LOWER_RIGHT = dict(is_causal=True, causal_alignment="bottom_right")
MORE_KEYS, FEWER_KEYS = Shape(q_length=64, kv_length=192), Shape(kv_length=72)


class Feature(NamedTuple):
    name: str
    uses: str
    shape: Shape
    options: dict


FEATURES = (
    Feature("packed causal", "packed", Shape(), CAUSAL),
    Feature("packed, no mask, fp16", "packed", Shape(dtype="float16"), dict(scale=-0.2)),
    Feature("packed GQA", "packed gqa", Shape(kv_heads=2), CAUSAL),
    Feature("packed MQA, size 128", "packed gqa", Shape(kv_heads=1, qk_dim=128), CAUSAL),
    Feature("unequal head sizes", "packed unequal", Shape(qk_dim=192, v_dim=128), CAUSAL),
    Feature("packed window", "packed window", Shape(), dict(local_window_size=(5, 0))),
    Feature("packed, left unbounded", "packed", Shape(), dict(local_window_size=(None, 0))),
    Feature("packed two-sided", "packed window two-sided", Shape(), dict(local_window_size=(5, 3))),
    Feature("packed sinks", "packed sinks", Shape(extras={"sinks": (4,)}), CAUSAL),
    Feature("packed bias", "packed bias", Shape(extras={"bias": (1, 4, 136, 136)}), CAUSAL),
    Feature("cross", "packed cross", MORE_KEYS, {}),
    Feature("cross top-left", "packed cross", FEWER_KEYS, CAUSAL),
    Feature("cross bottom-right", "packed cross bottom-right", MORE_KEYS, LOWER_RIGHT),
    Feature(
        "cross window",
        "packed cross window",
        FEWER_KEYS,
        dict(is_causal=True, local_window_size=4),
    ),
    Feature(
        "cross bottom-right window",
        "packed cross bottom-right square window",
        Shape(kv_length=136),
        dict(LOWER_RIGHT, local_window_size=(9, 0)),
    ),
    Feature("unpacked causal GQA", "gqa", Shape(kv_heads=2), dict(LOWER_RIGHT, scale=0.3)),
    Feature("unpacked cross", "", FEWER_KEYS, {}),
    Feature("unpacked bottom-right", "bottom-right", MORE_KEYS, LOWER_RIGHT),
    Feature("unpacked window", "window", Shape(), dict(is_causal=True, local_window_size=7)),
    Feature("unpacked two-sided", "window two-sided", Shape(), dict(local_window_size=7)),
    Feature("unpacked sinks", "sinks", Shape(extras={"sinks": (4,)}), CAUSAL),
    Feature(
        "bias", "bias", Shape(q_length=128, extras={"bias": (128, 128)}), dict(CAUSAL, scale=-0.1)
    ),
    Feature(
        "window with bias",
        "window bias",
        Shape(q_length=128, extras={"bias": (128, 128)}),
        dict(local_window_size=(9, 0)),
    ),
    Feature(
        "bias for each row",
        "bias",
        Shape(q_length=128, kv_heads=2, extras={"bias": (3, 1, 1, 128)}),
        {},
    ),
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
def test_feature_is_right_or_refused(implementation, feature, record_property):
    options = dict(feature.options, max_segments_per_seq=LIMIT)
    operands, d_output = feature.shape.draw()
    arguments = operands, _draw_ids(feature, 0), d_output

    def refusal(backward):
        passes = checks.both_passes(checks.attention(implementation, **options), backward)
        uses = feature.uses + " backward" * backward
        return gaps.refusal(implementation, uses, lambda: jax.eval_shape(passes, *arguments))

    if gap := refusal(backward=False):
        record_property(feature.name, f"refused {gap.name}")
        return
    gap = refusal(backward=True)
    run = checks.prepared(implementation, *arguments, feature.uses, **options)
    # The model runs once for each release, and all that differs between them shows at once.
    packings = 2 if implementation == "te" and current.kernel == "modelled" else 8
    for seed in range(packings if "packed" in feature.uses else 1):
        ids = _draw_ids(feature, seed)
        segments = feature.shape.unpacked_ids() if ids is None else ids
        want = checks.expected(operands, d_output, segments, **options)
        checks.assert_right(run(operands, ids, d_output), *want)
    record_property(feature.name, f"forward {gap.name}" if gap else "right")


def test_unpacked_queries_without_keys_give_zero(implementation):
    operands, d_output = FEWER_KEYS.draw()

    def run():
        return checks.prepared(implementation, operands, None, d_output, **LOWER_RIGHT)

    if not gaps.refusal(implementation, "packed bottom-right square", run):
        want = checks.expected(operands, d_output, FEWER_KEYS.unpacked_ids(), **LOWER_RIGHT)
        checks.assert_right(run()(operands, None, d_output), *want)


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
