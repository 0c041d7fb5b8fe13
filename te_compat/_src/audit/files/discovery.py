"""Which files to audit: Python and notebooks, outside environments and what git ignores."""

import os
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

_CODE = (".py", ".ipynb")
_LAUNCHERS = (".sh", ".bash", ".sbatch", ".slurm", ".sub", ".env", ".yml", ".yaml", ".toml")
_NEVER = {".git", ".hg", ".ipynb_checkpoints", "__pycache__", "node_modules"}
_INSTALLED = {"site-packages", "dist-packages"}
_IN_ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}


@dataclass
class Listing:
    code: list[Path] = field(default_factory=list)
    launchers: list[Path] = field(default_factory=list)
    """Scripts and settings that may set environment variables."""
    errors: list[tuple[Path, str]] = field(default_factory=list)


def discover(paths: Iterable[str]) -> Listing:
    """A path that is named is always taken, whatever its suffix and whatever git says of it."""
    listing = Listing()
    for path in map(Path, paths):
        if os.path.isdir(path):
            before = len(listing.code)
            _walk(path, listing)
            if len(listing.code) == before:
                listing.errors.append((path, "holds no Python file or notebook to audit"))
        else:
            (listing.launchers if _is_launcher(path.name) else listing.code).append(path)
    first_names: dict[str, Path] = {}
    for path in listing.code:
        first_names.setdefault(os.path.realpath(path), path)
    listing.code = list(first_names.values())
    return listing


def _is_launcher(name: str) -> bool:
    return name.endswith(_LAUNCHERS) or ("dockerfile" in name.lower() and not name.endswith(_CODE))


def _walk(root: Path, listing: Listing) -> None:
    def refused(error: OSError) -> None:
        listing.errors.append((Path(error.filename), f"cannot be listed: {error.strerror}"))

    ignored: set[Path] = set()
    for name, folders, files in os.walk(root, onerror=refused):
        folder, entries = Path(name), {*folders, *files}
        if folder != root and entries & _IN_ENVIRONMENTS:
            folders.clear()
            continue
        if folder == root or ".git" in entries:
            ignored |= _ignored(folder)
        wanted = set(folders) - _NEVER - _INSTALLED
        folders[:] = sorted(x for x in wanted if folder / x not in ignored)
        for file in sorted(files):
            is_code = file.lower().endswith(_CODE)
            # "._" files are macOS's metadata, and ".#" ones are Emacs's locks.
            if (is_code or _is_launcher(file)) and not file.startswith(("._", ".#")):
                path = folder / file
                if path not in ignored:
                    (listing.code if is_code else listing.launchers).append(path)


def _ignored(folder: Path) -> set[Path]:
    query = "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
    names = _git(folder, *query)
    if names is None and (folder / ".gitignore").exists():
        # Not a checkout, or one that git does not trust: read .gitignore with an empty repository.
        with tempfile.TemporaryDirectory() as empty:
            _git(folder, "init", "--bare", "--template=", empty)
            names = _git(folder, f"--git-dir={empty}", "--work-tree=.", *query)
    return {folder / os.fsdecode(name) for name in (names or b"").split(b"\0") if name}


def _git(folder: Path, *arguments: str) -> bytes | None:
    # A commit hook sets these variables for its own repository, which may be another one.
    # core.fsmonitor is turned off because it would run a command that the audited tree chooses.
    local = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"
    environment = {name: value for name, value in os.environ.items() if name not in local}
    command = "git", "-C", os.fspath(folder), "-c", "core.fsmonitor=false", *arguments
    try:
        return subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
