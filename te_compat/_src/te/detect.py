"""`detect`: which TransformerEngine is installed, and whether it works."""

import contextlib
import functools
import importlib.util
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.version import InvalidVersion, Version

from te_compat._src.te import loading

_DISTRIBUTION = re.compile(r"transformer-engine(-(cu\d+|rocm.*|jax))?")


@dataclass(frozen=True)
class Installation:
    """What `detect` found.

    Attributes:
        status: ``"ok"``, ``"absent"`` or ``"broken"``. The first says that TransformerEngine's JAX
            side imports, and not that a GPU is there.
        version: A ``packaging.version.Version``, with ``.dev`` and ``+local``; None if unknown.
        backend: ``"nvidia"`` or ``"rocm"``; None if absent.
        error: What the import raised, if broken.
        distributions: The name and version of each installed part.
        modelled: Whether it runs over the modelled kernel of `te_compat.testing`.
    """

    status: Literal["ok", "absent", "broken"]
    version: Version | None
    backend: Literal["nvidia", "rocm"] | None
    error: BaseException | None
    distributions: tuple[tuple[str, str], ...]
    modelled: bool = False

    def __str__(self) -> str:
        if self.status == "absent":
            return "no TransformerEngine"
        name = f"TransformerEngine {self.version or 'of unknown version'} ({self.backend})"
        if self.modelled:
            name += " over a modelled kernel"
        if self.error is None:
            return name
        return f"{name}, whose import fails with {type(self.error).__name__}: {self.error}"


@functools.cache
def detect() -> Installation:
    """Import TransformerEngine and say what came of it.

    Never raises and starts no JAX backend. The first answer stands for the process, because a
    second import of a half-imported package would fail for another reason than the first.
    """
    distributions = tuple(distributions_like(_DISTRIBUTION).items())
    folder = package_folder()
    if folder is None and not distributions and sys.modules.get(loading.PACKAGE) is None:
        return Installation("absent", None, None, None, ())
    error = loading.try_import()
    is_rocm = loading.is_rocm_build() if error is None else None
    if is_rocm is None:
        is_rocm = any("rocm" in name + version for name, version in distributions) or (
            # The fork's own file. A later upstream release may add one, so it is the last resort.
            error is not None and folder is not None and (folder / "jax/util.py").is_file()
        )
    return Installation(
        status="ok" if error is None else "broken",
        version=_first_version(loading.reported_version(), *(v for _, v in distributions)),
        backend="rocm" if is_rocm else "nvidia",
        error=error,
        distributions=distributions,
        modelled=loading.is_modelled(),
    )


def distributions_like(pattern: re.Pattern[str]) -> dict[str, str]:
    """The versions of the installed distributions whose normalised name matches, sorted by name."""
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        # Any package's damaged metadata can raise anything, and is no concern of ours.
        with contextlib.suppress(Exception):
            fields = distribution.metadata.json
            name = re.sub(r"[-_.]+", "-", str(fields["name"])).lower()
            if pattern.fullmatch(name):
                found.setdefault(name, str(fields["version"]))
    return dict(sorted(found.items()))


def package_folder() -> Path | None:
    """None also for a bare folder of that name, such as an uninstall leaves."""
    try:
        spec = importlib.util.find_spec(loading.PACKAGE)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def _first_version(*candidates: str | None) -> Version | None:
    for candidate in filter(None, candidates):
        with contextlib.suppress(InvalidVersion):
            return Version(candidate)
    return None
