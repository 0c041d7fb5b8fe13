"""Finding TransformerEngine's Python, and its version, in a folder that the user names."""

import os
import shlex
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from te_compat._src.testing.releases import RELEASES
from te_compat.errors import ArgumentError

_PACKAGE = "transformer_engine"
_VERSION_FILE = "build_tools/VERSION.txt"
_CHOICES = f"a checkout of TransformerEngine, an unpacked wheel, or a folder that holds {_PACKAGE}"


class Folder(NamedTuple):
    path: str
    """The absolute path of the folder that holds the package."""
    version: str

    def __str__(self) -> str:
        return self.path


def read(given: str | os.PathLike[str]) -> Folder:
    """`given` is the package's own folder, or the one that holds it."""
    path = Path(os.path.expanduser(given)).resolve()
    try:
        root = _root(path)
        return Folder(str(root), _version(root))
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}. Name {_CHOICES}") from error


def _root(path: Path) -> Path:
    if path.is_file() and path.suffix == ".whl":
        unpack = shlex.join(["python", "-m", "zipfile", "-e", str(path), "unpacked"])
        raise ArgumentError(f"{path} is not a folder. Run `{unpack}`, and name ./unpacked")
    if not path.is_dir():
        raise ArgumentError(f"{path} is not a folder. Name {_CHOICES}")
    for root in path, *[path.parent] * (path.name == _PACKAGE):
        if (root / _PACKAGE / "jax" / "__init__.py").is_file():
            return root
    raise ArgumentError(f"{path} has no {_PACKAGE}/jax/__init__.py. Name {_CHOICES}")


def _version(root: Path) -> str:
    """A checkout may hold the metadata of an earlier build, so its own file comes first."""
    file = root / _VERSION_FILE
    if file.is_file():
        texts = set(file.read_text("utf-8-sig", errors="replace").split()[:1])
    else:
        found = metadata.distributions(name=_PACKAGE, path=[str(root)])
        texts = {str(distribution.metadata.json.get("version")) for distribution in found}
    try:
        (version,) = map(Version, texts)
    except ValueError:
        raise ArgumentError(
            f"the version of the TransformerEngine in {root} is not clear: found "
            f"{' and '.join(sorted(texts)) or 'none'}. Write it, such as 2.13.0, to {file}"
        ) from None
    if version < Version(RELEASES[0].version):
        raise ArgumentError(
            f"{root} holds TransformerEngine {version}. Check out {RELEASES[0].version} or later"
        )
    return str(version)
