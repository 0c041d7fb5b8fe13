"""Installing a release with its native parts from PyPI. The machine needs a driver and g++."""

import argparse
import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from matrix import ROOT
from te_compat._src.testing.releases import JAX_0_4, JAX_0_11

# Up to 2.4, the build calls pip itself.
_FOR_BUILDING = "pip", "setuptools", "pybind11", "nvidia-cudnn-frontend"
_FOR_TESTING = "pytest", "hypothesis", "pydantic", "tqdm"
# Headers and libraries that TransformerEngine needs and JAX's plugin does not always bring.
_CUDA_PARTS = "nvidia-nvtx", "nvidia-curand", "nvidia-cuda-cccl", "nvidia-cuda-nvrtc"


class InstallError(Exception):
    """The session cannot have what it was asked for."""


def split_arguments(arguments):
    """The version that ``--cudnn`` names or None, and the arguments that are left for pytest."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cudnn", nargs="?", const="")
    known, others = parser.parse_known_args(arguments)
    if known.cudnn is not None and not re.fullmatch(r"9(\.\d+){1,3}", known.cudnn):
        raise InstallError(f"--cudnn takes a version such as 9.15 or 9.15.1, not {known.cudnn!r}")
    return known.cudnn, others


def requirements(release):
    """Everything but the extension, which is compiled against these."""
    cuda, stack = release.cuda, JAX_0_11 if release.has_shardy else release.stack
    (jax,) = (name for name in stack.requirements if name.startswith("jax=="))
    return [
        *stack.requirements,
        # Not JAX's own extra: that of 0.4.35 asks for jaxlib 0.4.34.
        f"jax-cuda{cuda}-plugin[with-cuda]{jax.removeprefix('jax')}",
        *["nvidia-cuda-nvcc-cu12<12.9"] * (stack == JAX_0_4),  # With 12.9, `import jax` raises.
        *(name + "-cu12" * (cuda == 12) for name in _CUDA_PARTS),
        f"transformer-engine{'[core-cu13]' * (cuda == 13)}=={release.version}",
        *_FOR_BUILDING,
        *_FOR_TESTING,
    ]


def install(session, release, cudnn=None):
    """Returns the environment variables under which it is to run."""
    toolkit = _toolkit_with_nvcc(release) if Version(release.version) < Version("2.4") else None
    session.install("-r", ROOT / "pyproject.toml", *requirements(release))
    if cudnn:
        _replace_cudnn(session, release, cudnn)

    nvidia = _site_packages(session) / "nvidia"
    # The extension is linked with -lnccl, and the wheel has only the versioned name.
    if not (nccl := nvidia / "nccl/lib/libnccl.so").exists():
        nccl.symlink_to("libnccl.so.2")
    libraries = os.pathsep.join(map(str, nvidia.glob("*/lib")))
    headers = *nvidia.glob("*/include"), nvidia.parent / "include"  # 2.17 misses cuDNN's frontend.
    for_compiler = {
        "CUDA_HOME": str(toolkit or nvidia / ("cu13" if release.cuda == 13 else "cuda_runtime")),
        "CPATH": os.pathsep.join(map(str, headers)),
        "LIBRARY_PATH": libraries,
        "NVTE_FRAMEWORK": "jax",
    }
    # Its metadata names CUDA 12's core, which would overwrite CUDA 13's. The cache may hold a
    # build for another JAX or cuDNN.
    flags = "--no-build-isolation", "--no-deps", "--no-cache"
    session.install(*flags, f"transformer-engine-jax=={release.version}", env=for_compiler)
    return {
        "CUDA_HOME": str(nvidia),
        "CUDNN_HOME": str(nvidia / "cudnn"),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [libraries, os.getenv("LD_LIBRARY_PATH")])),
    }


def record_name(session, release):
    """Such as ``2.10.0-cudnn9.15.1``, after the cuDNN that the session has installed."""
    (cudnn,) = metadata.distributions(name=_cudnn(release), path=[str(_site_packages(session))])
    return f"{release.version}-cudnn{'.'.join(cudnn.version.split('.')[:3])}"


def _cudnn(release):
    return f"nvidia-cudnn-cu{release.cuda}"


def _replace_cudnn(session, release, version):
    """A step of its own, so that the lower bound of JAX's plugin has no say."""
    try:
        session.install("--no-deps", f"{_cudnn(release)}=={version}.*")
    except Exception as error:  # nox's CommandFailed; the tests of this file run without nox.
        raise InstallError(
            f"cuDNN {version} cannot be installed for CUDA {release.cuda}, which {release.version} "
            f"uses. `pip index versions {_cudnn(release)}` lists the versions that exist"
        ) from error


def _site_packages(session):
    (folder,) = Path(session.virtualenv.location).absolute().glob("lib/python*/site-packages")
    return folder


def _toolkit_with_nvcc(release):
    """Before 2.4 the extension has CUDA source, and PyPI has no nvcc for CUDA 12."""
    in_home = os.getenv("CUDA_HOME") and f"{os.environ['CUDA_HOME']}/bin/nvcc"
    nvcc = shutil.which(in_home or "nvcc")
    if not nvcc or "release 12." not in subprocess.check_output([nvcc, "-V"], text=True):
        raise InstallError(
            f"{release.version} is compiled with the nvcc of CUDA 12, which PyPI does not have. "
            "Set CUDA_HOME to a toolkit of CUDA 12"
        )
    return Path(nvcc).resolve().parents[1]
