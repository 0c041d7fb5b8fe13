"""Chooses the kernel that the TransformerEngine tests run on. One suite serves every choice."""

import os
from pathlib import Path

import pytest
from packaging.version import Version

# The oracle's products are small, and BLAS threads that wait for a busy core make them far slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.checks", "tests.gaps")

_NEEDS = {"te": ("real", "modelled"), "modelled": ("modelled",), "gpu": ("real",)}


def pytest_addoption(parser):
    parser.addoption(
        "--kernel",
        choices=("auto", "real", "modelled", "none"),
        default="auto",
        help="real: TransformerEngine on a GPU, or fail. modelled: its wheel's Python on the CPU. "
        "none: only the tests that need neither. auto: real if it is installed, else none.",
    )
    parser.addoption(
        "--modelled-release",
        help="the release that the wheel really is, if its version string says another",
    )
    parser.addoption("--modelled-rocm", action="store_true", help="report ROCm's kernel backends")
    parser.addoption("--results", type=Path, help="write this run's support record to a JSON file")


def pytest_configure(config):
    from tests import environment, results

    kernel = config.getoption("--kernel")
    if kernel == "modelled":
        from te_compat._src import testing as harness

        harness.install(config.getoption("--modelled-release"), config.getoption("--modelled-rocm"))
    if kernel == "auto":
        import te_compat

        kernel = "none" if te_compat.detect().status == "absent" else "real"
    os.environ["XLA_FLAGS"] = " ".join(
        [os.environ.get("XLA_FLAGS", ""), "--xla_force_host_platform_device_count=8"]
    )

    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    if kernel != "real":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_disable_most_optimizations", True)  # The suite's time is compiling.
    environment.start(kernel)
    if path := config.getoption("--results"):
        config.pluginmanager.register(results.Recorder(path))


def _left_out():
    """The markers of the tests that cannot run here."""
    from tests.environment import current

    markers = [marker for marker, kernels in _NEEDS.items() if current.kernel not in kernels]
    return markers + ["benchmarks"] * (Version(current.jax) < Version("0.11"))


def pytest_collection_modifyitems(config, items):
    left_out = _left_out()

    def can_run(item):
        return not any(marker.name in left_out for marker in item.iter_markers())

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


def pytest_terminal_summary(terminalreporter):
    from tests.environment import current

    terminalreporter.write_line(f"Ran on {current}. Not run here: tests marked {_left_out()}.")


@pytest.fixture(params=["xla", pytest.param("te", marks=pytest.mark.te)])
def implementation(request):
    return request.param


@pytest.fixture
def machine():
    """The modelled machine, for a test to change. Restored afterwards."""
    import jax

    from te_compat._src.te import loading
    from te_compat._src.testing import machine

    def forget():
        loading.module("cpp_extensions.misc").get_cudnn_version.cache_clear()
        jax.clear_caches()

    before = vars(machine).copy()
    forget()
    yield machine
    vars(machine).update(before)
    forget()
