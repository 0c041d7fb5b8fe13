"""Reading the releases or folders, the GPU and the cuDNN that a user asks for."""

import contextlib
import os
import re

from packaging.version import Version

from te_compat._src.testing import folders
from te_compat._src.testing.releases import BY_VERSION, matching, parse
from te_compat.errors import ArgumentError, ArgumentTypeError

RELEASES: tuple[str, ...] = tuple(BY_VERSION)
"""The version of every known release of TransformerEngine as a string, oldest first."""

ROCM_GPU = "gfx942"
_GPUS = ("sm80", "sm86", "sm89", "sm90", "sm100", "sm103", "sm110", "sm120", "sm121", ROCM_GPU)
_CARDS = {"a100": "sm80", "h100": "sm90", "h200": "sm90", "b200": "sm100"}

Source = str | folders.Folder
"""The version of a release to fetch, or a folder of the user's."""


def source(given: str | Version | os.PathLike[str]) -> Source:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _is_path(given)):
        return folders.read(given)
    return release(given)


def sources(texts: list[str]) -> list[Source]:
    """What some lists with commas name: the releases, oldest first, and then the folders."""
    items = [x for text in texts for x in ([text] if os.path.isdir(text) else text.split(","))]
    found = dict.fromkeys(folders.read(item.strip()) for item in items if _is_path(item))
    others = ",".join(item for item in items if item and not _is_path(item))
    return [*(releases(others) if others or not found else ()), *found]


def _is_path(text: str) -> bool:
    """A name such as ``2.13`` is a release even beside such a folder, which is ``./2.13``."""
    if os.sep in text or text in (os.curdir, os.pardir, "~"):
        return True
    with contextlib.suppress(ArgumentError):
        releases(text)
        return False
    return os.path.exists(text)


def nearest(version: str) -> str:
    """The last release up to `version`. For a development build, that is the one before it."""
    return [known for known in RELEASES if Version(known) <= Version(version)][-1]


def release(text: str | Version) -> str:
    """The one release that `text` names. ``2.14`` means its last patch, 2.14.1."""
    return _matching(text)[-1]


def releases(text: str) -> list[str]:
    """The releases in a list such as ``2.1,2.10-2.13,2.19-``, oldest first, or ``all``."""
    chosen: set[str] = set()
    for item in filter(None, map(str.strip, text.split(","))):
        ends = re.split(r"\s*(?:-|\.\.|\N{EN DASH})\s*", item)
        if item.lower() == "all":
            chosen.update(RELEASES)
        elif len(ends) == 2:
            chosen.update(_between(*ends))
        else:
            chosen.add(release(item))
    if not chosen:
        raise ArgumentError("no release was named. Write 2.13, 2.10-2.13, 2.11,2.14 or all")
    return sorted(chosen, key=RELEASES.index)


def _between(first: str, last: str) -> tuple[str, ...]:
    start = RELEASES.index(_matching(first)[0]) if first else 0
    end = RELEASES.index(_matching(last)[-1] if last else RELEASES[-1])
    if start > end:
        raise ArgumentError(f"{first} is newer than {last}. Write the range as {last}-{first}")
    return RELEASES[start : end + 1]


def _matching(given: str | Version) -> list[str]:
    text = _text("the release", given, "2.10")
    if text == "latest":
        return [RELEASES[-1]]
    version = parse(text, alternative="the path of a checkout")
    if version.is_prerelease or version.local:
        raise ArgumentError(
            f"{text} is a development or source build, which cannot be fetched. "
            f"Name its folder instead, or a release such as {version.base_version}"
        )
    return matching(version)


def gpu(given: str) -> str:
    """The architecture that `given` names, such as ``sm90`` for ``SM_90`` or ``H100``."""
    text = _text("gpu", given, "sm90").replace("_", "")
    name = _CARDS.get(text, text)
    if name not in _GPUS:
        names = ", ".join([*_GPUS, *map(str.upper, _CARDS)])
        raise ArgumentError(f"{given!r} is not a GPU that can be modelled. Choose from {names}")
    return name


def cudnn(given: str) -> str:
    """The version with three numbers. A fourth, as in the versions of cuDNN's wheels, is cut."""
    match = re.fullmatch(r"v?(\d+)\.(\d\d?)(?:\.(\d\d?)(?:\.\d+)?)?", _text("cudnn", given, "9.20"))
    if not match:
        raise ArgumentError(f"{given!r} is not a version of cuDNN. Write one such as 9.19")
    return ".".join(str(int(number or 0)) for number in match.groups())


def _text(what: str, given: object, example: str) -> str:
    # A float is refused because it cannot tell 2.10 from 2.1.
    if not isinstance(given, str | Version):
        raise ArgumentTypeError(f'{what} must be a string, such as "{example}", not {given!r}')
    return str(given).strip().lower()
