"""The model answers for gfx942 as the source of AMD's fork does."""

import jax
import pytest
from packaging.version import Version

from harness import checks, raw_te
from harness.checks import Shape
from te_compat._src.testing import faults, gate, rocm
from te_compat._src.testing.config import KernelConfig, ModelledMachine
from tests import needs
from tests.testing import direct
from tests.testing.test_gate import BIAS, BOTTOM_RIGHT, PACKED, PLAIN, SINKS, WINDOW

NONE = "No_Backend"


def on(release):
    machine = ModelledMachine(Version(release))
    machine.become_gfx942()
    return machine


def backend(fields, release="2.17"):
    return gate.choose(KernelConfig(**PLAIN | fields), on(release)).backend


@pytest.mark.parametrize(
    ("fields", "old", "new"),
    [
        ({}, "CK", "CK"),
        (dict(kv_heads=2, mask="CAUSAL_MASK", qk_dim=12, v_dim=12), "CK", "CK"),
        (dict(mask="CAUSAL_MASK", kv_length=2048), NONE, "CK"),
        (dict(mask="PADDING_MASK"), NONE, "CK"),
        (dict(qk_dim=256, v_dim=128), NONE, "CK"),
        *((fields, NONE, "CK") for fields in (PACKED, BIAS, BOTTOM_RIGHT, SINKS, WINDOW | BIAS)),
        (dict(qk_dim=512, v_dim=512), "CK", "AOTriton"),
        (PACKED | BIAS, NONE, NONE),
        (PACKED | dict(mask="CAUSAL_MASK"), NONE, NONE),
        (dict(dtype="float32"), NONE, NONE),
        (dict(return_max_logit=True), NONE, NONE),
    ],
)
def test_the_backend_on_1_11_and_later(fields, old, new):
    assert (backend(fields, "1.11"), backend(fields)) == (old, new)


@pytest.mark.parametrize(
    ("mask", "left", "right"), [("NO_MASK", 7, -1), ("PADDING_MASK", -1, 7), ("CAUSAL_MASK", -1, 7)]
)
def test_a_one_sided_window_raises(mask, left, right):
    with pytest.raises(RuntimeError, match="takes no window"):
        backend(dict(mask=mask, left=left, right=right))


@pytest.mark.parametrize(
    ("mask", "left", "right", "bound"),
    [
        ("CAUSAL_MASK", 7, 7, 0),
        ("CAUSAL_MASK", 7, -1, 0),
        ("NO_MASK", -1, 0, -1),
        ("NO_MASK", 7, 3, 3),
    ],
)
def test_the_mask_mends_other_windows(mask, left, right, bound):
    fields = dict(mask=mask, left=left, right=right)
    assert backend(fields) == "CK"
    assert KernelConfig(**PLAIN | fields).right_bound(on("2.7")) == bound


def test_the_variables_turn_backends_off(monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    assert (backend({}, "1.11"), backend({})) == ("CK", NONE)
    monkeypatch.setenv("NVTE_FUSED_ATTN", "1")
    monkeypatch.setenv("NVTE_FUSED_ATTN_CK", "0")
    assert (backend({}), backend(PACKED), backend(dict(kv_heads=2))) == ("AOTriton", NONE, NONE)
    monkeypatch.setenv("NVTE_FUSED_ATTN_AOTRITON", "0")
    assert backend({}) == NONE


@pytest.mark.parametrize(
    "fields", [dict(batch=2**16), dict(q_length=100), PACKED | dict(batch=2**13)]
)
@pytest.mark.parametrize("release", ["1.12", "2.9"])
def test_the_faults_of_cudnn_do_not_apply(fields, release):
    config = KernelConfig(**PLAIN | fields)
    assert faults.check(config, on(release), {}, backward=True) is None


def test_scratch_memory_grows_with_the_slots_only_if_it_is_16_bits_wide(monkeypatch):
    def sizes():
        calls = (KernelConfig(**PLAIN | PACKED | dict(max_segments=n)) for n in (2, 8))
        return list(map(rocm.backward_workspace, calls))

    assert sizes() == [2**21, 2**21]
    monkeypatch.setenv("NVTE_CK_IS_V3_ATOMIC_FP32", "0")
    assert sizes() == [2**22, 2**24]


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.usefixtures("gfx942")
@needs.descriptor
def test_raw_te_trains_what_cudnn_would_refuse():
    """Heads of 12, and a bias beside a window."""
    shape = Shape(batch=1, q_length=8, qk_dim=12, extras={"bias": (1, 4, 8, 8)})
    operands, d_output = shape.draw()
    with raw_te.guard():
        got = direct.both_passes(direct.attend, operands, None, d_output, window_size=(2, 1))
        with pytest.raises(RuntimeError, match="takes no window"):
            jax.jit(lambda: direct.attend(operands, window_size=(2, -1))).lower()
    want, _ = checks.expected(operands, d_output, shape.unpacked_ids(), local_window_size=(2, 1))
    checks.assert_right(got, want)
