"""Fetching a release's Python wheel into a cache, through the user's own pip or uv."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from te_compat._src.environment_variables import CACHE, cache_folder
from te_compat._src.testing.errors import SetupError

# Settings for the user's own installs that would redirect or forbid this one. NVIDIA's containers,
# for one, pin transformer-engine through PIP_CONSTRAINT. Indexes and credentials are left alone.
_NEUTRAL_SETTINGS = {
    "PIP_CONSTRAINT": os.devnull,
    "PIP_REQUIRE_HASHES": "0",
    "PIP_REQUIRE_VIRTUALENV": "0",
    "PIP_USER": "0",
    "UV_CONSTRAINT": os.devnull,
    "UV_OVERRIDE": os.devnull,
    "UV_REQUIRE_HASHES": "0",
}


def fetch(version: str, cache: Path | None = None) -> Path:
    """The folder that holds this version's Python, without its libraries.

    If the cache has it already, nothing is written and the network is not used.
    """
    folder = (cache or cache_folder()) / f"transformer-engine-{version}"
    try:
        if not folder.exists():
            _fill(folder, version)
    except OSError as error:
        raise SetupError(
            f"TransformerEngine {version} could not be stored in {folder.parent}: "
            f"{error.strerror}. Set {CACHE} to a folder that you can write to"
        ) from error
    if not _is_whole(folder, version):
        raise SetupError(f"the cached copy of {version} is incomplete. Delete {folder}")
    return folder


def _is_whole(folder: Path, version: str) -> bool:
    parts = f"transformer_engine-{version}.dist-info/METADATA", "transformer_engine/jax/__init__.py"
    return all((folder / part).is_file() for part in parts)


def _fill(folder: Path, version: str) -> None:
    """The folder appears by one rename, so no other process can see half of it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        target = Path(scratch, "wheel")
        _download(version, target)
        try:
            target.rename(folder)
        except OSError:
            if not folder.exists():  # If it does, another process was faster.
                raise


def _download(version: str, target: Path) -> None:
    options = "--no-deps", "--only-binary=:all:", "--target", str(target)
    done = subprocess.run(
        [*_installer(), *options, f"transformer-engine=={version}"],
        env=os.environ | _NEUTRAL_SETTINGS,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if done.returncode or not _is_whole(target, version):
        last_lines = "".join(f"\n  {line}" for line in done.stdout.strip().splitlines()[-6:])
        raise SetupError(
            f"TransformerEngine {version} is not in {target.parents[1]}, and could not be "
            f"fetched. The installer said:{last_lines}\nCheck the network and your package "
            f"index, or set {CACHE} to a cache that was filled on another machine"
        )


def _installer() -> list[str]:
    """This environment's pip. uv makes environments without one, so uv comes next."""
    # Some wheels exclude Python 3.13 for the sake of the extension, which is not used here.
    for_pip = "install", "--ignore-requires-python", "--no-compile", "--disable-pip-version-check"
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", *for_pip]
    if uv := shutil.which(os.environ.get("UV") or "uv"):
        # Copies, because a link into uv's cache would break when that is cleaned.
        return [uv, "pip", "install", "--python", sys.executable, "--link-mode=copy"]
    if pip := shutil.which("pip"):
        return [pip, *for_pip]
    raise SetupError(
        "fetching a release needs pip or uv, and neither was found. "
        f"Run `{sys.executable} -m ensurepip`, or put uv on PATH"
    )
