"""From a failure to its cause and its fix."""

import os
import re
import shlex
from collections.abc import Callable

from te_compat._src.doctor import commands, linking, parts, probe
from te_compat._src.doctor.symptom import Diagnosis, Symptom

_FIRST_DRIVER = {12: 525, 13: 580}
"""The oldest of NVIDIA's drivers that runs each CUDA major."""
_PACKAGES = {
    **{name: name for name in ("jax", "jaxlib", "flax", "pydantic", "packaging", "numpy")},
    "importlib_metadata": "importlib-metadata",
    "cudnn": "nvidia-cudnn-frontend",
    "triton": "triton",
}
"""The packages of the modules that TransformerEngine's JAX side imports."""


def absent(symptom: Symptom) -> Diagnosis:
    return Diagnosis("absent", "TransformerEngine is not installed.", commands.install_te(symptom))


def no_gpu(symptom: Symptom) -> Diagnosis:
    if symptom.lacks_driver:
        return Diagnosis("no-gpu", "This machine has no NVIDIA driver.", linking.NEEDS_GPU)
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return Diagnosis("no-gpu", "JAX_PLATFORMS=cpu hides every GPU.", "unset JAX_PLATFORMS")
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if (value := os.environ.get(variable)) in ("", "-1"):
            return Diagnosis("no-gpu", f"{variable}={value} hides every GPU.", f"unset {variable}")
    if symptom.is_rocm:
        return Diagnosis("no-gpu", "JAX sees no GPU.", "Check rocm-smi and JAX's ROCm plugin.")
    cuda, inventory = symptom.cuda_to_install, symptom.inventory
    install = commands.install(symptom, commands.jax_for(symptom, cuda))
    if not symptom.jax_cudas:
        return Diagnosis("no-gpu", "JAX sees no GPU, and has no CUDA plugin.", install)
    plugin = inventory.distributions.get(f"jax-cuda{cuda}-plugin")
    jaxlib = inventory.distributions.get("jaxlib")
    if plugin and jaxlib and plugin != jaxlib:
        cause = f"JAX sees no GPU, and its CUDA plugin, {plugin}, does not match jaxlib {jaxlib}."
        return Diagnosis("no-gpu", cause, install)
    first = _FIRST_DRIVER.get(cuda, 0)
    if inventory.driver and int(inventory.driver.partition(".")[0]) < first:
        cause = f"JAX's plugin is for CUDA {cuda}, which the driver {inventory.driver} cannot run."
        return Diagnosis("no-gpu", cause, f"Upgrade NVIDIA's driver to {first} or later.")
    return Diagnosis("no-gpu", "JAX's CUDA plugin finds no GPU that it can use.", linking.NEEDS_GPU)


