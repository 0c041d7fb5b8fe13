"""The model accepts, refuses and faults where the source of each release does."""

import pytest
from packaging.version import Version

from te_compat._src.testing import cudnn, faults, gate
from te_compat._src.testing.config import KernelConfig, ModelledMachine

PLAIN = dict(dtype="bfloat16", layout="BSHD_BSHD_BSHD", mask="NO_MASK", bias="NO_BIAS", dropout=0)
PLAIN |= dict(heads=4, kv_heads=4, q_length=1024, kv_length=1024, qk_dim=64, v_dim=64, batch=2)
PACKED = dict(layout="THD_THD_THD", mask="PADDING_CAUSAL_MASK", max_segments=3)
BIAS = dict(bias="POST_SCALE_BIAS", bias_batch=2, bias_heads=1)
SINKS = dict(softmax="LEARNABLE_SOFTMAX")
WINDOW = dict(mask="CAUSAL_MASK", left=7, right=0)
BOTTOM_RIGHT = dict(mask="CAUSAL_BOTTOM_RIGHT_MASK", kv_length=2048)

# Each call has rows of release, GPU, cuDNN and outcome. "refused" is the gate's no, "raises" is
# cuDNN's no after the gate's yes, and "fault" is a call that would run and go wrong.
CASES = {
    "float32": (dict(dtype="float32"), "2.21 90 9.26 refused"),
    "plain": (
        {},
        "2.5 90 9.10.1 fault, 2.6 90 9.10.1 refused, 2.6 90 9.10.2 runs, 2.21 75 9.26 refused, "
        "2.13 120 9.18 runs, 2.14 120 9.18 refused, 2.14 120 9.18.1 runs",
    ),
    "packed": (
        PACKED,
        "1.10 90 9.26 runs, 2.19 80 9.26 refused, 2.20 80 9.18 refused, 2.20 80 9.18.1 fault, "
        "2.21 86 9.26 fault, 2.13 120 9.26 raises, 2.14 120 9.26 fault, 2.21 100 9.26 runs",
    ),
    "packed, one document in a row": (
        PACKED | dict(max_segments=1),
        "2.20 80 9.26 runs, 2.14 120 9.26 fault, 2.17.1 120 9.26 fault, 2.18 120 9.26 runs",
    ),
    "plain on Blackwell": ({}, "2.4 100 9.6 raises, 2.5 100 9.6 refused, 2.5 100 9.7 runs"),
    "padded": (
        dict(mask="PADDING_MASK"),
        "2.11 80 9.5 runs, 2.12 80 9.5 refused, 2.12 80 9.1 runs, 2.12 80 9.6 runs",
    ),
    "packed GQA": (
        PACKED | dict(kv_heads=2),
        "1.12 90 9.26 refused, 1.13 90 9.5 refused, 1.13 90 9.6 runs",
    ),
    "packed sinks": (
        PACKED | SINKS,
        "2.10 90 9.13 refused, 2.10 90 9.17 fault, 2.10 90 9.18 runs, 2.19 90 9.19 runs, "
        "2.21 90 9.19 refused, 2.21 90 9.26 runs",
    ),
    "packed sinks, wide values": (
        PACKED | SINKS | dict(qk_dim=192, v_dim=192),
        "2.19 90 9.25 fault, 2.19 90 9.26 runs",
    ),
    "2**31 elements": (PACKED | dict(batch=2**13), "1.12 90 9.26 fault, 1.13 90 9.5 runs"),
    "mask as bias": (BIAS, "2.4 80 9.26 runs, 2.21 80 9.26 runs"),
    "padded bias": (BIAS | dict(mask="PADDING_MASK"), "2.19 90 9.26 refused, 2.20 90 9.26 runs"),
    "packed bias": (PACKED | BIAS, "2.19 90 9.26 refused, 2.21 90 9.26 refused"),
    "packed bias, bottom-right": (
        PACKED | BIAS | dict(mask="PADDING_CAUSAL_BOTTOM_RIGHT_MASK"),
        "2.1 90 9.26 refused, 2.2 90 9.26 raises, 2.20 90 9.26 refused",
    ),
    "bias and dropout": (BIAS | dict(dropout=0.1), "2.12 90 9.26 runs, 2.12 100 9.26 refused"),
    "window and bias": (WINDOW | BIAS, "2.19 90 9.26 refused, 2.20 90 9.26 runs"),
    "packed window": (
        WINDOW | PACKED,
        "1.13 90 9.26 refused, 2.1 90 9.5 refused, 2.1 90 9.6 runs, 2.9 90 9.14 runs",
    ),
    "long packed window": (
        WINDOW | PACKED | dict(q_length=2048, kv_length=2048),
        "2.9 90 9.14 fault, 2.10 90 9.14 refused, 2.10 90 9.14.1 runs",
    ),
    "bottom-right window": (
        WINDOW | BOTTOM_RIGHT,
        "2.4 100 9.7 runs, 2.5 100 9.7 refused, 2.5 100 9.7.1 runs",
    ),
    "two-sided window": (dict(left=3, right=3), "2.15 90 9.26 refused, 2.16 90 9.26 runs"),
    "bottom-right dropout": (
        BOTTOM_RIGHT | dict(dropout=0.1),
        "2.1 90 9.26 refused, 2.2 90 9.26 raises, 2.20 90 9.26 refused",
    ),
    "odd queries": (dict(q_length=100), "2.8 90 9.26 runs, 2.9 90 9.26 fault, 2.10 90 9.15 runs"),
    "odd keys": (dict(kv_length=100), "2.9 90 9.15 runs, 2.10 90 9.15 fault, 2.10 90 9.15.1 runs"),
    "one token": (dict(q_length=1, kv_length=1), "2.8 90 9.26 runs, 2.10 90 9.26 raises"),
    "heads of 256": (
        dict(qk_dim=256, v_dim=256),
        "2.5 90 9.26 runs, 2.21 80 9.26 refused, 2.17 100 9.26 refused, 2.18 100 9.23 runs, "
        "2.18 100 9.22 refused, 2.21 100 9.23 runs, 2.10 90 9.17.1 runs",
    ),
    "packed heads of 256": (
        PACKED | dict(qk_dim=256, v_dim=256),
        "2.10 90 9.15.1 fault, 2.10 90 9.17.1 fault, 2.10 90 9.19 runs, 2.18 100 9.24 refused, "
        "2.18 100 9.25 runs, 2.21 100 9.25 runs",
    ),
    "packed heads of 32 and 144": (PACKED | dict(qk_dim=32, v_dim=144), "2.10 90 9.15.1 fault"),
    "packed heads of 192 and 128": (
        PACKED | dict(qk_dim=192, v_dim=128),
        "2.10 90 9.15.1 runs, 2.21 100 9.26 runs",
    ),
    "65,535 rows": (dict(batch=2**16 - 1), "2.21 90 9.29 runs"),
    "65,536 rows": (dict(batch=2**16), "2.10 90 9.19 fault, 2.21 90 9.29 fault"),
    "65,024 slots": (PACKED | dict(batch=1016, max_segments=64), "2.21 90 9.29 runs"),
    "slots that round up to 65,536": (
        PACKED | dict(batch=1017, max_segments=64),
        "2.12 90 9.19 runs, 2.13 90 9.19 fault",
    ),
    "one query": (
        dict(q_length=1, mask="PADDING_MASK"),
        "2.13 100 9.18.1 runs, 2.13 100 9.19 fault, 2.21 103 9.24 fault, 2.21 100 9.24.1 runs, "
        "2.21 110 9.25 fault, 2.21 100 9.25.1 runs, 2.21 90 9.19 runs, 2.21 120 9.19 runs",
    ),
    "heads of 192 and 128": (
        dict(qk_dim=192, v_dim=128),
        "2.13 90 9.26 runs, 2.13 100 9.26 runs, 2.13 120 9.26 raises",
    ),
    "heads of 256 and 128": (
        dict(qk_dim=256, v_dim=128),
        "2.8 90 9.10.2 runs, 2.6 90 9.12 refused, 2.6 90 9.13 fault, 2.8 90 9.26 refused",
    ),
}


