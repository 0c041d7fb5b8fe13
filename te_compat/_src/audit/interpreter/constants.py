"""Working out version checks. Only the pure operations listed here are ever carried out."""

import ast
import contextlib
import operator
from collections.abc import Callable
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from te_compat._src.audit.interpreter.values import (
    FAILED,
    Attribute,
    Constant,
    Instance,
    Symbol,
    Value,
    depends_on_release,
    derived,
    is_none,
)

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "packaging.version.Version": Version,
    "packaging.version.parse": Version,
    "pkg_resources.parse_version": Version,
    "packaging.specifiers.SpecifierSet": SpecifierSet,
    **{f"builtins.{x.__name__}": x for x in (int, float, str, bool, tuple, list, set, len)},
    **{f"builtins.{x.__name__}": x for x in (any, all)},
}
_FIELDS = {"major", "minor", "micro", "release", "base_version", "public", "is_devrelease"}
_METHODS = {"split", "rsplit", "partition", "startswith", "endswith", "isdigit", "contains"}
_HELD_AS_ITSELF = {"parameters", "version"}
"""Attributes that change nothing: a signature is already held as the names of its parameters,
and a distribution as its version."""


def compute(function: Callable[..., Any], *arguments: Value) -> Value:
    constants = [x for x in arguments if isinstance(x, Constant)]
    if len(constants) == len(arguments):
        with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError, OverflowError):
            return Constant(
                function(*(x.value for x in constants)), any(map(depends_on_release, constants))
            )
    return derived(*arguments)


def compare(left: Value, comparison: ast.cmpop, right: Value) -> Value:
    if isinstance(comparison, ast.Is | ast.IsNot) and is_none(right) and isinstance(left, Symbol):
        return Constant(isinstance(comparison, ast.IsNot), depends_on_release=True)
    if isinstance(left, Instance) or isinstance(right, Instance) or FAILED in (left, right):
        return derived()
    return compute(_COMPARISONS[type(comparison)], left, right)


def attribute(owner: Constant, name: str) -> Value:
    if name in _HELD_AS_ITSELF and owner.depends_on_release:
        return owner
    if name in ("status", "backend"):  # Fields of `detect()` that do not tell the release.
        return derived()
    if name in _FIELDS:
        return compute(operator.attrgetter(name), owner)
    return Attribute(owner, name)


def call_method(method: Attribute, arguments: tuple[Value, ...]) -> Value:
    if method.name == "keys":
        return method.owner
    if method.name not in _METHODS:
        return derived(method.owner, *arguments)
    return compute(lambda x, *rest: getattr(x, method.name)(*rest), method.owner, *arguments)


def verdict(value: Value) -> bool | None:
    """The truth of a condition, if the release alone decides it."""
    if isinstance(value, Symbol):
        return True
    return bool(value.value) if isinstance(value, Constant) and value.depends_on_release else None
