"""`detect` and importing, each in a fresh process that sees only the packages given to it."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import packaging
import pytest

import te_compat
from harness.environment import current

ROOT = Path(__file__).parent.parent
REPORT = """
import json, te_compat
found = te_compat.detect()
assert te_compat.detect() is found
error = found.error and f"{type(found.error).__name__}: {found.error}"
print(json.dumps([found.status, found.version and str(found.version), found.backend, error]))
"""


def python(code, *flags, **environment):
    done = subprocess.run(
        [sys.executable, "-W", "error", *flags, "-c", code],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def site(tmp_path):
    """Lays out files and distributions, and returns what `detect` makes of them."""

    def detect(files, report=REPORT, **distributions):
        for package in (packaging, te_compat):
            (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
        files = {f"transformer_engine/{name}": text for name, text in files.items()}
        for name, version in distributions.items():
            files[f"{name}-{version}.dist-info/METADATA"] = f"Name: {name}\nVersion: {version}\n"
        files["damaged-1.dist-info/METADATA"] = ""
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return json.loads(python(report, "-S", PYTHONPATH=str(tmp_path)))

    return detect


# Only the import is at stake here, so empty modules stand for a package that imports.
IMPORTS = {"__init__.py": "", "jax/__init__.py": "", "jax/attention.py": ""}
SWALLOWS = "try:\n from . import jax\nexcept ImportError:\n pass"
ROCM_FLAG = {"__init__.py": "from . import common", "common.py": "te_rocm_build = True"}


@pytest.mark.parametrize("files", [{}, {"left/behind.txt": ""}], ids=["nothing", "leftover folder"])
def test_absent(site, files):
    assert site(files, transformer_engine_torch="2.13.0") == ["absent", None, None, None]


@pytest.mark.parametrize(
    ("files", "error"),
    [
        ({"__init__.py": "raise OSError('undefined symbol')"}, "OSError: undefined symbol"),
        ({"__init__.py": "raise SystemExit(3)"}, "SystemExit: 3"),
        (
            {"__init__.py": SWALLOWS, "jax/__init__.py": "import transformer_engine_jax"},
            "ModuleNotFoundError: No module named 'transformer_engine_jax'",
        ),
    ],
)
def test_broken_keeps_the_original_error(site, files, error):
    assert site(IMPORTS | files, transformer_engine="2.13.0") == [
        "broken",
        "2.13.0",
        "nvidia",
        error,
    ]


def test_the_core_wheel_alone_is_broken(site):
    found = site({"wheel_lib/libtransformer_engine.so": ""}, transformer_engine_cu13="2.21.0")
    assert found[:3] == ["broken", "2.21.0", "nvidia"]


@pytest.mark.parametrize(
    ("files", "distributions", "version", "backend"),
    [
        (
            {},
            dict(transformer_engine="2.13.0", transformer_engine_cu13="2.13.0"),
            "2.13.0",
            "nvidia",
        ),
        ({}, dict(transformer_engine="2.14.0.dev0+ab12"), "2.14.0.dev0+ab12", "nvidia"),
        ({"__init__.py": "__version__ = '2.9.0'"}, {}, "2.9.0", "nvidia"),
        ({"__init__.py": "__version__ = 'unknown'"}, {}, None, "nvidia"),
        ({"__init__.py": "import warnings; warnings.warn('old')"}, {}, None, "nvidia"),
        ({}, dict(transformer_engine_rocm7="2.8.0"), "2.8.0", "rocm"),
        ({}, dict(transformer_engine="2.17.0+rocm10.0.0"), "2.17.0+rocm10.0.0", "rocm"),
        (
            ROCM_FLAG,
            dict(transformer_engine="2.12.0.dev0+1c949a56"),
            "2.12.0.dev0+1c949a56",
            "rocm",
        ),
        (ROCM_FLAG | {"common.py": "te_rocm_build = False", "jax/util.py": ""}, {}, None, "nvidia"),
    ],
)
def test_working_layouts(site, files, distributions, version, backend):
    assert site(IMPORTS | files, **distributions) == ["ok", version, backend, None]


SLOW = {
    "__init__.py": "from time import sleep; sleep(.1); from . import jax; __version__ = '2.9'",
    "jax/__init__.py": "from . import attention; from time import sleep; sleep(.2)",
    "jax/attention.py": "",
}
THREADS = """
import json, time, warnings
from concurrent.futures import ThreadPoolExecutor
from te_compat import detect

def work(number):
    time.sleep(number / 50)
    if number == {importer}:
        import transformer_engine.jax
    return str(detect())

filters = list(warnings.filters)
found = set(ThreadPoolExecutor(16).map(work, range(16)))
print(json.dumps([*found, warnings.filters == filters]))
"""


@pytest.mark.parametrize("importer", [None, 0], ids=["alone", "beside the caller's import"])
def test_threads_see_a_whole_package_and_keep_their_warnings(site, importer):
    found = site(SLOW, THREADS.format(importer=importer))
    assert found == ["TransformerEngine 2.9 (nvidia)", True]


def test_a_broken_rocm_source_build_is_known_by_its_files(site):
    files = IMPORTS | {"__init__.py": "raise OSError('libamdhip64.so')", "jax/util.py": ""}
    assert site(files, transformer_engine="2.8.0.dev0+aec00a7f")[::2] == ["broken", "rocm"]


def test_importing_and_checking_segments_loads_neither_jax_nor_te():
    python(
        "import sys, te_compat\n"
        "assert 'numpy' not in sys.modules\n"
        "assert te_compat.check_segments(([[1, 2]], [[2]])) == 2\n"
        "assert not {'jax', 'transformer_engine'} & set(sys.modules)\n"
    )


def test_te_is_refused_with_a_mend_when_it_does_not_import():
    printed = python(
        "import sys; sys.modules['transformer_engine'] = None\n"
        "import numpy as np, te_compat\n"
        "x = np.ones((1, 2, 1, 8), np.float16)\n"
        "try: te_compat.fused_attention(x, x, x, implementation='te')\n"
        "except te_compat.UnsupportedError as error: print(error)\n"
    )
    assert "te-compat doctor" in printed and 'implementation="xla"' in printed


def test_the_public_names():
    assert dir(te_compat) == sorted([*te_compat.__all__, "__version__"])
    assert all(getattr(te_compat, name).__doc__ for name in te_compat.__all__)
    assert not hasattr(te_compat, "no_such_name")


@pytest.mark.te
@pytest.mark.smoke
def test_the_installed_version_is_reported_in_full(request):
    found = te_compat.detect()
    assert (found.status, str(found.version)) == ("ok", metadata.version("transformer-engine"))
    if current.kernel == "modelled":
        assert (found.backend == "rocm") == (request.config.getoption("--te-gpu") == "gfx942")


@pytest.mark.te
def test_detect_starts_no_backend():
    install = "import te_compat.testing; te_compat.testing.install()\n" * (
        current.kernel == "modelled"
    )
    # Starting a backend would fail, for there is none of this name.
    code = "import os, te_compat; os.environ['JAX_PLATFORMS'] = 'none'\n"
    assert python(install + code + "print(te_compat.detect().status)").split() == ["ok"]


@pytest.mark.te
@pytest.mark.modelled
def test_the_python_wheel_without_its_libraries_is_broken():
    report = python(REPORT, NVTE_RELEASE_BUILD="1")
    assert json.loads(report)[:3] == ["broken", str(current.version), "nvidia"]