def _namespace(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cause = (
        "It looks for CUDA's headers through nvidia.__file__, which is None now that nvidia is a "
        "namespace package. It does not look if it is told where they are."
    )
    found = sorted(symptom.inventory.nvidia_folder.glob("*/include/cuda_runtime.h"))
    headers = str(found[-1].parent) if found else "/usr/local/cuda/include"
    fix = f"export NVTE_CUDA_INCLUDE_DIR={shlex.quote(headers)}"
    return Diagnosis("nvidia-namespace", cause, fix)


def _missing_module(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    module = match[1]
    cause = f"The Python package {module} is not installed."
    if symptom.is_rocm and module in ("jax", "jaxlib", "triton", "cudnn"):
        fix = f"Install the {module} that AMD names for this build of TransformerEngine."
    elif module in _PACKAGES:
        fix = commands.install(symptom, _PACKAGES[module])
    else:  # A package of the same name on PyPI may be anything, so none is guessed.
        fix = f"Install the package that provides the module {module}."
    return Diagnosis("missing-package", cause, fix)


def _other_jax(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    cause = "This release uses a part of JAX that the installed JAX does not have."
    jax = f"jax[cuda{symptom.cuda}]"
    if symptom.is_rocm:
        fix = "Install the JAX and the ROCm plugin that AMD names for this build."
    elif symptom.is_before("2.1"):
        nvcc = "nvidia-cuda-nvcc-cu12<12.9"  # With 12.9, importing that JAX raises.
        fix = commands.install(symptom, f"{jax}==0.4.35", "flax==0.10.2", nvcc)
    elif symptom.is_before("2.3"):
        fix = commands.install(symptom, f"{jax}==0.6.2", "flax==0.10.7")
    else:
        fix = commands.install(symptom, "--upgrade", jax, "flax")
    return Diagnosis("jax-mismatch", cause, fix)


def _refused(symptom: Symptom, match: re.Match[str]) -> Diagnosis:
    return Diagnosis("unsupported", f"The fused kernel cannot do {match[1]} here.", match[2])


_PATH = r"(?<!\S)(?:/[^:\n]+|[^\s:]+)\.so[\d.]*"  # An absolute path may hold spaces.
_FILE = rf"(?P<file>{_PATH})"
_USER = rf"(?:(?P<user>{_PATH}): )?"
_BY_ERROR: dict[str, Callable[[Symptom, re.Match[str]], Diagnosis]] = {
    rf"{_USER}undefined symbol: (?P<symbol>\w+)(?:, version (?P<tag>[\w.]*\w))?": (
        linking.missing_symbol
    ),
    rf"{_USER}symbol (?P<symbol>\w+),? version (?P<tag>\S+) not defined in": linking.missing_symbol,
    rf"{_FILE}: version `(?P<tag>\S+)' not found": linking.missing_version,
    rf"{_FILE}: (?P<reason>file too short|invalid ELF header|wrong ELF class)": (
        linking.damaged_file
    ),
    r"Multiple libcudart libraries found(?!.* Using )": linking.two_runtimes,
    r"ROCm (?P<here>\S+) is detected but .* built for (?P<built>[\d.]*\d)": linking.other_rocm,
    r"(?s)nvidia\.__file__.*TypeError": _namespace,
    r"requires cuDNN ([\d.]*\d) or later": linking.old_cudnn,
    r"needs: .*cuDNN rejects before ([\d.]*\d)": linking.old_cudnn,
    r"mend: +Install cuDNN ([\d.]*\d) or later": linking.old_cudnn,
    r"CUDNN_ATTR_OPERATION_RESHAPE_MODE": linking.old_cudnn,
    rf"{_FILE}: cannot open": linking.missing_file,
    r"Unable to load any of \{.*?(?P<file>lib\w+\.so\.\d+), lib\w+\.so\}": linking.missing_file,
    r"(?P<file>\w+) shared object not found\.(?!\")": linking.missing_file,
    r"grep 'lib(?P<file>\w+)[.\w]*'' returned non-zero": linking.missing_file,
    r"Python version mismatch: module was compiled": linking.other_python,
    r"No module named '(?!transformer_engine)(\w+)'": _missing_module,
    r"from 'jax(lib)?[.']|No module named 'jax(lib)?\.": _other_jax,
    r"AttributeError: (module ')?jax\b": _other_jax,
    r"Not supported: (.*)\.\n.*\n.*\n +\w+: +(.*)": _refused,
}
"""Patterns in the error's text, in the order in which they are tried."""


def diagnose(symptom: Symptom) -> Diagnosis:
    if symptom.step == probe.IMPORTING and (found := parts.diagnose(symptom)):
        return found
    for pattern, explain in _BY_ERROR.items():
        # The last match is the error itself, where earlier ones were caught on the way.
        if matches := list(re.finditer(pattern, symptom.text)):
            return explain(symptom, matches[-1])
    if symptom.step == probe.STARTING:
        return no_gpu(symptom)._replace(id="jax-fails", cause="JAX does not start.")
    cause = f"It failed while {symptom.step}, for a reason that the doctor does not know."
    if symptom.step == probe.IMPORTING:
        return Diagnosis("unknown", cause, commands.install_te(symptom, fresh=True))
    fix = "Read the traceback, which --json has. Another cuDNN or another release may work."
    return Diagnosis("unknown", cause, fix)
