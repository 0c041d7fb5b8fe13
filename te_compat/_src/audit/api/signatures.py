"""Whether a call fits a signature."""

import functools
from typing import NamedTuple

from te_compat._src.audit.api import successors
from te_compat._src.audit.api.facts import VERSIONS, Fact, Release


class Signature(NamedTuple):
    positions: tuple[str, ...]
    """The parameters that can be passed by position."""
    defaults: dict[str, str | None]
    """Every named parameter, with its default as Python text; None if it is required."""
    takes_any_position: bool
    takes_any_keyword: bool

    @property
    def required(self) -> list[str]:
        return [name for name, default in self.defaults.items() if default is None]


class Shape(NamedTuple):
    """A call, without its values."""

    by_position: int
    keywords: tuple[str, ...]
    has_hidden_arguments: bool = False
    declared: frozenset[str] = frozenset()
    """The fields that a subclass of the user's adds, or gives defaults of its own."""


class Mismatch(NamedTuple):
    rule: str
    argument: str


def of(fact: Fact | None) -> Signature:
    fact = fact or Fact("")
    return _parse(tuple(fact.parameters or ()), fact.ignores_unknown_keywords)


@functools.cache
def _parse(parameters: tuple[str, ...], takes_any_keyword: bool) -> Signature:
    star = next((at for at, x in enumerate(parameters) if x[0] == "*"), len(parameters))
    split = [x.partition("=") for x in parameters if x[0] != "*"]
    defaults = {name: default or None for name, _, default in split}
    takes_any_keyword |= "**kwargs" in parameters
    return Signature(tuple(defaults)[:star], defaults, "*args" in parameters, takes_any_keyword)


def faults(key: str, signature: Signature, shape: Shape) -> list[Mismatch]:
    """Why Python would refuse the call."""
    by_position = signature.positions[: shape.by_position]
    unknown = [name for name in shape.keywords if name not in signature.defaults]
    found = [Mismatch("repeated-argument", name) for name in shape.keywords if name in by_position]
    if not signature.takes_any_keyword:
        found += [Mismatch("unknown-argument", name) for name in unknown]
    most = len(signature.positions) + len(shape.declared)
    if shape.by_position > most and not signature.takes_any_position:
        found.append(Mismatch("extra-positional", str(len(signature.positions))))
    if not shape.has_hidden_arguments:
        # An argument under its other name is one fault, not two.
        renamed = (x for name in unknown for x in successors.other_names(key, name))
        covered = {*by_position, *shape.keywords, *shape.declared, *renamed}
        found += [Mismatch("missing-argument", x) for x in signature.required if x not in covered]
    return found


def causes(release: Release, key: str, shape: Shape) -> list[Mismatch]:
    """The faults of a call, blamed on what changed since a release that it fitted.

    If a required parameter is inserted amid the call's positions, Python blames the last ones.
    """
    signature = of(release.fact(key))
    found = faults(key, signature, shape)
    for earlier in map(of, release.earlier_facts(key)) if found else ():
        if not faults(key, earlier, shape):
            if new := inserted(key, earlier, signature, shape):
                unknown = [fault for fault in found if fault.rule == "unknown-argument"]
                return [*unknown, *(Mismatch("missing-argument", name) for name in new)]
            break
    return found


def inserted(key: str, old: Signature, new: Signature, shape: Shape) -> list[str]:
    """The new required parameters, if one of them takes a position that the call fills."""
    known = {*old.defaults, *(x for y in old.defaults for x in successors.other_names(key, y))}
    added = [name for name in new.required if name not in known]
    return [] if set(added).isdisjoint(new.positions[: shape.by_position]) else added


def releases_taking(key: str, parameter: str) -> int:
    every = map(Release, range(len(VERSIONS)))
    return sum(x.bit for x in every if parameter in of(x.fact(key)).defaults)
