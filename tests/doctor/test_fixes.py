"""Each fix is run in a shell on a broken stand-in installation, and the import must then work."""

import pytest

from harness.environment import current
from tests.doctor.stand_ins import (
    GROUPED_GEMM,
    MARKS,
    between,
    cuda_libraries,
    first_about_te,
    leaves_te_alone,
    library,
    package,
)

pytestmark = [*MARKS, pytest.mark.thorough]
CUDAS = [12, pytest.param(13, marks=between("2.9"))]


@pytest.fixture
def cuda():
    return 12 if current.before("2.9") else 13


@pytest.mark.parametrize("cuda", CUDAS)
def test_with_no_cuda_library_one_fix_brings_them_all(stand_in, cuda):
    stand_in.install_te(cuda)
    problem = stand_in.fix("missing-library")
    assert f"cuDNN for CUDA {cuda}" in problem["cause"] and leaves_te_alone(problem)


@between("2.8")
@pytest.mark.parametrize("cuda", CUDAS)
def test_the_libraries_that_jax_brings_are_not_enough(stand_in, cuda):
    stand_in.install_te(cuda, f"jax[cuda{cuda}]")
    problem = stand_in.fix("missing-library")
    assert package("curand", cuda) in problem["mend"] and leaves_te_alone(problem)


@pytest.mark.parametrize("project", ["cudnn", "cublas", "nccl"])
def test_a_toolkit_that_lacks_one_library(stand_in, cuda, project):
    stand_in.publish_te(stand_in.release, links=["libnccl.so.2"])
    stand_in.install_te(cuda)
    stand_in.toolkit(cuda, without=[project])
    assert leaves_te_alone(stand_in.fix("missing-library"))
    installed = [x for x in cuda_libraries(cuda) if stand_in.version_of(package(x, cuda))]
    assert installed == [project]


def test_a_toolkit_that_the_linker_does_not_search(stand_in, cuda):
    stand_in.install_te(cuda)
    stand_in.toolkit(cuda, on_path=False)
    assert stand_in.fix("missing-library")["mend"].startswith("export ")


@pytest.mark.parametrize("problem", ["missing-library", "damaged-library"])
def test_a_file_of_pips_that_is_gone_or_cut_short(stand_in, cuda, problem):
    stand_in.install_te(cuda, package("cudnn", cuda))
    stand_in.toolkit(cuda, without=["cudnn"])
    file = stand_in.site / "nvidia/cudnn/lib/libcudnn_graph.so.9"
    file.unlink() if problem == "missing-library" else file.write_bytes(b"\x7fELF")
    assert f"{package('cudnn', cuda)}==9.26" in stand_in.fix(problem)["mend"]


@between("2.9")
@pytest.mark.parametrize(("built_for", "here"), [(13, 12), (12, 13)])
@pytest.mark.parametrize("source", ["jax", "toolkit"])
def test_a_core_for_another_cuda_is_exchanged(stand_in, built_for, here, source):
    stand_in.install_te(built_for, f"jax[cuda{here}]" if source == "jax" else "jax")
    if source == "toolkit":
        stand_in.toolkit(here)
    cause = stand_in.fix("cuda-mismatch")["cause"]
    assert f"built for CUDA {built_for}" in cause and f"CUDA {here}." in cause
    assert stand_in.version_of(f"transformer-engine-cu{here}") == stand_in.release
    assert not stand_in.version_of(f"transformer-engine-cu{built_for}")


def test_the_misnamed_wheel_of_2_6_0(stand_in):
    stand_in.release = "2.6.0"
    stand_in.publish_te("2.6.0", misnamed=True)
    stand_in.publish_te("2.6.0.post1")
    stand_in.install_te(12, "jax[cuda12]", package("curand", 12))
    stand_in.toolkit(12)
    stand_in.fix("cuda-mismatch")
    assert stand_in.version_of("transformer-engine") == "2.6.0.post1"


@between("2.9")
def test_one_core_wheel_over_the_other(stand_in):
    stand_in.install_te(12, "jax[cuda12]")
    stand_in.install("transformer-engine-cu13")
    assert "overwritten" in stand_in.fix("cuda-mismatch")["cause"]


@pytest.mark.parametrize("place", ["pip", "toolkit", "toolkit before pip"])
@pytest.mark.parametrize(
    ("symbol", "project", "name", "problem"),
    [
        (GROUPED_GEMM, "cublas", "cuBLAS 13.2", "old-cublas"),
        ("cudnnNewer", "cudnn", "cuDNN", "old-cudnn"),
        ("ncclCommWindowRegister", "nccl", "NCCL", "old-library"),
    ],
)
def test_a_symbol_that_an_old_library_lacks(stand_in, cuda, place, symbol, project, name, problem):
    stand_in.publish_te(stand_in.release, needs=[symbol], links=["libnccl.so.2"])
    old_version = cuda_libraries(cuda, old=True)[project][0]
    from_pip = {"pip": f"{package(project, cuda)}=={old_version}", "toolkit": "jax"}
    stand_in.install_te(cuda, from_pip.get(place, package(project, cuda)))
    stand_in.toolkit(cuda, without=[project] * (place == "pip"))
    if place == "pip":
        (folder,) = stand_in.site.glob("nvidia/*/lib")
        stand_in.variables["LD_LIBRARY_PATH"] += f":{folder}"
    else:
        for file, data in cuda_libraries(cuda, old=True)[project][1].items():
            (stand_in.root / "cuda/lib64" / file).write_bytes(data)
    preloaded = "cudnn" if current.before("2.4") else "cublas" if current.before("2.9") else None
    if place == "toolkit before pip" and project == preloaded:
        pytest.skip("this release's loader takes pip's copy first")
    found = stand_in.fix(problem)
    where = old_version if place == "pip" else "cuda/lib64"
    assert all(part in found["cause"] for part in (symbol, name, where)) and leaves_te_alone(found)


