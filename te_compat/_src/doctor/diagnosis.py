"""From what went wrong to its cause and the command that fixes it."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from te_compat._src.doctor import probe
from te_compat._src.doctor.inventory import META, Inventory

_CORE = rf"{META}-cu\d+"
_PARTS = rf"{META}(-jax|-cu\d+)?"
_NEEDS_GPU = "Run on a machine where nvidia-smi lists a GPU; give a container --gpus all."
_CUDA_PACKAGES = {"cudart": "cuda-runtime", "nvrtc": "cuda-nvrtc", "cublasLt": "cublas"}


class Diagnosis(NamedTuple):
    id: str
    cause: str
    fix: str


@dataclass(frozen=True)
class Symptom:
    inventory: Inventory
    step: str
    text: str
    """The traceback, or what a process that died had written."""
    is_rocm: bool = False

    @property
    def release(self) -> Version | None:
        """The published release that the installed distributions belong to."""
        found = self.inventory.named(_PARTS)
        try:
            version = Version(found.get(META) or next(iter(found.values()), ""))
        except InvalidVersion:
            return None
        return None if version.is_devrelease else Version(version.public)

    def is_before(self, version: str) -> bool:
        return self.release is not None and self.release < Version(version)

    @property
    def cuda(self) -> int:
        """That of the core library, else of JAX's plugin. Before 2.9 there was only one."""
        names = [*self.inventory.named(_CORE), *self.inventory.named(r"jax-cuda\d+-plugin")]
        majors = re.findall(r"\d+", " ".join(names))
        return 12 if self.is_before("2.9") or not majors else int(majors[0])

    def package(self, library: str) -> str:
        """From CUDA 13 on, only cuDNN and NCCL carry its version in their names."""
        has_suffix = self.cuda == 12 or library in ("cudnn", "nccl")
        return f"nvidia-{_CUDA_PACKAGES.get(library, library)}{f'-cu{self.cuda}' * has_suffix}"

    def install(self) -> str:
        if self.is_rocm:
            return "Reinstall AMD's build of TransformerEngine for this ROCm and this JAX."
        extras = "jax" if self.cuda == 12 else f"jax,core-cu{self.cuda}"
        pin = f"=={self.release}" if self.release else ""
        return f"pip install --no-build-isolation '{META}[{extras}]{pin}'"

    def reinstall(self) -> str:
        """The distributions share one folder, so they must go and come together."""
        installed = " ".join(self.inventory.named(_PARTS))
        if self.is_rocm or not installed:
            return self.install()
        fresh = self.install().replace("install", "install --no-cache-dir", 1)
        return f"pip uninstall -y {installed} && {fresh}"


def absent(symptom: Symptom) -> Diagnosis:
    return Diagnosis("absent", "TransformerEngine is not installed.", symptom.install())


def no_gpu(symptom: Symptom) -> Diagnosis:
    for variable in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        if (value := os.environ.get(variable)) in ("cpu", "-1") or (
            value == "" and variable.startswith("CUDA")
        ):
            return Diagnosis("no-gpu", f"{variable}={value} hides every GPU.", f"unset {variable}")
    if symptom.is_rocm:
        return Diagnosis("no-gpu", "JAX sees no GPU.", "Check rocm-smi and JAX's ROCm plugin.")
    if not symptom.inventory.named(r"jax-(cuda|rocm).*-plugin"):
        jax = symptom.inventory.distributions.get("jax")
        command = f"pip install 'jax[cuda{symptom.cuda}]{f'=={jax}' if jax else ''}'"
        return Diagnosis(
            "no-gpu", "JAX sees no GPU, and its CUDA plugin is not installed.", command
        )
    return Diagnosis("no-gpu", "JAX's CUDA plugin finds no GPU that it can use.", _NEEDS_GPU)


def _layout(symptom: Symptom) -> Diagnosis | None:
    """Parts that are missing or do not belong together. The error itself rarely says so."""
    inventory = symptom.inventory
    parts = inventory.named(_PARTS)
    if symptom.step != probe.IMPORTING or symptom.is_rocm:
        return None
    if len(set(parts.values())) > 1:
        listed = ", ".join(f"{name} {version}" for name, version in parts.items())
        cause = f"Its distributions must have one version, but these are installed: {listed}."
        return Diagnosis("version-mismatch", cause, symptom.reinstall())
    if inventory.folder is None:
        cause = f"The Python package, {META}, is missing."
        return Diagnosis("no-package", cause, symptom.reinstall())
    if parts and not inventory.has_library("libtransformer_engine"):
        if list(parts) != [META]:
            return Diagnosis("no-core", "Its core library is missing.", symptom.reinstall())
        cause = f"Only {META} is installed, which is Python without the libraries that it calls."
        return Diagnosis("meta-wheel-alone", cause, symptom.install())
    if parts and not inventory.has_library("transformer_engine_jax"):
        cause = f"The compiled extension for JAX, {META}-jax, is missing."
        fix = symptom.reinstall() if f"{META}-jax" in parts else symptom.install()
        return Diagnosis("no-extension", cause, fix)
    return None


