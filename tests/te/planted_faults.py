"""Faults that no table lists, to plant in the modelled kernel. Each has a call that meets it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.checks import Shape
from te_compat._src.testing import passes
from te_compat._src.testing.config import is_deterministic

SMALL = Shape(batch=2, q_length=24, heads=2, qk_dim=16)
IDS = np.int32([[1] * 5 + [2] * 16 + [0] * 3, [0] * 3 + [1] * 21])


class Fault(NamedTuple):
    strikes: Callable
    """Takes the kernel's configuration."""
    forward: Callable | None = None
    backward: Callable | None = None
    """Each takes the sound pass, and then that pass's arguments."""
    shape: Shape = SMALL
    ids: np.ndarray | None = IDS
    options: tuple = ()

    def plant(self, monkeypatch):
        for name in "forward", "backward":
            if faulty := getattr(self, name):
                monkeypatch.setattr(passes, name, self._in_place_of(getattr(passes, name), faulty))

    def _in_place_of(self, sound, faulty):
        def run(config, *rest):
            return faulty(sound, config, *rest) if self.strikes(config) else sound(config, *rest)

        return run


def spoiling(name, change):
    def faulty(sound, config, behaviour, operands, results, *rest):
        sound(config, behaviour, operands, results, *rest)
        results[name][...] = change(results[name])

    return faulty


def configured(**changes):
    def faulty(sound, config, *rest):
        sound(replace(config, **{name: f(config) for name, f in changes.items()}), *rest)

    return faulty


def misreading(name, change):
    def faulty(sound, config, behaviour, operands, *rest):
        sound(config, behaviour, {**operands, name: change(operands[name])}, *rest)

    return faulty


def raising(*_):
    raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")


def _aligned_top_left(sound, config, behaviour, *rest):
    sound(config, replace(behaviour, aligns_bottom_right=False), *rest)


def _overflowing(sound, config, behaviour, operands, results):
    sound(config, behaviour, operands, results)
    lse = operands["softmax_aux"]
    if ((lse < -88) & (lse > -1e20)).any():
        results["dq"].fill(np.nan)


_WIDER = configured(left=lambda config: config.left + 1)
_HALF_OF_DQ = spoiling("dq", lambda x: x / 2)
PACKED_GRADIENT = Fault(lambda config: config.packed, backward=_HALF_OF_DQ)
EVERY_GRADIENT = Fault(lambda config: True, backward=_HALF_OF_DQ)
RING_STEP = Fault(lambda config: config.packed and not config.causal, backward=_HALF_OF_DQ)
LOW_LOGITS = Fault(lambda config: config.packed, backward=_overflowing)
DROPOUT = {
    "another mask": Fault(
        lambda config: config.dropout, backward=misreading("rng_state", lambda x: x + 1)
    ),
    "another rate": Fault(
        lambda config: config.dropout, *[configured(dropout=lambda x: x.dropout / 2)] * 2
    ),
}
AVOIDED = {
    "packed gradient": PACKED_GRADIENT,
    "one head size": Fault(
        lambda config: config.qk_dim == 24,
        spoiling("output", lambda x: x * 0.9),
        shape=replace(SMALL, qk_dim=24),
        ids=None,
    ),
    "groups of three": Fault(
        lambda config: config.heads == 3 * config.kv_heads,
        backward=spoiling("dk", lambda x: x / 3),
        shape=replace(SMALL, heads=12, kv_heads=4),
    ),
    "a window one key too wide": Fault(
        lambda config: config.left >= 0, _WIDER, _WIDER, options=[("local_window_size", (3, 0))]
    ),
    "a window over many keys": Fault(
        lambda config: config.left >= 0 and config.kv_length > 1024,
        *(_WIDER, _WIDER, Shape(1, 1152, heads=1, qk_dim=16), None),
        options=[("local_window_size", (3, 0))],
    ),
    "alignment": Fault(
        lambda config: True,
        *(_aligned_top_left, _aligned_top_left, replace(SMALL, kv_length=40), None),
        options=[("is_causal", True), ("causal_alignment", "bottom_right")],
    ),
    "sinks ignored": Fault(
        lambda config: config.has_sinks,
        configured(softmax=lambda _: "VANILLA_SOFTMAX"),
        shape=replace(SMALL, extras={"sinks": (2,)}),
        ids=None,
    ),
    "statistics in base 2": Fault(
        lambda config: config.packed,
        spoiling("softmax_aux", lambda x: x / np.log(2)),
        misreading("softmax_aux", lambda x: x * np.float32(np.log(2))),
        options=[("return_residual", True)],
    ),
    "padding unwritten": Fault(
        lambda config: config.packed, backward=spoiling("dv", lambda x: np.where(x == 0, 3, x))
    ),
    "a single query": Fault(
        lambda config: config.q_length == 1,
        spoiling("output", lambda x: x[:, :, ::-1].copy()),
        shape=replace(SMALL, q_length=1, kv_length=24),
        ids=None,
    ),
    "later keys of a block": Fault(
        lambda config: config.left == 0,
        spoiling("output", lambda x: x * 0.8),
        options=dict(is_causal=True, bidirectional=IDS),
    ),
    "heads with spare dimensions": Fault(
        lambda config: config.qk_dim > config.v_dim,
        backward=_HALF_OF_DQ,
        options=dict(mask=np.arange(24) % 3 > 0),
    ),
    "pieces of a cache": Fault(
        lambda config: config.packed and not config.causal,
        spoiling("output", lambda x: x * 0.5),
        shape=replace(SMALL, q_length=2, kv_length=300),
        ids=None,
        options=dict(is_causal=True, query_offset=5),
    ),
    "determinism": Fault(lambda config: config.packed and is_deterministic(), backward=_HALF_OF_DQ),
    "an exception": Fault(lambda config: config.packed, backward=raising),
}
REFUSED = {
    "float16": Fault(
        lambda config: config.dtype == "float16",
        spoiling("output", lambda x: x * 0.98),
        shape=replace(SMALL, dtype="float16"),
        ids=None,
    ),
    "the gradient of a bias": Fault(
        lambda config: config.has_bias,
        backward=spoiling("dbias", np.zeros_like),
        shape=replace(SMALL, extras={"bias": (1, 2, 24, 24)}),
        ids=None,
    ),
}
