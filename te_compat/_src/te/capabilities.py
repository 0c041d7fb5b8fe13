"""What this machine is, and what its kernel can do beyond what the gate says."""

from typing import NamedTuple

from te_compat._src.te import bindings
from te_compat._src.te.detect import Installation, detect
from te_compat._src.te.kernel_call import KernelCall


class Machine(NamedTuple):
    installation: Installation
    cudnn: tuple[int, ...] | None = None
    """None on ROCm, as is the compute capability."""
    compute_capability: int | None = None


def machine() -> Machine:
    """For an installation whose JAX side imports."""
    if detect().backend != "nvidia":
        return Machine(detect())
    return Machine(detect(), bindings.cudnn_version(), bindings.compute_capability())


def has_lse_by_token(call: KernelCall) -> bool:
    """Whether the log-sum-exp of packed input is laid out as ``[batch, token, head]``."""
    shape = bindings.packed_lse_shape(call)
    if detect().backend == "rocm":
        return shape[1:] == (call.q_length, call.heads, 1)
    return shape[-1] == 1