class Buffer:
    def __init__(self, *shape):
        self.shape = shape


def outcome(config, machine):
    """Of the backward pass."""
    if gate.choose(config, machine).backend == gate.NONE:
        return "refused"
    rules = *cudnn.forward_rules(config, machine), *cudnn.backward_rules(config, machine)
    if any(is_broken for is_broken, _ in rules):
        return "raises"
    bias = Buffer(config.bias_batch, config.bias_heads, config.q_length, config.kv_length)
    try:
        faults.check(config, machine, {"bias": bias}, backward=True)
    except faults.KernelFault:
        return "fault"
    return "runs"


def check(fields, rows):
    for row in rows.split(", "):
        release, gpu, version, want = row.split()
        machine = ModelledMachine(Version(release), (*Version(version).release, 0)[:3], int(gpu))
        assert outcome(KernelConfig(**PLAIN | fields), machine) == want, row


@pytest.mark.parametrize(("fields", "rows"), CASES.values(), ids=CASES)
def test_the_outcome_by_release_gpu_and_cudnn(fields, rows):
    check(fields, rows)


@pytest.mark.parametrize(
    ("fields", "rows"),
    [
        ({}, "2.21 80 9.26 runs, 2.21 90 9.26 runs, 2.14 120 9.26 refused, 2.21 120 9.26 refused"),
        ({}, "2.6 100 9.19 runs, 2.7 100 9.19 raises, 2.11 100 9.19 raises"),
        ({}, "2.12 100 9.18 refused, 2.12 100 9.18.1 runs"),
        (BIAS, "2.21 90 9.26 runs, 2.12 100 9.26 refused, 2.21 100 9.26 refused"),
        (PACKED, "2.21 90 9.26 runs, 2.21 100 9.26 runs, 2.21 80 9.26 refused"),
    ],
)
def test_the_outcome_with_determinism(monkeypatch, fields, rows):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    check(fields, rows)
