"""Diagnoses from an error's text and a list of distributions, most as users have reported them."""

import re
import subprocess

import pytest

from matrix import ROOT
from te_compat._src.doctor import commands, diagnosis, probe
from te_compat._src.doctor.inventory import Inventory, Record
from te_compat._src.doctor.symptom import Symptom

WHEELS = dict.fromkeys([f"transformer-engine{part}" for part in ("", "-cu13", "-jax")], "2.13.0")
WHEELS |= {"jax": "0.9.0", "jax-cuda13-plugin": "0.9.0"}
AMD = {f"transformer-engine{x}": "2.17.0+rocm7.14.0" for x in ("", "-rocm7", "-rocm-jax")}
SOURCE = {"transformer-engine": "2.13.0+287770466", "jax-cuda13-plugin": "0.9.0"}
CORE = "OSError: /my venv/transformer_engine/wheel_lib/libtransformer_engine.so"


def missing(file):
    return f"OSError: {file}: cannot open shared object file: No such file or directory"


def undefined(symbol):
    return f"{CORE}: undefined symbol: {symbol}"


@pytest.fixture
def symptom(tmp_path):
    folder = tmp_path / "transformer_engine"
    folder.mkdir()
    for name in ("libtransformer_engine.so", "transformer_engine_jax.abi3.so"):
        (folder / name).touch()

    def symptom(text, distributions=WHEELS, **rest):
        inventory = Inventory(distributions, folder, nvidia_folder=tmp_path / "nvidia", **rest)
        is_amd_build = any(re.match("transformer.*rocm", name) for name in distributions)
        return Symptom(inventory, probe.IMPORTING, text, is_amd_build=is_amd_build)

    return symptom


OF_OTHER_LIBRARIES = [
    (missing("libcudnn_adv.so.9"), "missing-library", "cuDNN 9", "nvidia-cudnn-cu13"),
    (missing("libnccl.so.2"), "missing-library", "NCCL", "nvidia-nccl-cu13"),
    (missing("libnvJitLink.so.13"), "missing-library", "nvJitLink", "'nvidia-nvjitlink<14'"),
    (missing("libnvshmem_host.so.3"), "missing-library", "NVSHMEM", "nvidia-nvshmem-cu13"),
    (missing("libnvrtc-builtins.so.13.0"), "missing-library", "NVRTC", "nvidia-cuda-nvrtc"),
    (missing("libmpi.so.40"), "missing-library", "libmpi.so.40", "provides libmpi.so.40"),
    (missing("libnvidia-ml.so.1"), "no-driver", "driver", "nvidia-smi"),
    (
        "Unable to load any of {libcudnn_ops.so.9.1.0, libcudnn_ops.so.9, libcudnn_ops.so}",
        "missing-library",
        "libcudnn_ops.so.9, which is part of cuDNN 9",
        "nvidia-cudnn-cu13",
    ),
    (
        "CalledProcessError: Command 'ldconfig -p | grep 'libcurand.so'' returned non-zero exit",
        "missing-library",
        "cuRAND",
        "nvidia-curand",
    ),
    (undefined("ncclCommWindowRegister"), "old-library", "NCCL", "--upgrade nvidia-nccl-cu13"),
    (undefined("cublasMpMatmul"), "old-library", "cuBLASMp", "nvidia-cublasmp-cu13"),
    (
        undefined("cudaGetDriverEntryPointByVersion, version libcudart.so.13"),
        "old-library",
        "the CUDA runtime",
        "'nvidia-cuda-runtime<14'",
    ),
    (
        "ImportError: /x/libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4, version "
        "libnvJitLink.so.12",
        "old-library",
        "nvJitLink 12.4",
        "nvidia-nvjitlink-cu12",
    ),
    (
        f"{CORE}: symbol cublasLtNew version libcublasLt.so.13 not defined in file libcublasLt",
        "old-cublas",
        "cuBLAS",
        "'nvidia-cublas<14'",
    ),
    (
        "OSError: /x/libcudnn_cnn.so.9: undefined symbol: _ZN2ns3fooEv, version libcudnn_ops.so.9",
        "mixed-library",
        "two versions",
        "CUDNN_HOME=",
    ),
    (undefined("cuTensorMapEncodeTiled"), "old-driver", "driver", "Upgrade the driver"),
    (undefined("MPI_Init"), "missing-symbol", "MPI_Init", "ldd"),
    (
        undefined("_ZNKSt10filesystem4path12has_filenameEv"),
        "old-system-library",
        "C++ library",
        "libstdc++.so.6",
    ),
    (
        "OSError: /lib/libstdc++.so.6: version `GLIBCXX_3.4.32' not found (required by /x.so)",
        "old-system-library",
        "GLIBCXX_3.4.32",
        "Upgrade libstdc++.so.6",
    ),
    (
        "OSError: /lib/libc.so.6: version `GLIBC_2.38' not found (required by /x.so)",
        "old-system-library",
        "GLIBC_2.38",
        "newer OS",
    ),
]
OF_TE = [
    (undefined("nvte_fused_attn_fwd"), "mixed-builds"),
    (undefined("_ZN18transformer_engine9to_stringERK15NVTEScalingMode"), "mixed-builds"),
    (undefined("_ZN3xla3ffi5ErrorD1Ev"), "jax-mismatch"),
    (undefined("_PyThreadState_UncheckedGet"), "python-mismatch"),
    ("Python version mismatch: module was compiled for Python 3.10, but", "python-mismatch"),
    (f"{CORE}: file too short", "damaged-library"),
    (missing("libtransformer_engine.so"), "no-core"),
    (missing("libcublas.so.12"), "cuda-mismatch"),
    ("ValueError: something new", "unknown"),
]
ALL_ERRORS = [
    *(row[0] for row in [*OF_OTHER_LIBRARIES, *OF_TE]),
    "No module named 'jax'",
    "cannot import name 'x' from 'jax.core'",
    "RuntimeError: Transformer Engine requires cuDNN 9.12.0 or later",
    "Multiple libcudart libraries found: libcudart.so.12 and libcudart.so.13",
]


