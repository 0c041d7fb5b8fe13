"""Installing a release with its native parts from PyPI. The machine needs a driver and g++."""

import os
from pathlib import Path

from matrix import ROOT
from te_compat._src.testing.releases import ON_GPU

_FOR_BUILDING = "setuptools", "wheel", "pybind11", "ninja", "nvidia-cudnn-frontend"
# Headers and libraries that TransformerEngine needs and JAX's CUDA extra does not bring.
_CUDA_PARTS = "nvidia-nvtx", "nvidia-curand", "nvidia-cuda-cccl", "nvidia-cuda-nvrtc"


def install(session, release):
    """Returns the environment variables under which it is to run."""
    cuda, stack = release.cuda, ON_GPU if release.has_shardy else release.stack
    parts = [name + "-cu12" * (cuda == 12) for name in _CUDA_PARTS]
    session.install(*stack.requirements, f"jax[cuda{cuda}]", *parts, *_FOR_BUILDING)
    session.install("-r", ROOT / "pyproject.toml", "pytest", "hypothesis", "pydantic", "tqdm")

    (nvidia,) = (
        Path(session.virtualenv.location).absolute().glob("lib/python*/site-packages/nvidia")
    )
    # The extension is linked with -lnccl, and the wheel has only the versioned name.
    if not (nccl := nvidia / "nccl/lib/libnccl.so").exists():
        nccl.symlink_to("libnccl.so.2")
    libraries = os.pathsep.join(map(str, nvidia.glob("*/lib")))
    variables = {
        "CUDA_HOME": str(nvidia / ("cu13" if cuda == 13 else "cuda_runtime")),
        "CPATH": os.pathsep.join(map(str, nvidia.glob("*/include"))),
        "LIBRARY_PATH": libraries,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [libraries, os.getenv("LD_LIBRARY_PATH")])),
        "NVTE_FRAMEWORK": "jax",
    }
    # One at a time: the extension's metadata names CUDA 12's core, which would overwrite CUDA 13's.
    core = "[core-cu13]" * (cuda == 13)
    session.install(f"transformer-engine{core}=={release.version}")
    extension = f"transformer-engine-jax=={release.version}"
    session.install("--no-build-isolation", "--no-deps", extension, env=variables)
    return variables