@between("2.20")
def test_a_cudnn_that_the_release_refuses(stand_in, cuda):
    stand_in.install_te(cuda, package("cudnn", cuda))
    stand_in.toolkit(cuda, old=True)
    assert stand_in.fix("old-cudnn")["mend"].startswith("export ")


@between("2.4")
@pytest.mark.parametrize("suffix", ["", "+abc123"])
def test_a_source_build_over_wheels_is_kept(stand_in, cuda, suffix):
    stand_in.install_te(cuda)
    stand_in.toolkit(cuda)
    checkout = stand_in.checkout(stand_in.release + suffix, cuda)
    stand_in.install("--force-reinstall", checkout)
    assert "keeps the source build" in stand_in.fix("two-builds")["cause"]
    assert stand_in.version_of("transformer-engine") == stand_in.release + suffix
    assert (stand_in.site / "transformer_engine/libtransformer_engine.so").exists()


@between("2.4")
def test_wheels_over_a_library_that_a_source_build_left(stand_in, cuda):
    stand_in.install_te(cuda)
    stand_in.toolkit(cuda)
    stray = stand_in.site / "transformer_engine/libtransformer_engine.so"
    stray.write_bytes(library("libtransformer_engine.so"))
    stand_in.fix("two-builds")
    assert not stray.exists()


@pytest.mark.parametrize("problem", ["cuda-mismatch", "no-extension"])
def test_a_source_build_is_built_again_and_not_replaced(stand_in, problem):
    version = f"{stand_in.release}+abc123"
    broken = dict(cuda=13) if problem == "cuda-mismatch" else dict(cuda=12, with_jax=False)
    stand_in.install(stand_in.checkout(version, **broken), "jax[cuda12]", "flax")
    stand_in.toolkit(12)
    stand_in.checkout(version, 12)  # What compiling gives here.
    stand_in.fix(problem)
    assert stand_in.version_of("transformer-engine") == version


@pytest.mark.parametrize(
    ("removed", "problem"),
    [
        ("transformer_engine/**/transformer_engine_jax*.so", "no-extension"),
        ("transformer_engine/**/libtransformer_engine.so", "no-core"),
        pytest.param("transformer_engine/__init__.py", "no-package", marks=between("2.4")),
        pytest.param("transformer_engine-*.dist-info", "no-metadata", marks=between("2.9")),
        ("flax*", "missing-package"),
    ],
)
def test_a_part_that_is_missing(stand_in, cuda, removed, problem):
    stand_in.install_te(cuda)
    stand_in.toolkit(cuda)
    for at, path in enumerate(list(stand_in.site.glob(removed))):
        path.rename(stand_in.root / f"removed-{at}")
    stand_in.fix(problem)


@pytest.mark.parametrize("cuda", CUDAS)
def test_the_python_alone(stand_in, cuda):
    stand_in.install(f"jax[cuda{cuda}]")
    stand_in.install("--no-deps", f"transformer-engine=={stand_in.release}")
    stand_in.fix("meta-wheel-alone")


@pytest.mark.parametrize("jax", ["jax", pytest.param("jax[cuda13]", marks=between("2.9"))])
def test_nothing_but_jax(stand_in, jax):
    stand_in.install(jax)
    stand_in.fix("absent", status="absent")


@between("2.4")
def test_parts_of_two_versions(stand_in, cuda):
    stand_in.publish_te("2.0.1")
    stand_in.install_te(cuda)
    stand_in.toolkit(cuda)
    stand_in.install("--no-deps", "transformer-engine-jax==2.0.1")
    stand_in.fix("version-mismatch")


@pytest.fixture
def amd_wheels(stand_in):
    folder = stand_in.root / "rocm/lib"
    folder.mkdir(parents=True)
    (folder / "libamdhip64.so.7").write_bytes(library("libamdhip64.so.7"))
    stand_in.variables |= {"ROCM_PATH": str(folder.parent), "LD_LIBRARY_PATH": str(folder)}
    return stand_in.publish_amd_build()


@between("2.9")
def test_amds_build_without_its_python_distribution(stand_in, amd_wheels):
    stand_in.install(*amd_wheels[1:], "jax", "jax-rocm7-plugin", "flax")
    stand_in.use_index(stand_in.root / "rocm")  # NVIDIA's wheel has the same name and version.
    assert "--no-index" in stand_in.fix("no-metadata")["mend"]


@between("2.9")
def test_amds_build_with_rocm_off_the_path(stand_in, amd_wheels):
    stand_in.install(*amd_wheels, "jax", "jax-rocm7-plugin", "flax")
    del stand_in.variables["LD_LIBRARY_PATH"]
    assert "ROCm's HIP runtime" in stand_in.fix("missing-library")["cause"]


@between("2.9")
@pytest.mark.parametrize("nvidias", ["transformer-engine", "transformer-engine[core-cu12]"])
def test_nvidias_wheels_on_rocm(stand_in, amd_wheels, nvidias):
    stand_in.install(*amd_wheels[1:], "jax", "jax-rocm7-plugin", "flax")
    stand_in.install(nvidias)
    problem = first_about_te(stand_in.doctor())
    assert problem["id"] == "wrong-vendor" and "pip install" not in problem["mend"]
    stand_in.shell(problem["mend"].split("`")[1])
    stand_in.install(*amd_wheels)
    assert stand_in.doctor()["status"] == "ok"