@pytest.mark.parametrize(("error", "problem", "owner", "fix"), OF_OTHER_LIBRARIES)
def test_another_librarys_fault_names_that_library(symptom, error, problem, owner, fix):
    found = diagnosis.diagnose(symptom(error))
    assert found.id == problem and owner in found.cause and fix in found.fix
    assert "transformer-engine" not in found.fix


@pytest.mark.parametrize(("error", "problem"), OF_TE)
def test_a_fault_in_its_own_libraries_replaces_them_together(symptom, error, problem):
    found = diagnosis.diagnose(symptom(error))
    assert found.id == problem
    steps = r"uninstall -y .*-cu13.*\n.*engine\[core-cu13]==2.13(?s:.*)engine-jax==2.13"
    assert re.search(steps, found.fix)


@pytest.mark.parametrize("distributions", [AMD, {"jax-rocm7-plugin": "0.9.0"}, WHEELS | AMD])
def test_no_error_sends_an_amd_user_to_nvidias_wheels(symptom, distributions):
    found = [diagnosis.diagnose(symptom(error, distributions)) for error in ALL_ERRORS]
    found += [check(symptom("", distributions)) for check in (diagnosis.absent, diagnosis.no_gpu)]
    nvidias = r"pip install.*(transformer-engine|nvidia-|cuda)"
    assert [x for x in found if re.search(nvidias, x.fix)] == []


@pytest.mark.parametrize("source", [None, "git+https://example.com/te.git@abc"])
def test_no_error_replaces_a_source_build(symptom, source):
    records = {"transformer-engine": Record(source=source)}
    fixes = [diagnosis.diagnose(symptom(x, SOURCE, records=records)).fix for x in ALL_ERRORS]
    assert [fix for fix in fixes if "transformer-engine" in fix] == []
    assert any((source or "from its source") in fix for fix in fixes)


@pytest.mark.parametrize(
    ("error", "problem", "cause", "fix"),
    [
        (missing("libamdhip64.so.7"), "missing-library", "HIP runtime", "ROCm 7.14"),
        (missing("libhipblaslt.so.1"), "missing-library", "hipBLASLt", "ROCm 7.14"),
        (undefined("hipblasLtMatmulNew"), "rocm-mismatch", "hipBLASLt", "ROCm 7.14"),
        (undefined("ncclCommSplit"), "rocm-mismatch", "RCCL", "ROCm 7.14"),
        (
            "OSError: /opt/rocm/lib/libamdhip64.so.7: version `hip_7.2' not found",
            "rocm-mismatch",
            "hip_7.2",
            "ROCm 7.14",
        ),
        (
            "AssertionError: ROCm 6.4 is detected but the library is built for 7.14",
            "rocm-mismatch",
            "ROCm 6.4",
            "ROCM_PATH",
        ),
    ],
)
def test_rocms_libraries_are_named_too(symptom, error, problem, cause, fix):
    found = diagnosis.diagnose(symptom(error, AMD))
    assert found.id == problem and cause in found.cause and fix in found.fix


def test_amds_python_distribution_comes_only_from_amds_index(symptom):
    without = {name: version for name, version in AMD.items() if name != "transformer-engine"}
    found = diagnosis.diagnose(symptom("Could not find `transformer-engine`.", without))
    assert found.id == "no-metadata"
    assert 'transformer-engine==2.17.0+rocm7.14.0 --index-url "${AMD_INDEX:?' in found.fix


