"""What is installed, as far as files and metadata show it. Nothing is imported."""

import contextlib
import csv
import importlib.util
import json
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from te_compat._src.doctor import libraries
from te_compat._src.te.detect import distributions_like, package_folder

META = "transformer-engine"
"""The distribution of TransformerEngine's Python. In a source build it holds the libraries too."""
_REPORTED = re.compile(
    r"transformer-engine.*|jax|jaxlib|jax-(cuda|rocm).*-plugin|flax"
    rf"|nvidia-({'|'.join(library.project for library in libraries.NVIDIA)})(-cu\d+)?"
)
_BUILD_TOOLS = re.compile(r"pip|setuptools|pybind11|nvidia-.*|jax-cuda\d+-pjrt")
_CORE, _EXTENSION = "libtransformer_engine", "transformer_engine*_jax"
_TOOLKIT_VARIABLES = "CUDNN_HOME", "CUDNN_PATH", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH"


@dataclass(frozen=True)
class Record:
    """What its installer wrote down about one distribution."""

    files: frozenset[Path] = frozenset()
    """Those that it was installed with, whether or not they are still there."""
    installer: str = ""
    is_pure_python: bool | None = None
    source: str | None = None
    """The folder, file or URL that it was installed from, unless that was an index."""
    is_editable: bool = False


@dataclass(frozen=True)
class Inventory:
    distributions: dict[str, str]
    """The versions of TransformerEngine's, JAX's and NVIDIA's distributions, by name."""
    folder: Path | None = None
    """That of the package ``transformer_engine``."""
    driver: str | None = None
    records: dict[str, Record] = field(default_factory=dict)
    build_tools: frozenset[str] = frozenset()
    """The installed distributions that installing and compiling may need."""
    nvidia_folder: Path = Path(sysconfig.get_path("purelib"), "nvidia")
    """Where pip puts NVIDIA's libraries."""
    system_folders: tuple[Path, ...] = ()
    """The other folders that may hold GPU libraries."""
    linked: dict[str, Path | None] = field(default_factory=dict)
    """Each library that the core and the extension link to, and where the linker finds it."""

    def named(self, pattern: str) -> dict[str, str]:
        return {k: v for k, v in self.distributions.items() if re.fullmatch(pattern, k)}

    def record(self, name: str) -> Record:
        return self.records.get(name, Record())

    def distribution_of(self, file: Path) -> str | None:
        return next((name for name, record in self.records.items() if file in record.files), None)

    @property
    def has_driver(self) -> bool:
        """Whether NVIDIA's driver is there. WSL has its library, but does not tell its version."""
        return bool(self.driver or self.in_system("libcuda.so.1"))

    @property
    def cores(self) -> list[Path]:
        """TransformerEngine's core library. A working installation has exactly one."""
        return _own_libraries(self.folder, _CORE)

    @property
    def extensions(self) -> list[Path]:
        """TransformerEngine's extension for JAX. A working installation has exactly one."""
        return _own_libraries(self.folder, _EXTENSION)

    def in_system(self, pattern: str) -> list[Path]:
        """The files that match a glob pattern, outside pip's folders for NVIDIA's libraries."""
        folders = [x for x in self.system_folders if not x.is_relative_to(self.nvidia_folder)]
        return [file for folder in folders for file in sorted(folder.glob(pattern))]


def take() -> Inventory:
    distributions = {k: version for k, version in distributions_like(_REPORTED).items() if version}
    folder = package_folder()
    return Inventory(
        distributions,
        folder,
        driver=_driver(),
        records={name: _record(name) for name in distributions},
        build_tools=frozenset(distributions_like(_BUILD_TOOLS)),
        nvidia_folder=_nvidia_folder(),
        system_folders=_system_folders(),
        linked=_linked(_own_libraries(folder, _CORE)[:1] + _own_libraries(folder, _EXTENSION)[:1]),
    )


def _own_libraries(folder: Path | None, prefix: str) -> list[Path]:
    """Looks where TransformerEngine does: in an editable build, a source build and a wheel."""
    places = (folder.parent, folder, folder / "wheel_lib") if folder else ()
    return [file for place in places for file in sorted(place.glob(f"{prefix}*.so"))]


def _driver() -> str | None:
    with contextlib.suppress(OSError):
        if found := re.search(r"\d{3,}(\.\d+)+", Path("/proc/driver/nvidia/version").read_text()):
            return found.group()
    return None


def _record(name: str) -> Record:
    try:
        found = metadata.distribution(name)
        # `found.files` leaves out the files that are gone, which are the interesting ones.
        rows = csv.reader((found.read_text("RECORD") or "").splitlines())
        purelib = re.search(r"Root-Is-Purelib: *(\w+)", found.read_text("WHEEL") or "")
        origin = json.loads(found.read_text("direct_url.json") or "{}")
        source = origin.get("url")
        if vcs := origin.get("vcs_info"):
            source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
        elif source and source.startswith("file:"):
            source = unquote(urlparse(source).path)
        return Record(
            files=frozenset(Path(str(found.locate_file(row[0]))) for row in rows if row),
            installer=(found.read_text("INSTALLER") or "").strip(),
            is_pure_python=purelib[1].lower() == "true" if purelib else None,
            source=source,
            is_editable=bool(origin.get("dir_info", {}).get("editable")),
        )
    except Exception:  # Damaged metadata can raise anything, and the other checks still work.
        return Record()


def _nvidia_folder() -> Path:
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec("nvidia")
        for location in (spec and spec.submodule_search_locations) or ():
            return Path(location)
    return Inventory.nvidia_folder


def _system_folders() -> tuple[Path, ...]:
    roots = [
        *(Path(os.environ[name]) for name in _TOOLKIT_VARIABLES if os.environ.get(name)),
        Path(sys.prefix),
        *sorted(Path("/usr/local").glob("cuda*")),
        *sorted(Path("/opt").glob("rocm*")),
        *sorted(Path(sysconfig.get_path("purelib")).glob("_rocm_sdk*")),
    ]
    folders = [
        *map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))),
        *(root / name for root in roots for name in ("lib64", "lib")),
        *Path("/usr/lib").glob("*-linux-gnu"),
        Path("/usr/lib64"),
        Path("/usr/lib/wsl/lib"),
    ]
    return tuple(dict.fromkeys(filter(os.path.isdir, folders)))


def _linked(files: Iterable[Path]) -> dict[str, Path | None]:
    """Asks ``ldd``, which lists every missing library, whereas an import stops at the first."""
    linked: dict[str, Path | None] = {}
    for file in files:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(["ldd", file], capture_output=True, timeout=30)
            listed = re.findall(r"(\S+) => (?:not found|(.*) \(0x)", os.fsdecode(done.stdout))
            linked |= {name: Path(path) if path else None for name, path in listed}
    return linked
