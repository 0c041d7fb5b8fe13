"""The release of TransformerEngine that a project pins, or that is installed."""

import contextlib
import importlib.metadata
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from te_compat._src.audit.files import discovery, source
from te_compat._src.audit.files.parsing import UnreadableError
from te_compat.errors import ArgumentError

_DISTRIBUTIONS = "transformer_engine", "transformer_engine_jax"
_MARKS_PROJECT = "pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", ".git"
_LOCK_FILE = re.compile(r"(uv|poetry|pdm)\.lock|pylock\.(.*\.)?toml")
_MAY_PIN = re.compile(
    r".*(requirements|constraints|dockerfile).*|.*\.(txt|in|sh)|environment.*\.ya?ml"
    r"|pyproject\.toml|pixi\.toml|setup\.(py|cfg)|Pipfile",
    re.IGNORECASE,
)
_NAME = r"(?<![\w-])transformer[-_.]engine(?:[-_](?:jax|cu\d+))?"
_VERSION = r"v?(\d+\.\d+(?:\.\d+)?(?:\.(?:post|dev)\d+)?)"
_LOCKED = re.compile(rf'name = "{_NAME}"\s+version = "{_VERSION}')
_PINNED = re.compile(
    # pip and conda; Poetry and Pipfile; a release's tag or branch.
    rf"{_NAME}(?:\[[^]]*\])?[ (]*(?:={{1,3}} *|~= *(?=\d+\.\d+\.)"
    rf"|= *(?:{{.*version *= *)?[\"'](?:==)?){_VERSION}"
    rf"|TransformerEngine(?:\.git)?@(?:release_)?{_VERSION}",
    re.IGNORECASE,
)
_OTHERWISE = "Name the release that you use, as in --from 2.12"


def installed() -> str:
    """Read from the metadata, so that nothing is imported."""
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    raise ArgumentError(f"TransformerEngine is not installed beside te-compat. {_OTHERWISE}")


def pinned(folders: Sequence[Path], exclusions: Sequence[discovery.Exclusion]) -> str:
    """`folders` lead upwards from the audited paths. A lock file outranks all other pins."""
    projects = (x for x in folders if any((x / name).exists() for name in _MARKS_PROJECT))
    root = next(projects, folders[0])
    files = list(discovery.files_below(root, exclusions))
    locks = [x for x in files if x.parent == root and _LOCK_FILE.fullmatch(x.name)]
    found = dict(_pins(locks, _LOCKED)) or dict(
        _pins([x for x in files if _MAY_PIN.fullmatch(x.name)], _PINNED)
    )
    if not found:
        raise ArgumentError(
            f"no lock file or list of requirements in {root} pins one release of "
            f"transformer-engine; a range such as >=2.9 does not say which is in use. {_OTHERWISE}"
        )
    if len({tuple(version.split(".")[:2]) for version in found}) > 1:
        listed = ", ".join(f"{version} in {path}" for version, path in found.items())
        raise ArgumentError(f"the project pins several releases: {listed}. {_OTHERWISE}")
    return min(found)


def _pins(files: list[Path], pattern: re.Pattern[str]) -> Iterator[tuple[str, Path]]:
    for path in files:
        with contextlib.suppress(UnreadableError):
            text = source.read_bytes(path).decode(errors="replace")
            for match in pattern.finditer(re.sub(r"(?m)(^|\s)#.*", "", text)):
                yield match[match.lastindex or 0], path
