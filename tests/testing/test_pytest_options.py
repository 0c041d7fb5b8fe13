"""The pytest options, in a project whose tests call stand-in wheels."""

import pytest

from tests.testing.stand_ins import NEW, OLD

PYTEST = "-m", "pytest", "-p", "te_compat.pytest_plugin", "-p", "no:cacheprovider"
PROJECT = {
    "pytest.ini": "",
    "conftest.py": "import transformer_engine",
    "test_model.py": """
    import subprocess, sys
    import transformer_engine as te
    def test_dense(): te.attend(packed=False)
    def test_rows(): te.attend(packed=True)
    def test_script():
        subprocess.run([sys.executable, "-c", "import transformer_engine as te; te.attend(True)"])
    """,
}
pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("-k dense", 1),
        ("-k rows", 0),
        ("-k script", 0),
        pytest.param("-k dense -p xdist -n 1", 1, marks=pytest.mark.xdist),
        pytest.param("-k rows -p xdist -n 1", 0, marks=pytest.mark.xdist),
        ("--collect-only", 0),
    ],
)
def test_a_run_without_a_packed_kernel_fails(python, options, status):
    chosen = "--te", NEW, "--te-gpu", "sm100", "--te-require-packed"
    done = python(*PYTEST, *chosen, *options.split(), files=PROJECT)
    assert done.returncode == status, done.stdout + done.stderr
    assert ("Kernel calls seen: unpacked." in done.stdout) == bool(status)
    assert f"Ran on TransformerEngine {NEW} over the modelled kernel (sm100" in done.stdout


def test_under_te_compat_run_both_see_the_calls(python):
    run = "-m", "te_compat", "run", "--te", NEW
    done = python(*run, *PYTEST, "--te-require-packed", files=PROJECT)
    assert done.returncode == 0 and "modelled kernel" in done.stdout
    assert done.stderr.endswith("kernel calls: packed and unpacked\n")


def test_without_the_model_the_check_fails_and_says_so(python):
    files = {"pytest.ini": "", "test_nothing.py": "def test(): pass"}
    done = python(*PYTEST, "--te-require-packed", files=files)
    assert done.returncode == 1 and "Add --te RELEASE" in done.stdout
    assert "modelled" not in python(*PYTEST).stdout


@pytest.mark.parametrize(
    ("release", "words"), [("2.99", "not a release"), (f"{OLD}-{NEW}", "use: te-compat run")]
)
def test_a_bad_release_is_a_usage_error(python, release, words):
    done = python(*PYTEST, "--te", release, files=PROJECT)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and words in done.stderr
