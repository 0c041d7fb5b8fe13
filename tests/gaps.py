"""What te_compat refuses, and where. Each gap stands here once, with its reason.

The expectations are strict both ways: a call in a gap must be refused, and any other must work.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

from te_compat import UnsupportedError
from tests.environment import current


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
        "bias", "The kernel takes no bias with a padding mask", "packed bias", lambda: True, "bias"
    ),
    Gap(
        "2.17",
        "Every backward pass of 2.17 needs cuDNN 9.22",
        "backward",
        lambda: current.release.release[:2] == (2, 17) and _cudnn_before(9, 22),
        "backward pass",
    ),
    Gap(
        "2.9",
        "With bias and dropout, the backward pass of 2.9 needs a multiple of 128 queries",
        "bias dropout ragged backward",
        lambda: current.release.release[:2] == (2, 9),
        "bias and dropout",
    ),
    Gap("ck", "CK has no sinks", "sinks", lambda: current.backend == "rocm", "sinks"),
    Gap(
        "sink-grad",
        "The packed backward pass with sinks reads out of bounds before cuDNN 9.26",
        "packed sinks backward",
        lambda: _cudnn_before(9, 26),
        "sinks",
    ),
    Gap(
        "square",
        "Before 2.2, bottom-right alignment in rows of equal length is computed top-left",
        "packed bottom-right square",
        _before("2.2"),
        "bottom-right",
    ),
    Gap("sinks", "Sinks came with 2.10", "sinks", _before("2.10"), "sinks"),
    Gap("window", "Windows came with 1.12", "window", _before("1.12"), "window"),
    Gap("packed-window", "Packed windows came with 2.1", "packed window", _before("2.1"), "window"),
    *(
        Gap(
            f"window-{extra}",
            f"A window together with {extra} came with 2.20",
            f"window {extra}",
            _before("2.20"),
            "window",
        )
        for extra in ("bias", "dropout")
    ),
    Gap(
        "two-sided",
        "A window's right bound reaches the kernel from 2.12",
        "two-sided",
        _before("2.12"),
        "window",
    ),
    Gap(
        "align",
        "Bottom-right alignment came with 1.11",
        "bottom-right",
        _before("1.11"),
        "bottom-right",
    ),
    Gap(
        "packed-align",
        "Packed bottom-right alignment came with 2.1",
        "packed bottom-right",
        _before("2.1"),
        "bottom-right",
    ),
    Gap("sizes", "Unequal head sizes came with 2.5", "unequal", _before("2.5"), "head sizes"),
    Gap(
        "spread",
        "Context parallelism needs statistics by token, which came with 1.13",
        "spread",
        _before("1.13"),
        "context parallelism",
    ),
    Gap("gqa", "Packed GQA and MQA came with 1.13", "packed gqa", _before("1.13"), "key heads"),
)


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
    with pytest.raises(UnsupportedError) as raised:
        call()
    named = [gap for gap in gaps if gap.message in raised.value.feature]
    assert named, f"refused for another reason than {gaps}: {raised.value}"
    return named[0]
