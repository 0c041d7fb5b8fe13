"""Chooses the kernel that the TransformerEngine tests run on. One suite serves every choice."""

import functools
import gc
import importlib
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import hypothesis
import pytest
from packaging.version import Version

import te_compat
from te_compat import testing
from te_compat._src.testing import choices, installation, releases

# The oracle's products are small, and BLAS threads that wait for a busy core make them far slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
pytest.register_assert_rewrite("harness.checks", "harness.gaps")
pytest_plugins = ["te_compat._src.testing.pytest_options"]  # The checkout need not be installed.

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    max_examples=25,
    deadline=None,  # An example may have to wait for a compilation.
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")

_KERNELS_FOR_MARKER = {
    "te": ("real", "modelled"),
    "modelled": ("modelled",),
    "gpu": ("real",),
    "ranks": ("real",),
}
_NEWEST_PINNED_JAX = Version(releases.JAX_0_11.requirements[0].removeprefix("jax=="))
# A test has one of these markers too if it has one of these names, or uses such a fixture.
_NAMES_FOR_MARKER = {
    "nvidia": {
        *("machine", "a100", "stand_in"),
        "test_a_contender_is_timed_only_if_it_is_right",
        "test_detect_starts_no_backend",
        "test_over_the_model_the_command_says_so",
        "test_the_python_wheel_without_its_libraries_is_broken",
    },
    "wheel": {"stand_in", "test_the_data_is_that_of_this_wheel", "test_the_real_meta_wheel_alone"},
}


def pytest_addoption(parser):
    parser.addoption(
        "--kernel",
        choices=("auto", "real", "modelled", "none"),
        default="auto",
        help="real: TransformerEngine on a GPU, or fail. modelled: its wheel's Python on the CPU. "
        "none: only the tests that need neither. auto: modelled with --te, real if it is "
        "installed, else none.",
    )
    parser.addoption(
        "--reported-version",
        metavar="VERSION",
        help="make the modelled release call itself this, as a development build would",
    )
    parser.addoption("--results", type=Path, help="write this run's support record to a JSON file")
    parser.addoption("--commit", help="for a record of the real kernel, outside a git checkout")
    parser.addoption(
        "--strict-jax",
        action="store_true",
        help="make JAX refuse implicit promotion of ranks and dtypes",
    )


def pytest_configure(config):
    from harness import environment
    from tests import results

    config.addinivalue_line("markers", "nvidia: is about NVIDIA's GPUs or libraries")
    config.addinivalue_line("markers", "wheel: is about a published wheel, and not a checkout")
    kernel, release = config.getoption("--kernel"), None
    if kernel == "auto" and (config.getoption("--te") or os.getenv("TE_COMPAT_MODELLED")):
        kernel = "modelled"
    if kernel == "modelled":
        release = _install_model(config)
    if kernel == "auto":
        kernel = "none" if te_compat.detect().status == "absent" else "real"
    os.environ["XLA_FLAGS"] = " ".join(
        [os.environ.get("XLA_FLAGS", ""), "--xla_force_host_platform_device_count=8"]
    )

    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    if config.getoption("--strict-jax"):
        jax.config.update("jax_numpy_rank_promotion", "raise")
        jax.config.update("jax_numpy_dtype_promotion", "strict")
    if kernel != "real":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_disable_most_optimizations", True)  # The suite's time is compiling.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        environment.start(kernel, release)
    except environment.NoKernel as error:
        raise pytest.UsageError(str(error)) from error
    if path := config.getoption("--results"):
        config.pluginmanager.register(results.Recorder(path))


def _install_model(config):
    """Returns the release that is modelled, whatever version it is made to report."""
    testing.install()  # --te may have done so. Otherwise the wheel on PYTHONPATH is taken.
    setup = installation.current
    folder, version = setup.folder, config.getoption("--reported-version")
    if setup.is_users_folder:
        if version:
            raise pytest.UsageError("--reported-version needs a release, not a folder")
        # A copy, for the processes that tests start: they would write bytecode beside the source.
        folder = _folder_with_metadata(config, setup.release)
        package, libraries = "transformer_engine", shutil.ignore_patterns("*.so*")
        shutil.copytree(Path(setup.folder, package), Path(folder, package), ignore=libraries)
    # Tests that start a process choose for themselves whether it gets the model.
    del os.environ["TE_COMPAT_MODELLED"]
    os.environ["PYTHONPATH"] += f"{os.pathsep}{folder}"
    if version:
        # TransformerEngine reads its version from the first metadata on the path.
        sys.path.insert(0, _folder_with_metadata(config, version))
    release = Version(setup.release)
    return Version(choices.nearest(setup.release)) if release.is_prerelease else release


def _folder_with_metadata(config, version):
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    (folder := Path(scratch.name, f"transformer_engine-{version}.dist-info")).mkdir()
    (folder / "METADATA").write_text(f"Name: transformer-engine\nVersion: {version}\n")
    return scratch.name


@functools.cache
def _imports(module):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(module)
    except ImportError:
        return False
    return True


