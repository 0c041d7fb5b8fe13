"""What te_compat refuses, and where. Each gap stands here once, with its reason.

The expectations are strict both ways: a call in a gap must be refused, and any other must work.
"""

from collections.abc import Callable
from dataclasses import dataclass

from harness.environment import current
from te_compat import UnsupportedError


@dataclass(frozen=True)
class Gap:
    name: str
    reason: str
    uses: str
    """A call is in the gap if it uses all of these."""
    is_open: Callable[[], bool]
    message: str
    """What the refusal must name as the feature."""


def _before(release):
    return lambda: current.before(release)


def _cudnn_before(*version):
    return current.cudnn is not None and current.cudnn < version


GAPS = (
    Gap(
        "2.17",
        "Every backward pass of 2.17 needs cuDNN 9.22",
        "backward",
        lambda: current.release.release[:2] == (2, 17) and _cudnn_before(9, 22),
        "backward pass",
    ),
    Gap("cap", "No fused kernel has a soft cap", "soft-cap", lambda: True, "logits_soft_cap"),
    Gap(
        "steps",
        "A ring or an all-gather needs statistics by token, which came with 1.13",
        "steps",
        _before("1.13"),
        "context parallelism",
    ),
    *(
        Gap(
            f"steps-{use}",
            f"A ring or an all-gather with {name} needs the packed kernel of 2.1",
            f"steps {use}",
            _before("2.1"),
            "context parallelism",
        )
        for use, name in [("window", "a window"), ("bottom-right", "causal chunks of whole rows")]
    ),
    Gap(
        "steps-untiled",
        "Before 2.2, a causal all-gather over chunks needs a multiple of 64 tokens on each rank",
        "steps bottom-right untiled",
        _before("2.2"),
        "context parallelism",
    ),
)

AMD_1_11 = "AMD's 1.11 has no padding, packed input, bias or window, so no mask can be built"
"""Most tests lie in this gap, so there a refusal of the whole call counts as an expected failure.
tests/te/test_rocm.py has the calls that must work."""

FAIL_ON_AMD_1_11 = (
    "test_a_fault_that_no_table_lists_is_avoided",
    "test_a_fault_with_no_way_round_is_refused_and_the_default_leaves_the_kernel",
    "test_a_tuple_takes_the_first_implementation_that_serves",
    "test_a_working_release_passes_and_says_which_features_it_has",
    "test_each_step_of_a_ring_is_tried",
    "test_the_largest_logit_follows_the_output[te]",
    "test_the_run_tries_each_feature_afresh",
    "test_what_no_kernel_has",
    "test_without_a_backward_kernel_only_a_gradient_leaves_the_kernel",
)
"""These tests, or some of their cases, lie in that gap too, but catch its refusal and then fail in
another way."""


def is_in_amds_gap(error):
    is_refusal = isinstance(error, UnsupportedError) and error.feature == "fused attention"
    return is_refusal and current.is_amds_1_11


def gaps_of(implementation, uses):
    if implementation != "te":
        return []
    return [g for g in GAPS if set(g.uses.split()) <= set(uses.split()) and g.is_open()]


def refusal(implementation, uses, call):
    """If `uses` lies in a gap, check that `call()` is refused for that reason, and return the gap.

    Else return None, with `call` not made.
    """
    gaps = gaps_of(implementation, uses)
    if not gaps:
        return None
    try:
        call()
    except UnsupportedError as raised:
        error = raised
    else:
        raise AssertionError(f"not refused, though it lies in {gaps}")
    if is_in_amds_gap(error):
        raise error
    named = [gap for gap in gaps if gap.message in error.feature]
    assert named, f"refused for another reason than {gaps}: {error}"
    return named[0]
