"""What this machine is, and what its kernel can do beyond what the gate says."""

import os
from dataclasses import replace
from typing import NamedTuple

from te_compat._src.te import bindings
from te_compat._src.te.detect import Installation, detect
from te_compat._src.te.kernel_call import KernelCall

NONDETERMINISM = "NVTE_ALLOW_NONDETERMINISTIC_ALGO"
# TransformerEngine, cuDNN's front end or AMD's backends choose attention kernels by these.
_PREFIXES = "NVTE_FUSED_ATTN", "NVTE_CK_", NONDETERMINISM, "CUDNN_FRONTEND_ATTN"


class Machine(NamedTuple):
    installation: Installation
    cudnn: tuple[int, ...] | None = None
    """None on ROCm, as is the compute capability."""
    compute_capability: int | None = None
    variables: tuple[tuple[str, str], ...] = ()
    """The environment variables that are set and bear on the choice of a kernel."""

    def is_zero(self, variable: str) -> bool:
        return dict(self.variables).get(variable, "").strip() == "0"

    @property
    def is_deterministic(self) -> bool:
        return self.is_zero(NONDETERMINISM)


def machine() -> Machine:
    """For an installation whose JAX side imports."""
    names = sorted(name for name in os.environ if name.startswith(_PREFIXES))
    variables = tuple((name, os.environ.get(name, "")) for name in names)
    if detect().backend != "nvidia":
        return Machine(detect(), variables=variables)
    return Machine(detect(), bindings.cudnn_version(), bindings.compute_capability(), variables)


def has_lse_by_token(call: KernelCall) -> bool:
    """Whether the log-sum-exp of packed input is laid out as ``[batch, token, head]``."""
    shape = bindings.packed_lse_shape(call)
    if detect().backend == "rocm":
        return shape[1:] == (call.q_length, call.heads, 1)
    return shape[-1] == 1


def has_scratch_by_slot(call: KernelCall) -> bool:
    """Whether the packed backward kernel asks for scratch memory for a whole row in each slot."""
    if bindings.ask_gate(call) is not None:
        return False
    own, least = (bindings.packed_scratch(replace(call, slots=n)) for n in (call.slots, 2))
    return own > 4 * least
