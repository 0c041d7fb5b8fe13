"""Changes to functions and classes that leave them the same objects, and can be undone.

So they reach every reference that a program took earlier: an import, a ``partial``, a subclass.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FunctionType
from typing import Any

_ABSENT = object()
_MADE_FROM_FIELDS = "__init__", "__eq__", "__hash__", "__repr__", "__dataclass_fields__"


def _call_through(*args: Any, _te_compat: Callable[..., Any], **kwargs: Any) -> Any:
    """Its code runs among TransformerEngine's globals, so it gets its target as a default."""
    return _te_compat(*args, **kwargs)


class Changes(ExitStack):
    """Closing it undoes them."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def add(self, owner: Any, name: str, value: Any) -> None:
        """Only if this release lacks the name."""
        if not hasattr(owner, name):
            self.set(owner, name, value)

    def redirect(self, function: Any, serve: Callable[[Any], Callable[..., Any]]) -> None:
        """Make `function` run ``serve(a copy of it)``. It keeps showing its own signature."""
        code = function.__code__
        copy = FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        copy.__annotations__ = function.__annotations__
        self.set(function, "te_compat_unpatched", copy)
        self.set(function, "__wrapped__", copy)
        for name, value in {
            "__kwdefaults__": {"_te_compat": serve(copy)},
            "__code__": _call_through.__code__.replace(co_freevars=code.co_freevars),
        }.items():
            self.callback(setattr, function, name, getattr(function, name))
            setattr(function, name, value)

    def set_defaults(self, layer: Any, defaults: dict[str, Any]) -> None:
        """Give a flax layer and its subclasses these fields, but for those that they declare."""
        for cls, own in list(_with_subclasses(layer, defaults)):
            annotations = dict.fromkeys(own, Any)
            # Flax makes a dataclass of it, whose methods work for `cls` as well.
            twin = type(
                cls.__name__, (cls,), {"__annotations__": annotations, "_is_twin": 1, **own}
            )
            for name in *_MADE_FROM_FIELDS, *own:
                self.set(cls, name, getattr(twin, name))


def defaults_of(layer: Any) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(layer)}


def _with_subclasses(cls: Any, defaults: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    if defaults and "_is_twin" not in vars(cls):
        yield cls, defaults
        for subclass in cls.__subclasses__():
            declared = subclass.__annotations__
            yield from _with_subclasses(
                subclass, {name: x for name, x in defaults.items() if name not in declared}
            )
