"""Calls that TransformerEngine accepts and gets wrong, where no signature shows it.

This is the one place where a version number decides anything.
"""

from collections.abc import Callable
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

from te_compat._src.te.detect import Installation
from te_compat._src.te.kernel_call import KernelCall


@dataclass(frozen=True)
class KnownFault:
    feature: str
    needs: str
    suggestion: str
    affects: Callable[[KernelCall], bool]
    backend: str = "nvidia"
    releases: str = ""
    cudnn_before: tuple[int, int] | None = None

    def is_in(self, installation: Installation, cudnn: tuple[int, ...] | None) -> bool:
        version = installation.version
        if installation.backend != self.backend:
            return False
        if self.releases and not (version and SpecifierSet(self.releases).contains(version, True)):
            return False
        return self.cudnn_before is None or (cudnn is not None and cudnn < self.cudnn_before)


# A padding mask avoids this one, so it is refused only with a bias, which rules such a mask out.
UNMASKED_DROPOUT = KnownFault(
    feature="the backward pass with bias and dropout, for this number of queries",
    needs="a multiple of 128 queries: with others, TransformerEngine 2.9 can read out of bounds",
    suggestion="Pad the rows, or install TransformerEngine 2.10 or later",
    affects=lambda call: (
        call.backward
        and call.layout == "full"
        and bool(call.options.dropout_rate and call.q_length % 128)
    ),
    releases=">=2.9.0.dev0,<=2.10.0rc99",  # Includes the development builds on both sides.
)

KNOWN_FAULTS = (
    UNMASKED_DROPOUT,
    KnownFault(
        feature="the backward pass of TransformerEngine 2.17",
        needs="cuDNN 9.22 or later: this release's wheels set an attribute that older ones reject",
        suggestion="Upgrade cuDNN, or install TransformerEngine 2.16 or 2.18",
        affects=lambda call: call.backward,
        releases="==2.17.*,>=2.17.0",
        cudnn_before=(9, 22),
    ),
    KnownFault(
        feature="packed input",
        needs="cuDNN 9.3 or later: older ones cannot skip an unused slot",
        suggestion="Upgrade cuDNN",
        affects=lambda call: call.packed,
        cudnn_before=(9, 3),
    ),
    KnownFault(
        # https://github.com/NVIDIA/TransformerEngine/issues/3249
        feature="the backward pass of packed input with sinks",
        needs="cuDNN 9.26 or later: older ones read out of bounds",
        suggestion="Upgrade cuDNN",
        affects=lambda call: call.packed and call.has_sinks and call.backward,
        cudnn_before=(9, 26),
    ),
    KnownFault(
        feature="bottom-right alignment of documents in rows of equal length",
        needs="TransformerEngine 2.2 or later: older ones align these top-left",
        suggestion="Upgrade TransformerEngine, or pad the keys to a longer row than the queries",
        affects=lambda call: call.options.bottom_right and call.q_length == call.kv_length,
        releases="<=2.2.0rc99",  # Includes the development builds that lead up to 2.2.0.
    ),
    KnownFault(
        feature="sinks on ROCm",
        needs="NVIDIA's build: the CK kernels have no sinks, although the parameter exists",
        suggestion="Leave sinks out",
        affects=lambda call: call.has_sinks,
        backend="rocm",
    ),
    KnownFault(
        feature="a non-causal window in cross-attention on ROCm",
        needs="NVIDIA's build: the CK kernels align such a window bottom-right",
        suggestion="Make the window causal",
        affects=lambda call: bool(call.window) and not (call.causal or call.aligned),
        backend="rocm",
    ),
)
