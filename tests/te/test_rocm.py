"""te_compat over the model of AMD's gate. No AMD kernel runs here."""

from dataclasses import replace

import numpy as np
import pytest

from harness import checks
from harness.checks import Shape
from harness.environment import current
from te_compat import UnsupportedError, detect, testing

pytestmark = [pytest.mark.te, pytest.mark.modelled, pytest.mark.usefixtures("gfx942")]

SHAPE = Shape(batch=1, q_length=256, heads=2, qk_dim=16)
IDS = np.int32([[1] * 200 + [2] * 50 + [0] * 6])


def check(ids, shape=SHAPE, **options):
    """Returns the kernel calls."""
    operands, d_output = shape.draw()
    try:
        program = checks.prepared("te", operands, ids, d_output, **options)
    except UnsupportedError as error:  # On AMD's 1.11 it would count as an expected failure.
        pytest.fail(str(error))
    with testing.kernel_calls() as calls:
        got = program(operands, ids, d_output)
    segments = shape.unpacked_ids() if ids is None else ids
    checks.assert_right(got, *checks.expected(operands, d_output, segments, **options))
    return calls


@pytest.mark.smoke
def test_causal_attention_runs_on_every_version():
    assert detect().backend == "rocm"
    assert {call.mask for call in check(None, is_causal=True)} == {"CAUSAL_MASK"}


@pytest.mark.parametrize(
    "fields",
    [dict(kv_heads=1), dict(kv_length=100), dict(v_dim=32), dict(extras={"sinks": (2,)})],
    ids=["GQA", "cross", "unequal-head-sizes", "sinks"],
)
def test_whole_rows_run_on_every_version(fields):
    check(None, replace(SHAPE, **fields))


needs_windows = pytest.mark.skipif(
    current.kernel != "none" and current.before("1.12"), reason="AMD's 1.11 has no windows"
)


@needs_windows
@pytest.mark.parametrize("ids", [None, IDS], ids=["unpacked", "packed"])
@pytest.mark.parametrize("window", [(64, None), (300, 16)], ids=str)
def test_a_window_for_which_the_gate_raises_takes_another_route(ids, window):
    """A bound that hides no key is no bound, so the second window is one-sided too."""
    calls = check(ids, local_window_size=window, max_segments_per_seq=None if ids is None else 2)
    assert {call.packed for call in calls} == {ids is not None}


@needs_windows
def test_a_two_sided_window_stays_on_the_packed_kernel():
    calls = check(IDS, local_window_size=(64, 16), max_segments_per_seq=2)
    assert calls and all(call.packed for call in calls)
