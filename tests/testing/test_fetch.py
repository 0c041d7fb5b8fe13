"""Fetching stand-in wheels from an index in a folder."""

import importlib.util
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from te_compat import TECompatError
from te_compat._src.testing import fetch
from tests.testing.stand_ins import NEW


@pytest.fixture(autouse=True)
def isolated(variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        yield


def test_a_release_comes_from_the_users_index_and_then_works_offline(index, tmp_path):
    (tmp_path / "pins").write_text("transformer-engine==0.1")  # As in NVIDIA's containers.
    os.environ.update(PIP_CONSTRAINT=str(tmp_path / "pins"), UV_CONSTRAINT=str(tmp_path / "pins"))
    folder = fetch.fetch(NEW)
    assert "def attend" in (folder / "transformer_engine/__init__.py").read_text()
    shutil.rmtree(index)
    with mock.patch("subprocess.run", side_effect=AssertionError("it asked the index again")):
        assert fetch.fetch(NEW) == folder


def test_two_can_fill_the_cache_at_once(index, monkeypatch):
    both_have_it, download = threading.Barrier(2, timeout=120), fetch._download
    monkeypatch.setattr(fetch, "_download", lambda *given: (download(*given), both_have_it.wait()))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(fetch.fetch, [NEW, NEW])
    assert first == second and list(first.parent.iterdir()) == [first]


def test_a_failed_download_quotes_the_installer_and_leaves_nothing(index):
    with pytest.raises(TECompatError, match=r"(?s)2\.5\.0 is not in.*said:.*2\.5\.0.*your package"):
        fetch.fetch("2.5.0")
    assert not list(fetch.cache_folder().iterdir())


def test_a_cache_that_cannot_be_written_names_the_variable(tmp_path):
    (tmp_path / "cache").touch()  # Unlike a mode, a file in the way also stops root.
    with pytest.raises(TECompatError, match="Set TE_COMPAT_CACHE_DIR"):
        fetch.fetch(NEW)


def test_a_damaged_copy_is_named(cache):
    (fetch.fetch(NEW) / "transformer_engine/jax/__init__.py").unlink()
    with pytest.raises(TECompatError, match=f"incomplete. Delete {cache}"):
        fetch.fetch(NEW)


def test_without_pip_and_uv_it_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    os.environ["PATH"] = ""
    os.environ.pop("UV", None)
    with pytest.raises(TECompatError, match="ensurepip"):
        fetch.fetch(NEW)
