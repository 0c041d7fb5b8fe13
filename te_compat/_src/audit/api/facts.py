"""What each release's ``transformer_engine.jax`` and ``transformer_engine.common.recipe`` offer.

``python -m matrix.api`` writes the data, facts.json.

A key is a module (``jax.attention``), a name in one (``jax.attention:QKVLayout``), a member of a
class (``jax.attention:QKVLayout.T3HD``) or an environment variable (``$NVTE_FUSED_ATTN``).
"""

import functools
import json
from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

_DATA = json.loads(resources.files(__package__).joinpath("facts.json").read_bytes())
_NAMES: dict[str, dict[str, dict[str, Any] | None]] = _DATA["names"]

VERSIONS: tuple[str, ...] = tuple(_DATA["releases"])
"""The known releases, oldest first. A set of releases is an integer with one bit for each."""
EVERY_RELEASE = (1 << len(VERSIONS)) - 1


class Fact(NamedTuple):
    """What one name is on one release."""

    kind: str
    """module, function, method, class, layer, enum, member, value, variable or alias."""
    of: str = ""
    """The key that an alias stands for."""
    parameters: list[str] | None = None
    """As Python writes them, without annotations or ``self``. None if unknown."""
    bases: list[str] | None = None
    open: bool = False
    """True for a class that inherits members from outside TransformerEngine."""
    all: list[str] | None = None
    default: str = ""
    """Of an environment variable."""
    deprecated: dict[str, str] | None = None
    """The arguments that warn, each with the successor that its warning names, if any. The key
    ``""`` stands for the function or class itself."""
    ignores_unknown_keywords: bool = False
    """True for pydantic's dataclasses, such as the FP8 recipes."""

    def warns_of(self, argument: str = "") -> bool:
        return argument in (self.deprecated or ())


class _State(NamedTuple):
    releases: int
    fact: Fact | None


@functools.lru_cache(maxsize=1 << 14)
def _history(key: str) -> tuple[_State, ...]:
    """Each state of a name, with the releases in that state."""
    changes = {VERSIONS[0]: None} | _NAMES.get(key, {})
    starts = [1 << VERSIONS.index(version) for version in changes]
    ends = [*starts[1:], EVERY_RELEASE + 1]
    return tuple(
        _State(end - start, Fact(**fields) if fields else None)
        for start, end, fields in zip(starts, ends, changes.values(), strict=True)
    )


@functools.lru_cache(maxsize=1 << 16)
def _state(key: str, index: int) -> _State:
    return next(state for state in _history(key) if state.releases >> index & 1)


@functools.lru_cache(maxsize=1 << 14)
def having(key: str) -> int:
    """The releases that have this key."""
    return sum(state.releases for state in _history(key) if state.fact)


def short_name(key: str) -> str:
    if key.startswith("$"):
        return key[1:]
    return key.partition(":")[2].removesuffix(".__call__") or f"transformer_engine.{key}"


@functools.cache
def names_in(owner: str) -> list[str]:
    """Every name that a module or class has had."""
    prefix = owner + ("." if ":" in owner else ":")
    names = (key.removeprefix(prefix) for key in _NAMES if key.startswith(prefix))
    return [name for name in names if "." not in name]


class Release:
    """One release's API.

    `alike` holds the releases that would have given the same answer to every question so far. One
    walk of a file then serves for all of them.
    """

    def __init__(self, index: int) -> None:
        self.index, self.alike, self.questions = index, EVERY_RELEASE, 0

    @classmethod
    def oldest_of(cls, releases: int) -> "Release":
        return cls((releases & -releases).bit_length() - 1)

    @property
    def bit(self) -> int:
        return 1 << self.index

    def is_among(self, releases: int) -> bool:
        self.questions += 1
        answer = bool(releases >> self.index & 1)
        self.alike &= releases if answer else ~releases
        return answer

    def version(self) -> str:
        self.is_among(1 << self.index)
        return VERSIONS[self.index]

    def fact(self, key: str) -> Fact | None:
        state = _state(key, self.index)
        self.is_among(state.releases)
        return state.fact

    def has(self, key: str) -> bool:
        """Unlike `fact`, this leaves releases alike that differ only in the key's details."""
        return self.is_among(having(key))

    def definition(self, key: str) -> str:
        """The key itself, or the one that it is an alias of."""
        fact = self.fact(key)
        return fact.of if fact and fact.kind == "alias" else key

    def earlier_facts(self, key: str) -> list[Fact]:
        """What the key was on earlier releases, the newest first."""
        history = reversed(_history(key))
        return [x.fact for x in history if x.fact and x.releases < self.bit]

    def member(self, key: str, name: str) -> str | None:
        """The key of an attribute of a module or class, inherited ones included."""
        return next((found for found in self.places(key, name) if self.has(found)), None)

    def places(self, key: str, name: str) -> Iterator[str]:
        """The keys that an attribute could have, in the order in which Python looks."""
        if ":" not in key:
            yield f"{key}:{name}"
        yield f"{key}.{name}"
        fact = self.fact(key) if ":" in key else None
        for base in (fact and fact.bases) or ():
            yield from self.places(base, name)

    def exports(self, module: str) -> list[str]:
        """What ``import *`` takes."""
        fact = self.fact(module)
        if fact and fact.all is not None:
            return fact.all
        return [x for x in names_in(module) if x[0] != "_" and self.fact(f"{module}:{x}")]

    def enum_members(self, key: str) -> tuple[str, ...]:
        return tuple(x for x in names_in(key) if self.fact(f"{key}.{x}") == Fact("member"))

    def definitions(self, name: str) -> list[str]:
        """The keys of the functions and classes of this name, in any module."""
        keys = (key for key in _NAMES if key.endswith(f":{name}"))
        return [x for x in keys if (fact := self.fact(x)) and fact.kind not in ("alias", "value")]


@functools.cache
def ever_exported(module: str) -> set[str]:
    """What ``import *`` takes on any release."""
    return {name for index in range(len(VERSIONS)) for name in Release(index).exports(module)}