def _old_cublas(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cause = (
        f"It was built against a newer cuBLAS than the one that is loaded, which lacks {match[1]}. "
        "A CUDA toolkit in CUDA_HOME or LD_LIBRARY_PATH takes precedence over pip's cuBLAS."
    )
    major = f"<{symptom.cuda + 1}"
    return Diagnosis(
        "old-cublas", cause, f"pip install --upgrade '{symptom.package('cublas')}{major}'"
    )


def _two_runtimes(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cause = (
        f"The runtimes of CUDA 12 and 13 can both be loaded, and this build, for CUDA "
        f"{symptom.cuda}, refuses to choose."
    )
    others = symptom.inventory.named(r"nvidia-cuda-runtime.*").keys() - {symptom.package("cudart")}
    if not others:
        fix = f"Leave only CUDA {symptom.cuda} in LD_LIBRARY_PATH and in /etc/ld.so.conf.d."
        return Diagnosis("two-cuda-runtimes", cause, fix)
    other_cuda = 25 - symptom.cuda
    plugin = [f"jax-cuda{other_cuda}-{part}" for part in ("plugin", "pjrt")]
    fix = f"pip uninstall -y {' '.join(sorted(others))}"
    if plugin[0] in symptom.inventory.distributions:
        jax = symptom.inventory.distributions[plugin[0]]
        fix += f" {' '.join(plugin)} && pip install 'jax[cuda{symptom.cuda}]=={jax}'"
    return Diagnosis("two-cuda-runtimes", cause, fix)


def _namespace(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cause = (
        "It looks for CUDA's headers through nvidia.__file__, which is None now that nvidia is a "
        "namespace package. It does not look if it is told where they are."
    )
    headers = symptom.inventory.cuda_headers or "/usr/local/cuda/include"
    return Diagnosis(
        "nvidia-namespace", cause, f"export NVTE_CUDA_INCLUDE_DIR={shlex.quote(headers)}"
    )


def _old_cudnn(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    needed = match[1] if match.groups() else "9.22"
    failing = "its import" if symptom.step == probe.IMPORTING else "every backward pass"
    cause = f"This release needs cuDNN {needed} or later: with an older one, {failing} fails."
    return Diagnosis("old-cudnn", cause, f"pip install '{symptom.package('cudnn')}>={needed}'")


def _missing_library(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    library = match[1]
    fix = f"pip install {symptom.package(library)}"
    if symptom.package(library) in symptom.inventory.distributions:
        fix = (
            f"Add the folder of lib{library}, from {symptom.package(library)}, to LD_LIBRARY_PATH."
        )
    return Diagnosis("missing-library", f"It cannot find the CUDA library {library}.", fix)


def _no_driver(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cause = "It needs NVIDIA's driver even to be imported, and the driver's library is not found."
    return Diagnosis("no-driver", cause, _NEEDS_GPU)


def _missing_module(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cause = f"The Python package {match[1]} is not installed."
    return Diagnosis("missing-package", cause, f"pip install {match[1]}")


def _other_jax(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cause = "This release uses a part of JAX that the installed JAX does not have."
    if symptom.is_before("2.1"):
        return Diagnosis("jax-mismatch", cause, "pip install 'jax[cuda12]==0.4.35' flax==0.10.2")
    if symptom.is_before("2.3"):
        return Diagnosis("jax-mismatch", cause, "pip install 'jax[cuda12]==0.6.2' flax==0.10.7")
    return Diagnosis("jax-mismatch", cause, f"pip install --upgrade 'jax[cuda{symptom.cuda}]' flax")


_LIBRARIES = "cudnn|cublasLt|cublas|cudart|nvrtc|curand|nccl"
_BY_ERROR: dict[str, Callable[[Symptom, re.Match[str]], Diagnosis]] = {
    r"undefined symbol: (cublas\w+)": _old_cublas,
    r"Multiple libcudart libraries found(?!.* Using )": _two_runtimes,
    r"(?s)nvidia\.__file__.*TypeError": _namespace,
    r"requires cuDNN ([\d.]*\d) or later": _old_cudnn,
    r"CUDNN_ATTR_OPERATION_RESHAPE_MODE|needs: cuDNN 9\.22": _old_cudnn,
    rf"lib({_LIBRARIES})\.so[\d.]*: cannot open": _missing_library,
    rf"({_LIBRARIES}) shared object not found": _missing_library,
    rf"grep 'lib({_LIBRARIES})'' returned non-zero": _missing_library,
    r"libcuda\.so[\d.]*: cannot open": _no_driver,
    r"No module named '(jax|jaxlib|flax|pydantic|importlib_metadata)'": _missing_module,
    r"from 'jax(lib)?[.']|No module named 'jax(lib)?\.": _other_jax,
    r"AttributeError: (module ')?jax\b": _other_jax,
}


def diagnose(symptom: Symptom) -> Diagnosis:
    if in_layout := _layout(symptom):
        return in_layout
    for pattern, explain in _BY_ERROR.items():
        if not symptom.is_rocm and (match := re.search(pattern, symptom.text)):
            return explain(symptom, match)
    if symptom.step == probe.STARTING:
        return no_gpu(symptom)._replace(id="jax-fails", cause="JAX does not start.")
    if refusal := re.search(r"Not supported: (.*)\.\n.*\n.*\n +mend: +(.*)", symptom.text):
        return Diagnosis(
            "unsupported", f"The fused kernel cannot do {refusal[1]} here.", refusal[2]
        )
    cause = f"It failed while {symptom.step}, for a reason that the doctor does not know."
    return Diagnosis("unknown", cause, symptom.reinstall())
