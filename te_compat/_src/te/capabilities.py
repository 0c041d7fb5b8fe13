"""What this installation's kernel can do, beyond what its gate says."""

import jax

from te_compat._src.te import bindings
from te_compat._src.te.detect import detect
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.known_faults import KnownFault


def cudnn() -> tuple[int, ...] | None:
    return bindings.cudnn_version() if detect().backend == "nvidia" else None


def suffers(call: KernelCall, fault: KnownFault) -> bool:
    return fault.affects(call) and fault.is_in(detect(), cudnn())


def has_lse_by_token(call: KernelCall) -> bool:
    """Whether the log-sum-exp of packed input is laid out as ``[batch, token, head]``."""
    shape = bindings.packed_lse_shape(call)
    if detect().backend == "rocm":
        return shape[1:] == (call.q_length, call.heads, 1)
    capability = str(getattr(jax.devices()[0], "compute_capability", ""))
    return shape[-1] == 1 and not capability.startswith("12.")
