"""What the native library knows, apart from the arrays: its machine, and a call's options."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from packaging.version import Version

Rule = tuple[bool, str]
"""Whether the call breaks the rule, and the rule in words."""


@dataclass
class ModelledMachine:
    """What the modelled library reports. Tests may change it; JAX's caches must then be cleared."""

    release: Version | None = None
    cudnn: tuple[int, ...] = (9, 26, 0)
    compute_capability: int = 90
    is_rocm: bool = False

    def become_gfx942(self) -> None:
        """AMD's Python reports this cuDNN, so that no test of the version stands in its way."""
        self.cudnn, self.compute_capability, self.is_rocm = (99, 0, 0), 94, True

    def since(self, release: str) -> bool:
        """Whether the modelled release is this one or a later one."""
        assert self.release is not None, "loader.install sets the release"
        return self.release >= Version(release)

    def __str__(self) -> str:
        if self.is_rocm:
            return f"modelled TransformerEngine {self.release}, gfx942"
        cudnn = ".".join(map(str, self.cudnn))
        return (
            f"modelled TransformerEngine {self.release}, cuDNN {cudnn}, sm{self.compute_capability}"
        )


class Choice(NamedTuple):
    """A gate's answer."""

    backend: str
    reason: str = ""
    """Why there is none."""


@dataclass(frozen=True)
class KernelConfig:
    """The sizes and options of one call. Enums are held by name, without their ``NVTE_``."""

    dtype: str
    layout: str
    mask: str
    bias: str
    heads: int
    kv_heads: int
    q_length: int
    kv_length: int
    qk_dim: int
    v_dim: int
    dropout: float
    softmax: str = "VANILLA_SOFTMAX"
    left: int = -1
    right: int = -1
    """The window, in keys on each side of the query. -1 is no bound."""
    training: bool = True
    return_max_logit: bool = False
    # The library's choice of a kernel does not depend on the remaining fields.
    batch: int = 1
    max_segments: int = 1
    scale: float = 1.0
    bias_batch: int = 0
    bias_heads: int = 0

    @property
    def packed(self) -> bool:
        return self.layout.startswith("T")

    @property
    def padding(self) -> bool:
        return "PADDING" in self.mask

    @property
    def causal(self) -> bool:
        return "CAUSAL" in self.mask

    @property
    def bottom_right(self) -> bool:
        return "BOTTOM_RIGHT" in self.mask

    @property
    def has_bias(self) -> bool:
        return self.bias != "NO_BIAS"

    @property
    def has_sinks(self) -> bool:
        return self.softmax != "VANILLA_SOFTMAX"

    @property
    def slots(self) -> int:
        """How many documents the call has room for. An unpacked row holds one."""
        return self.batch * (self.max_segments if self.packed else 1)

    def aligns_bottom_right(self, machine: ModelledMachine) -> bool:
        """The library turns a square bottom-right mask into a top-left one.

        Before 2.2 it does so even with padding, where the two differ. AMD's library never does.
        """
        if machine.is_rocm:
            return self.bottom_right
        is_square = self.q_length == self.kv_length
        return self.bottom_right and (not is_square or (self.padding and machine.since("2.2")))

    def right_bound(self, machine: ModelledMachine) -> int:
        """How many later keys a query sees, or -1 for all.

        The window's right bound reaches cuDNN from 2.12, and then overrides a causal mask. On
        ROCm a causal mask overrides it, and it counts only beside a left bound.
        """
        if machine.is_rocm:
            return 0 if self.causal else self.right if self.left >= 0 else -1
        if self.right >= 0 and machine.since("2.12") and machine.cudnn >= (9, 6):
            return self.right
        return 0 if self.causal else -1

    def has_stats_by_token(self, machine: ModelledMachine) -> bool:
        """Whether the log-sum-exp is stored as [tokens, heads], not [slots, heads, length]."""
        gpu = machine.compute_capability
        if not (self.packed and machine.since("1.13") and machine.cudnn >= (9, 6)):
            return False
        return gpu >= 90 and not (gpu == 120 and machine.since("2.14"))

    def has_bias_gradient(self, machine: ModelledMachine) -> bool:
        """Whether the backward pass writes the gradient of the bias."""
        shape = self.bias_batch, self.bias_heads
        if machine.is_rocm:
            return self.has_bias
        if machine.since("2.13"):
            return self.has_bias and (*shape, self.q_length) != (1, 1, 1)
        return self.has_bias and shape == (1, self.heads)


def is_deterministic() -> bool:
    """Whether TransformerEngine asks cuDNN for a deterministic backward pass."""
    return not int(os.getenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "1"))


def name_of(member: Any) -> str:
    """The name of a member of one of TransformerEngine's enums, public or native."""
    return str(member.name).removeprefix("NVTE_")