def _lack(marker):
    """What a test with this marker needs and this run lacks, or None."""
    from harness.environment import current

    jax = Version(current.jax)
    if marker == "benchmarks" and jax < Version("0.11"):
        return "JAX 0.11"
    if marker == "nvidia" and current.backend == "rocm":
        return "NVIDIA's TransformerEngine"
    if marker == "wheel" and installation.current and installation.current.is_users_folder:
        return "a published wheel"
    if marker == "xdist" and not _imports("xdist"):
        return "pytest-xdist"
    # Flax may lag behind the newest JAX. On a pinned one it must import, or the test fails.
    if marker == "nnx" and jax > _NEWEST_PINNED_JAX and not _imports("flax.nnx"):
        return f"flax.nnx, which does not import on JAX {jax}"
    kernels = _KERNELS_FOR_MARKER.get(marker, [current.kernel])
    return None if current.kernel in kernels else f"the {' or '.join(kernels)} kernel"


def pytest_collection_modifyitems(items):
    from harness import gaps
    from harness.environment import current

    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if "gfx942" not in (own := {item.name, *item.fixturenames}):
            markers |= {marker for marker, names in _NAMES_FOR_MARKER.items() if names & own}
        if lack := next(filter(None, map(_lack, sorted(markers))), None):
            item.add_marker(pytest.mark.skip(reason=f"needs {lack}"))
        if current.is_amds_1_11 and item.name.startswith(gaps.FAIL_ON_AMD_1_11):
            item.add_marker(pytest.mark.xfail(reason=gaps.AMD_1_11, strict=False))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    from harness import gaps

    try:
        return (yield)
    except te_compat.UnsupportedError as error:
        if gaps.is_in_amds_gap(error):
            pytest.xfail(gaps.AMD_1_11)
        raise


def pytest_collection_finish():
    """Tracing makes so many objects that a tenth of the time would go into collecting garbage."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_terminal_summary(terminalreporter):
    from harness.environment import current

    terminalreporter.write_line(f"Ran on {current}.")


@pytest.fixture(autouse=True)
def _no_trial_fails():
    """A failure is a false alarm or an unknown fault, which a way round it would hide.

    The tests of trials keep their verdicts apart.
    """
    from te_compat._src.te.trials.verdicts import known

    yield
    failed = {str(kind): known.pop((at, kind)) for (at, kind), x in list(known.items()) if any(x)}
    assert not failed


@pytest.fixture(params=["xla", pytest.param("te", marks=pytest.mark.te)])
def implementation(request):
    return request.param


@pytest.fixture
def machine():
    """The modelled machine, for a test to change. Restored afterwards."""
    import jax

    from te_compat._src.te import loading
    from te_compat._src.testing.native import machine

    def forget():
        loading.module("cpp_extensions.misc").get_cudnn_version.cache_clear()
        jax.clear_caches()

    before = vars(machine).copy()
    forget()
    yield machine
    vars(machine).update(before)
    forget()


@pytest.fixture
def fresh_plans():
    """For a test that changes what the planner asks. No plan is carried into it or out of it."""
    from te_compat._src.te import planner

    planner._route_on.cache_clear()
    yield
    planner._route_on.cache_clear()


@pytest.fixture
def gfx942(machine, monkeypatch):
    """The modelled machine as ``--te-gpu=gfx942`` makes it, for one test."""
    from harness.environment import current
    from te_compat._src.testing import native

    backends = native.module.NVTE_Fused_Attn_Backend
    if not machine.is_rocm:
        machine.become_gfx942()
        for name in "NVTE_CK", "NVTE_AOTriton":
            monkeypatch.setattr(backends, name, backends.NVTE_F16_arbitrary_seqlen, raising=False)
    monkeypatch.setattr(current, "backend", "rocm")
    monkeypatch.setattr(current, "cudnn", None)
    te_compat.detect.cache_clear()
    yield
    te_compat.detect.cache_clear()


@pytest.fixture
def plans():
    """The plan of each call that the test has traced so far."""
    from te_compat._src.plan import recorded_plans

    with recorded_plans() as found:
        yield found


@pytest.fixture
def record_outcome(implementation, record_property, plans):
    """Notes a feature for the support table, after its test has passed or met a refusal."""
    from harness import gaps

    def record(feature, refused=None):
        how = "native" if all(plan.is_native for plan in plans) else "polyfilled"
        if implementation != "te":
            return
        if refused:
            record_property(feature, {"served": "refused", "gap": refused.name})
        elif lacking := gaps.gaps_of("te", "backward"):
            record_property(feature, {"served": "forward", "gap": lacking[0].name})
        else:
            record_property(feature, {"served": how})

    return record


@pytest.fixture
def a100(monkeypatch):
    """Makes the planner choose what it would on an A100. A real kernel is still this GPU's own."""
    from te_compat._src.te import bindings

    monkeypatch.setattr(bindings, "compute_capability", lambda: 80)


@pytest.fixture
def optimised():
    """The suite compiles without optimisations, and some of XLA's faults need them."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
