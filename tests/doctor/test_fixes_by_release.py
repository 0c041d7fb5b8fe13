"""As in test_fixes.py, for the faults that depend on the release's loader."""

import pytest

from tests.doctor.stand_ins import (
    MARKS,
    between,
    leaves_te_alone,
    package,
)

pytestmark = MARKS


@pytest.mark.parametrize(
    "cuda",
    [
        pytest.param(12, marks=between(end="2.4")),
        pytest.param(13, marks=between("2.9", "2.11")),
        pytest.param(12, marks=between("2.11")),
    ],
)
def test_libraries_from_pip_that_the_loader_overlooks(stand_in, cuda):
    stand_in.install_te(cuda, f"jax[cuda{cuda}]", package("curand", cuda))
    assert stand_in.fix("missing-library")["mend"].startswith("export ")


@between(end="2.9")
def test_a_release_without_a_wheel_for_cuda_13_is_kept(stand_in):
    stand_in.install_te(12, "jax[cuda13]")
    assert leaves_te_alone(stand_in.fix("cuda-mismatch"))
    assert stand_in.version_of("jax-cuda12-plugin") and not stand_in.version_of("jax-cuda13-plugin")


@between("2.4", "2.8")
def test_nvidia_as_a_namespace_package(stand_in):
    stand_in.install_te(12, "jax[cuda12]")
    stand_in.toolkit(12)
    (stand_in.site / "nvidia/__init__.py").unlink()
    stand_in.fix("nvidia-namespace")
