"""Calls that TransformerEngine accepts and gets wrong, where no signature shows it.

This is the one place where a version number decides anything. The planner sends no call that has
one of these faults to the kernel.
"""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Literal

import jax
from packaging.specifiers import SpecifierSet

from te_compat._src.te import capabilities
from te_compat._src.te.capabilities import NONDETERMINISM, Machine, has_scratch_by_slot
from te_compat._src.te.kernel_call import KernelCall

_TE = "https://github.com/NVIDIA/TransformerEngine"
_WORKSPACE_LIMIT = "CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT"
_ROCM = "https://github.com/ROCm/TransformerEngine"


@dataclass(frozen=True)
class KnownFault:
    feature: str
    """The kind of call."""
    effect: str
    """What goes wrong with it."""
    affects: Callable[[KernelCall], bool]
    suggestion: str
    link: str = ""
    handling: Literal["avoided", "refused"] = "avoided"
    """A fault is avoided by a polyfill, and refused if none can help."""
    backend: str = "nvidia"
    releases: str = ""
    cudnn: str = ""
    gpus: Container[int] | None = None
    applies: Callable[[Machine], bool] = lambda machine: True
    """Any further condition, such as an environment variable."""

    @property
    def summary(self) -> str:
        return f"{self.feature}: {self.effect}"

    def is_in(self, machine: Machine) -> bool:
        cudnn = ".".join(map(str, machine.cudnn or ()))
        return (
            machine.installation.backend == self.backend
            and _matches(self.releases, str(machine.installation.version or ""))
            and _matches(self.cudnn, cudnn)
            and (self.gpus is None or machine.compute_capability in self.gpus)
            and self.applies(machine)
        )


def _matches(specifier: str, version: str) -> bool:
    return not specifier or (bool(version) and SpecifierSet(specifier).contains(version, True))


def _is_unmasked_backward(call: KernelCall) -> bool:
    return call.backward and call.layout == "full"


def _overflows_int32(call: KernelCall) -> bool:
    tokens = max(call.q_length * call.heads, call.kv_length * call.kv_heads)
    elements = call.batch * tokens * max(call.qk_dim, call.v_dim)
    return call.packed and elements >= 2**31 * call.devices


def _deterministic_scratch(call: KernelCall) -> int:
    """In bytes on one device, if the call is spread over all of them in the best way."""
    devices = max(call.devices, jax.device_count())
    rows, heads = math.ceil(call.batch / devices), call.heads // math.ceil(devices / call.batch)
    return 2 * max(rows * call.slots, 32) * heads * rows**2 * call.q_length * call.kv_length


def _has_huge_deterministic_scratch(call: KernelCall) -> bool:
    """The parts of halved rows have clean padding. Their scratch is quadratic too, so they are no
    way round."""
    is_huge = call.packed and _deterministic_scratch(call) > 2**36
    return call.backward and (is_huge or call.has_clean_padding)


def _has_linear_determinism(machine: Machine) -> bool:
    return machine.is_zero(_WORKSPACE_LIMIT) and (machine.cudnn or ()) >= (9, 25)


OVERFLOWS = tuple(
    KnownFault(
        feature="a packed batch of 2**31 elements on one device",
        effect="its offsets overflow before TransformerEngine 1.13 or cuDNN 9.5",
        affects=_overflows_int32,
        suggestion="Put a smaller batch on each device, or upgrade both",
        link=f"{_TE}/pull/1230",
        handling="refused",
        releases=releases,
        cudnn=cudnn,
    )
    for releases, cudnn in [("<=1.13.0rc99", ""), (">1.13.0rc99", "<9.5")]
)

MOST_SLOTS = 2**16 - 512
"""From 2.13, TransformerEngine rounds the slots up to a multiple of 512."""
LARGE_BATCH = KnownFault(
    feature="the backward pass over 65,536 or more rows, slots or heads on one device",
    effect="the kernel cannot be launched",
    affects=lambda call: False,  # No such call reaches the kernel: each shard runs it in pieces.
    suggestion="Split the batch",
)