def test_a_checkout_that_hides_the_installed_package(symptom, tmp_path):
    installed = tmp_path / "site/transformer_engine/__init__.py"
    installed.parent.mkdir(parents=True)
    installed.touch()
    records = {"transformer-engine": Record(files=frozenset([installed]))}
    found = diagnosis.diagnose(symptom("", records=records))
    assert found.id == "hidden-package" and f"outside {tmp_path}," in found.fix


@pytest.mark.parametrize(
    ("in_system", "from_pip"),
    [
        ("cudart cublas nvrtc curand cudnn nccl", ""),
        ("cudart cublas nvrtc curand", "cudnn nccl"),
        ("cudart cudnn nccl", "cu13"),
        ("", "cu13 cudnn nccl"),
    ],
)
def test_the_extension_gets_the_headers_that_the_system_lacks(
    symptom, tmp_path, in_system, from_pip
):
    for name in in_system.split():
        (tmp_path / f"lib{name}.so").touch()
        (tmp_path / f"lib{name}.so.13").touch()
    fix = diagnosis.absent(symptom("", system_folders=(tmp_path,))).fix
    assert ("CPATH=" in fix) == bool(from_pip)
    assert ("nvidia-cudnn-cu13" in fix) == ("cudnn" in from_pip)
    assert ("nvidia-nvtx" in fix) == ("CUDA_HOME=" in fix) == ("cu13" in from_pip)
    assert ("ln -sf libnccl.so.2" in fix) == (" LIBRARY_PATH=" in fix) == ("nccl" in from_pip)


@pytest.mark.parametrize("release", ["2.16.1", "2.17.1", "2.18.0"])
def test_the_build_of_2_17_is_told_where_cudnns_frontend_is(symptom, tmp_path, release):
    fix = commands.install_te(symptom("", dict.fromkeys(WHEELS, release)))
    assert (f" {tmp_path}/include " in fix) == (release == "2.17.1")


@pytest.mark.parametrize("cuda", [12, 13])
def test_an_absent_te_gets_the_short_steps_of_the_manual(tmp_path, cuda):
    inventory = Inventory({f"jax-cuda{cuda}-plugin": "1"}, nvidia_folder=tmp_path)
    fix = diagnosis.absent(Symptom(inventory)).fix
    *_, compiling, _, loading = fix.split(" &&\n")
    manual = (ROOT / "docs/installing.md").read_text()
    assert compiling in manual and loading in manual
    assert max(map(len, fix.splitlines())) < 200


def test_the_steps_stop_at_the_first_that_fails():
    steps = commands.chain("echo one", commands.chain("false", "echo two"), "echo three")
    done = subprocess.run(["sh"], input=steps, capture_output=True, text=True)
    assert (len(steps.splitlines()), done.stdout, done.returncode) == (4, "one\n", 1)


def test_a_pytorch_extension_of_another_version(symptom):
    error = "package version mismatch. Found transformer_engine_torch v2.12.0"
    found = diagnosis.diagnose(symptom(error, WHEELS | {"transformer-engine-torch": "2.12.0"}))
    assert found.fix == "pip install --no-build-isolation transformer-engine-torch==2.13.0"


@pytest.mark.parametrize(
    ("installed", "fix"), [("8.9.7", "'nvidia-cudnn-cu13>=9'"), ("10.1", "transformer-engine[")]
)
def test_a_cudnn_of_another_major(symptom, installed, fix):
    distributions = WHEELS | {"nvidia-cudnn-cu13": installed}
    assert fix in diagnosis.diagnose(symptom(missing("libcudnn.so.9"), distributions)).fix


@pytest.mark.parametrize(
    ("others", "driver", "fix"),
    [
        ({"jaxlib": "0.9.1", "jax": "0.9.1"}, "580.65.06", "pip install 'jax[cuda13]==0.9.1'"),
        ({}, "570.86.10", "580 or later"),
        ({}, "580.65.06", "nvidia-smi"),
    ],
)
def test_why_jax_sees_no_gpu(symptom, monkeypatch, others, driver, fix):
    monkeypatch.setattr("os.environ", {})
    assert fix in diagnosis.no_gpu(symptom("", WHEELS | others, driver=driver)).fix


@pytest.mark.parametrize(
    ("library", "cause", "fix"),
    [
        (None, "no NVIDIA driver", '(?s)`te-compat run`.*implementation="xla"'),
        ("libcuda.so.1", "no CUDA plugin", r"jax\[cuda12]"),
        ("libamdhip64.so.7", "sees no GPU", "rocm-smi"),
    ],
)
def test_a_machine_without_a_driver_is_told_what_works(tmp_path, monkeypatch, library, cause, fix):
    monkeypatch.setattr("os.environ", {})
    (tmp_path / (library or "libc.so.6")).touch()
    found = diagnosis.no_gpu(Symptom(Inventory({}, system_folders=(tmp_path,))))
    assert cause in found.cause and re.search(fix, found.fix)
