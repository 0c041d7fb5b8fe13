"""The GPU libraries that TransformerEngine loads: who owns a file or symbol, and its package."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Library:
    """One of NVIDIA's libraries."""

    name: str
    stem: str
    """Its main file is ``lib{stem}.so``."""
    files: str
    """A pattern for the stems of all its files."""
    symbols: str
    """A pattern for the start of its symbols."""
    project: str
    """Its pip package is ``nvidia-{project}``, perhaps with a suffix."""
    in_toolkit: bool = True
    numbered_as_cuda: bool = True
    """Its major version is CUDA's, so the name of its file tells which CUDA it belongs to."""

    def package(self, cuda: int) -> str:
        """From CUDA 13 on, the toolkit's packages no longer carry ``-cu13`` in their names."""
        suffix = "" if self.in_toolkit and cuda >= 13 else f"-cu{cuda}"
        return f"nvidia-{self.project}{suffix}"

    def requirement(self, cuda: int) -> str:
        """The package, kept to this CUDA where its name does not do that."""
        return self.package(cuda) + (f"<{cuda + 1}" if self.numbered_as_cuda and cuda >= 13 else "")

    def pip_folder(self, cuda: int) -> str:
        """Where the package puts its libraries, below ``site-packages/nvidia``."""
        if self.in_toolkit and cuda >= 13:
            return f"cu{cuda}/lib"
        if self.project == "cublasmp":
            return f"cublasmp/cu{cuda}/lib"
        return f"{self.project.replace('-', '_')}/lib"


CUDNN = Library("cuDNN", "cudnn", r"cudnn\w*", r"cudnn|_ZNK?5cudnn", "cudnn", False, False)
CUBLAS = Library("cuBLAS", "cublas", "cublas(Lt)?", "cublas(?!Mp)", "cublas")
RUNTIME = Library("the CUDA runtime", "cudart", "cudart", "(__)?cuda[A-Z]", "cuda-runtime")
NVRTC = Library("NVRTC", "nvrtc", "nvrtc(-builtins)?", "nvrtc", "cuda-nvrtc")
CURAND = Library("cuRAND", "curand", "curand", "curand", "curand", numbered_as_cuda=False)
NCCL = Library("NCCL", "nccl", "nccl", "p?nccl", "nccl", False, False)
NVIDIA = (
    CUDNN,
    CUBLAS,
    RUNTIME,
    NVRTC,
    CURAND,
    NCCL,
    Library("NVSHMEM", "nvshmem_host", r"nvshmem\w*", "nvshmem", "nvshmem", False, False),
    Library("cuBLASMp", "cublasmp", "cublasmp", "cublasMp", "cublasmp", False, False),
    Library("nvJitLink", "nvJitLink", "nvJitLink", "(__)?nvJitLink", "nvjitlink"),
    Library("CUPTI", "cupti", "cupti", "cupti", "cuda-cupti"),
    Library("cuSOLVER", "cusolver", "cusolver(Mg)?", "cusolver", "cusolver", True, False),
    Library("cuSPARSE", "cusparse", "cusparse", "cusparse", "cusparse", True, False),
    Library("cuFFT", "cufft", "cufftw?", "cufft", "cufft", True, False),
)

HEADERS = NVCC, CCCL, NVTX = [Library(x, "", "", "", x) for x in ("cuda-nvcc", "cuda-cccl", "nvtx")]
"""The parts of the toolkit of which compiling TransformerEngine's extension needs only headers."""
BROUGHT_BY_JAX = CUDNN, CUBLAS, RUNTIME, NCCL, NVCC
"""Those that the CUDA extra of every supported JAX installs."""

# The driver and ROCm come with the system, so they have no package here.
DRIVER_FILES = r"cuda|nvidia-ml"
DRIVER_SYMBOLS = r"cu[A-Z]|nvml"
ROCM_FILES = r"(amd|hip|hsa|roc|rccl|MIOpen)[\w-]*"
_ROCM_NAMES = {
    "hipblaslt": "hipBLASLt",
    "hipblas": "hipBLAS",
    "hiprtc": "hipRTC",
    "rocblas": "rocBLAS",
    "roctx": "ROCTx",
    "[nr]ccl": "RCCL",
    "miopen": "MIOpen",
    "hsa": "HSA runtime",
    "amdhip|(__)?hip(?![a-z])": "HIP runtime",
}


def stem_of(file: str) -> str:
    """``"cublasLt"`` for ``"/lib/libcublasLt.so.13"``."""
    return file.rpartition("/")[2].removeprefix("lib").partition(".")[0]


def major_of(file: str) -> int | None:
    """13 for ``"libcublasLt.so.13.1"``."""
    match = re.search(r"\.so\.(\d+)", file)
    return int(match[1]) if match else None


def owner_of_file(file: str) -> Library | None:
    return next((x for x in NVIDIA if re.fullmatch(x.files, stem_of(file))), None)


def owner_of_symbol(symbol: str) -> Library | None:
    return next((x for x in NVIDIA if re.match(x.symbols, symbol)), None)


def rocm_owner(name: str) -> str | None:
    """The part of ROCm that a file's stem or a symbol belongs to."""
    # "hipMalloc" is the runtime's and "hipblasGemm" is not, so case matters after the prefix.
    lowered = "miopen" if name.startswith("MIOpen") else name.replace("hipblasLt", "hipblaslt")
    return next((owner for start, owner in _ROCM_NAMES.items() if re.match(start, lowered)), None)


def first_version_with(symbol: str) -> str | None:
    """The version of its library that added `symbol`, where that is known."""
    if symbol.startswith("cublasLtGroupedMatrixLayoutInit_internal"):
        return "13.2"
    if match := re.fullmatch(r"__nvJitLink[A-Za-z]+_(\d+)_(\d+)", symbol):
        return f"{match[1]}.{match[2]}"
    return None
