"""What the gpu sessions install, and under which name they record."""

from types import SimpleNamespace

import pytest

from matrix import real_kernel
from te_compat._src.testing.releases import BY_VERSION, RELEASES


class Session:
    """Takes the place of nox's. Its index has two cuDNNs, and it installs only their metadata."""

    def __init__(self, folder):
        self.virtualenv = SimpleNamespace(location=folder)
        self.site, self.installs = folder / "lib/python3.12/site-packages", []
        (self.site / "nvidia/nccl/lib").mkdir(parents=True)
        self.put_cudnn("9.29.0.40")

    def put_cudnn(self, version):
        (folder := self.site / "nvidia_cudnn_cu13-9.dist-info").mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Name: nvidia-cudnn-cu13\nVersion: {version}\n")

    def install(self, *arguments, env=None):
        self.installs.append((arguments, env))
        if arguments == ("--no-deps", "nvidia-cudnn-cu13==9.15.*"):
            self.put_cudnn("9.15.1.9")
        elif arguments[-1].startswith("nvidia-cudnn"):
            raise RuntimeError("no such version")


@pytest.mark.parametrize(
    ("given", "cudnn", "for_pytest"),
    [
        ("", None, ""),
        ("--cudnn 9.15", "9.15", ""),
        ("-k window --cudnn=9.15.1.9 -x tests", "9.15.1.9", "-k window -x tests"),
        ("--c -h --te-cudnn 9.1", None, "--c -h --te-cudnn 9.1"),
    ],
)
def test_cudnn_is_taken_out_of_the_arguments(given, cudnn, for_pytest):
    assert real_kernel.split_arguments(given.split()) == (cudnn, for_pytest.split())


@pytest.mark.parametrize("given", ["--cudnn", "--cudnn -x", "--cudnn 9", "--cudnn newest"])
def test_cudnn_needs_a_version(given):
    with pytest.raises(real_kernel.InstallError, match=r"such as 9\.15"):
        real_kernel.split_arguments(given.split())


@pytest.mark.parametrize(("cudnn", "installed"), [(None, "9.29.0"), ("9.15", "9.15.1")])
def test_the_record_is_named_after_the_installed_cudnn(tmp_path, cudnn, installed):
    session, release = Session(tmp_path), BY_VERSION["2.10.0"]
    variables = real_kernel.install(session, release, cudnn)
    assert real_kernel.record_name(session, release) == f"2.10.0-cudnn{installed}"
    assert variables["CUDNN_HOME"] == str(session.site / "nvidia/cudnn")


def test_a_cudnn_that_does_not_exist_stops_the_session_before_it_compiles(tmp_path):
    session = Session(tmp_path)
    with pytest.raises(real_kernel.InstallError, match=r"cuDNN 9\.1 cannot be .* for CUDA 13"):
        real_kernel.install(session, BY_VERSION["2.10.0"], "9.1")
    assert "transformer-engine-jax" not in str(session.installs)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.version)
def test_jaxs_plugin_is_asked_for_at_the_version_of_jax(release):
    """`jax[cuda12]==0.4.35` would ask for jaxlib 0.4.34, which the stack rules out."""
    pins = dict(x.split("==") for x in real_kernel.requirements(release) if x.startswith("jax"))
    assert f"jax-cuda{release.cuda}-plugin[with-cuda]" in pins and len(set(pins.values())) == 1


@pytest.mark.parametrize("nvcc", [None, "13.0", "12.9"])
def test_a_release_with_cuda_source_needs_the_nvcc_of_cuda_12(tmp_path, monkeypatch, nvcc):
    session, release, toolkit = Session(tmp_path), BY_VERSION["2.3.0"], tmp_path / "cuda"
    monkeypatch.setenv("CUDA_HOME", str(toolkit))
    if nvcc:
        (toolkit / "bin").mkdir(parents=True)
        (toolkit / "bin/nvcc").write_text(f"#!/bin/sh\necho Cuda compilation tools, release {nvcc}")
        (toolkit / "bin/nvcc").chmod(0o755)
    if nvcc == "12.9":
        real_kernel.install(session, release)
        assert session.installs[-1][1]["CUDA_HOME"] == str(toolkit)
    else:
        with pytest.raises(real_kernel.InstallError, match="nvcc of CUDA 12"):
            real_kernel.install(session, release)
        assert not session.installs