KNOWN_FAULTS = (
    *OVERFLOWS,
    LARGE_BATCH,
    KnownFault(
        feature="the backward pass of TransformerEngine 2.17",
        effect="this release's wheels set an attribute that cuDNN rejects before 9.22",
        affects=lambda call: call.backward,
        suggestion="Upgrade cuDNN, or install TransformerEngine 2.16 or 2.18",
        handling="refused",
        releases="==2.17.*,>=2.17.0",
        cudnn="<9.22",
    ),
    KnownFault(
        feature="attention on cuDNN 9.10.0 and 9.10.1",
        effect="NVIDIA has withdrawn the 16-bit attention kernels of these two releases",
        affects=lambda call: True,
        suggestion="Install cuDNN 9.10.2 or later",
        link=f"{_TE}/pull/1937",
        handling="refused",
        cudnn=">=9.10.0,<9.10.2",
    ),
    KnownFault(
        feature="packed input on sm80 to sm89 and on sm120",
        effect="the kernel writes statistics for each slot, past the end of the buffer",
        affects=lambda call: call.packed,
        suggestion="Run on sm90 or sm100",
        link=f"{_TE}/pull/2964",
        gpus=(*range(80, 90), *range(120, 130)),
    ),
    KnownFault(
        feature="packed input before cuDNN 9.3",
        effect="the kernel cannot skip an unused slot",
        affects=lambda call: call.packed,
        suggestion="Upgrade cuDNN",
        cudnn="<9.3",
    ),
    KnownFault(
        feature="the unmasked backward pass, unless the queries are a multiple of 128",
        effect="under CUDA graphs it reads lengths from memory that has been freed",
        affects=lambda call: _is_unmasked_backward(call) and call.q_length % 128 > 0,
        suggestion="Install TransformerEngine 2.10 and cuDNN 9.15.1, or later",
        link=f"{_TE}/pull/2344",
        # Early development builds of 2.10 and 2.11 are still much like 2.9.
        releases=">=2.9.0.dev0,!=2.10.0,<=2.11.0rc99",
    ),
    KnownFault(
        feature="the unmasked backward pass, unless the keys are a multiple of 128",
        effect="under CUDA graphs it reads lengths from memory that has been freed",
        affects=lambda call: _is_unmasked_backward(call) and call.kv_length % 128 > 0,
        suggestion="Install cuDNN 9.15.1 or later",
        link=f"{_TE}/pull/2344",
        releases=">=2.10.0.dev0",
        cudnn="<=9.15.0",
    ),
    KnownFault(
        feature="the backward pass with no mask at all, over 64, 192, 320, ... keys",
        effect="a query whose logits are all below -88 gets NaN gradients",
        affects=lambda call: (
            _is_unmasked_backward(call) and not call.band.causal and call.kv_length % 128 == 64
        ),
        suggestion="Pass a padding mask",
        link="https://github.com/NVIDIA/cudnn-frontend/issues/160",
    ),
    KnownFault(
        feature="the packed backward pass, unless the head size is a multiple of 16",
        effect="its scratch memory grows with the square of the length",
        affects=lambda call: (
            call.packed and call.backward and (call.qk_dim % 16 > 0 or call.v_dim % 16 > 0)
        ),
        suggestion="Pad the heads with zeros",
    ),
    KnownFault(
        feature="the backward pass on sm90 with unequal head sizes of 128 or more, but 192 and 128",
        effect="the gradients are wrong",
        affects=lambda call: (
            call.backward
            and 128 <= min(call.qk_dim, call.v_dim) < max(call.qk_dim, call.v_dim)
            and (call.qk_dim, call.v_dim) != (192, 128)
        ),
        suggestion="Pad the heads to one size",
        cudnn=">=9.11",
        gpus=(90,),
    ),
    KnownFault(
        feature="the packed backward pass on sm90 with a head size over 128, but 192 and 128",
        effect="the gradients are wrong",
        affects=lambda call: (
            call.packed
            and call.backward
            and max(call.qk_dim, call.v_dim) > 128
            and (call.qk_dim, call.v_dim) != (192, 128)
        ),
        suggestion="Install cuDNN 9.18 or later",
        cudnn="<9.18",
        gpus=(90,),
    ),
    KnownFault(
        feature="a single query on sm100 and sm110",
        effect="the output can be wrong",
        affects=lambda call: call.q_length == 1,
        suggestion="Install cuDNN 9.25.1 or later",
        link="https://github.com/pytorch/pytorch/issues/193893",
        cudnn=">=9.19,!=9.24.1,<9.25.1",
        gpus=range(100, 120),
    ),
    KnownFault(
        feature="the backward pass of a single query with no mask at all",
        effect="with one row on a device, logits that are all below -88 give NaN gradients",
        affects=lambda call: (
            _is_unmasked_backward(call) and not call.band.causal and call.q_length == 1
        ),
        suggestion="Pass a padding mask",
        link="https://github.com/NVIDIA/cudnn-frontend/issues/1072",
    ),
    KnownFault(
        feature="a single query over a long cache with lengths",
        effect="cuDNN's kernel for decoding is not chosen, and a step takes up to 9 times as long",
        affects=lambda call: (
            call.layout == "padded"
            and call.q_length == 1
            and call.kv_length > 1024
            and not call.options.dropout_rate
        ),
        suggestion="Use the packed kernel",
        releases=">=2.18.0.dev0",
        cudnn=">=9.24",
        gpus=range(90, 120),
    ),
    KnownFault(
        feature="a partly filled cache of keys on sm89 and sm120",
        effect="NVIDIA turns the kernel off for it in PyTorch, for a numerical fault",
        affects=lambda call: (
            call.layout != "full"
            and not call.band.aligned
            and (call.band.bottom_right or call.q_length == 1)
        ),
        suggestion="Run on another GPU",
        link=f"{_TE}/pull/1776",
        gpus=(89, 120),
    ),
    KnownFault(
        feature=f"the backward pass with {NONDETERMINISM}=0 before sm90",
        effect="NVIDIA turns the kernel off for it in PyTorch, as it may not be deterministic",
        affects=lambda call: call.backward,
        suggestion=f"Unset {NONDETERMINISM}",
        handling="refused",
        gpus=range(90),
        applies=lambda machine: machine.is_deterministic,
    ),
    KnownFault(
        feature=f"a large packed backward pass on sm90 with {NONDETERMINISM}=0",
        effect="its scratch memory grows with the square of the tokens, to over 64 GiB",
        affects=_has_huge_deterministic_scratch,
        suggestion=f"With TransformerEngine 2.21 and cuDNN 9.25 or later, set {_WORKSPACE_LIMIT}=0",
        link="https://github.com/NVIDIA/cudnn-frontend/pull/398",
        gpus=(90,),
        applies=lambda machine: machine.is_deterministic and not _has_linear_determinism(machine),
    ),
    KnownFault(
        feature="a window over more than 1,024 keys, unless it is causal and has no padding",
        effect="the results are wrong in cuDNN 9.14.0",
        affects=lambda call: (
            call.band.left is not None
            and call.kv_length > 1024
            and not (call.band.causal and call.layout == "full")
        ),
        suggestion="Install cuDNN 9.15 or later",
        cudnn="==9.14.0",
    ),
    KnownFault(
        feature="a window with no right bound, or a bottom-right one in rows of equal length",
        effect="TransformerEngine accepts it, and cuDNN raises an error before 9.10.2",
        affects=lambda call: (
            call.band.left is not None
            and (
                call.band.right is None
                or (call.band.bottom_right and call.q_length == call.kv_length)
            )
        ),
        suggestion="Upgrade cuDNN",
        cudnn="<9.10.2",
    ),
    KnownFault(
        feature="a single causal query",
        effect="TransformerEngine accepts it, and cuDNN raises an error before 9.10",
        affects=lambda call: call.q_length == 1 and call.band.right is not None,
        suggestion="Upgrade cuDNN",
        cudnn="<9.10",
    ),
    KnownFault(
        feature="the kernel's own sinks with packed input",
        effect="cuDNN has them only from 9.18",
        affects=lambda call: call.packed and call.has_sinks,
        suggestion="Upgrade cuDNN",
        link=f"{_TE}/pull/2568",
        cudnn="<9.18",
    ),
    KnownFault(
        feature="bottom-right alignment of documents in rows of equal length",
        effect="before TransformerEngine 2.2 they are aligned top-left",
        affects=lambda call: call.band.bottom_right and call.q_length == call.kv_length,
        suggestion="Upgrade TransformerEngine",
        releases="<=2.2.0rc99",  # Includes the development builds that lead up to 2.2.0.
    ),
    KnownFault(
        feature="the kernel's own sinks on ROCm",
        effect="older CK kernels ignore them, and no signature tells those from the newer",
        affects=lambda call: call.has_sinks,
        suggestion="Leave sinks out",
        link=f"{_ROCM}/pull/678",
        backend="rocm",
    ),
    KnownFault(
        feature="a non-causal window in cross-attention on ROCm",
        effect="older CK kernels align it bottom-right",
        affects=lambda call: bool(call.window) and not (call.band.causal or call.band.aligned),
        suggestion="Make the window causal",
        backend="rocm",
    ),
    KnownFault(
        feature="the packed backward pass on ROCm without max_segments_per_seq",
        effect="its scratch memory is quadratic in some builds, or if NVTE_CK_IS_V3_ATOMIC_FP32=0",
        affects=lambda call: (
            call.packed and call.backward and not call.has_limit and has_scratch_by_slot(call)
        ),
        suggestion="Pass max_segments_per_seq",
        backend="rocm",
    ),
)


def in_this_installation() -> list[KnownFault]:
    """The faults of this TransformerEngine, cuDNN and GPU."""
    machine = capabilities.machine()
    return [fault for fault in KNOWN_FAULTS if fault.is_in(machine)]
