"""Stands in for the extension module `transformer_engine_jax`: enums and queries, no kernels."""

import enum
import functools
import types
from typing import Any, NoReturn

from te_compat._src.testing import cudnn, gate, queries, rocm
from te_compat._src.testing.config import ModelledMachine
from te_compat.errors import UnsupportedError

machine = ModelledMachine()


def not_modelled(name: str) -> UnsupportedError:
    return UnsupportedError(
        feature=f"TransformerEngine's native {name}, which te_compat does not model",
        needs="a real TransformerEngine on a GPU: only its fused attention is modelled",
        found=str(machine),
        mend="Run this on a GPU, or turn off the feature that calls it in tests on a CPU",
    )


class _Members(type):
    """An enum that has whatever member is asked for, for the parts that attention never uses."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, cls(len(vars(cls))))
        return getattr(cls, name)


class _Module(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith(("NVTE_", "JAXX_")) or name == "QuantizeLayout":
            setattr(self, name, _Members(name, (int,), {"value": property(int)}))
            return getattr(self, name)
        if name.startswith(("_", "get_ep_")):  # Expert parallelism is an optional part of a build.
            raise AttributeError(name)

        def missing(*arguments: Any, **keywords: Any) -> NoReturn:
            raise not_modelled(f"function {name}")

        return missing


module: Any = _Module("transformer_engine_jax")
module.te_compat_modelled = True  # How `te_compat.detect()` tells the model from a real build.


def _add_enum(name: str, members: str) -> None:
    setattr(module, name, enum.Enum(name, [f"NVTE_{member}" for member in members.split()]))


for _name, _members in {
    "NVTE_Bias_Type": "NO_BIAS PRE_SCALE_BIAS POST_SCALE_BIAS",
    "NVTE_Mask_Type": "NO_MASK PADDING_MASK CAUSAL_MASK PADDING_CAUSAL_MASK "
    "CAUSAL_BOTTOM_RIGHT_MASK PADDING_CAUSAL_BOTTOM_RIGHT_MASK",
    "NVTE_QKV_Layout": "BS3HD BSHD_BS2HD BSHD_BSHD_BSHD T3HD THD_T2HD THD_THD_THD "
    "QKV_Layout_NOT_SET",
    "NVTE_QKV_Format": "SBHD BSHD THD QKV_Format_NOT_SET",
    "NVTE_Softmax_Type": "VANILLA_SOFTMAX OFF_BY_ONE_SOFTMAX LEARNABLE_SOFTMAX",
    "NVTE_Fused_Attn_Backend": "No_Backend F16_max512_seqlen F16_arbitrary_seqlen FP8",
}.items():
    _add_enum(_name, _members)

DType = enum.IntEnum(
    "DType",
    "kByte kInt32 kInt64 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 "
    "kFloat4E2M1",
)
module.DType = DType


def use_rocm_backends(*, is_amds_python: bool) -> None:
    """NVIDIA's Python knows only its own backends, so there AMD's are names for its general one."""
    if is_amds_python:
        _add_enum("NVTE_Fused_Attn_Backend", "No_Backend AOTriton CK")
    else:
        backends = module.NVTE_Fused_Attn_Backend
        backends.NVTE_AOTriton = backends.NVTE_CK = backends.NVTE_F16_arbitrary_seqlen


def _backend(*arguments: Any) -> Any:
    choice = gate.choose(queries.read_backend_query(arguments), machine)
    backend = getattr(module.NVTE_Fused_Attn_Backend, f"NVTE_{choice.backend}")
    return (backend, choice.reason) if len(arguments) == 1 else backend  # 2.20 added the reason.


def _cudnn() -> int:
    major, minor, patch = machine.cudnn
    return major * 10000 + minor * 100 + patch


def _format(layout: Any) -> Any:
    return module.NVTE_QKV_Format["NVTE_THD" if layout.name.startswith("NVTE_T") else "NVTE_BSHD"]


def _workspace(*arguments: Any, backward: bool) -> tuple[tuple[int], Any]:
    """The real library has cuDNN plan the call here, so this is where cuDNN's refusals surface."""
    config = queries.read_workspace_query(arguments)
    choice = gate.choose(config, machine)
    backend = choice.backend
    rules = [(backend == gate.NONE, choice.reason)]
    if backend == gate.GENERAL:
        rules += cudnn.forward_rules(config, machine)
    if backend == gate.GENERAL and backward:
        rules += cudnn.backward_rules(config, machine)
        is_2_17 = machine.since("2.17") and not machine.since("2.18")
        rules.append((is_2_17 and machine.cudnn < (9, 22), "2.17's backward pass needs cuDNN 9.22"))
    for refuses, reason in rules:
        if refuses:
            raise RuntimeError(f"the library cannot plan this call ({machine}): {reason}.")
    size = rocm.backward_workspace(config) if backward and backend == rocm.CK else 1
    return (size,), module.DType.kByte


module.registrations = dict
module.get_cudnn_version = _cudnn
module.get_cuda_version = lambda: 13000
module.get_cublasLt_version = lambda: 130100
module.get_num_compute_streams = lambda: 4
module.get_grouped_gemm_setup_workspace_size = lambda count: 1
module.get_device_compute_capability = lambda device: machine.compute_capability
module.nvte_get_qkv_format = _format
module.get_fused_attn_backend = _backend
module.get_fused_attn_fwd_workspace_sizes = functools.partial(_workspace, backward=False)
module.get_fused_attn_bwd_workspace_sizes = functools.partial(_workspace, backward=True)
