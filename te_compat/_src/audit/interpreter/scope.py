"""The variables of a module, class or function, and how branches part and meet again."""

from collections.abc import Callable, Iterable

from te_compat._src.audit.interpreter.values import (
    UNKNOWN,
    Constant,
    Function,
    Value,
    escaped,
    is_none,
    join,
)

Changes = dict[str, Value]


class Stop(Exception):
    """This path ends here, by ``return``, ``raise`` or the like."""


class Scope:
    def __init__(
        self,
        parent: "Scope | None" = None,
        *,
        module: object = None,
        function: Function | None = None,
        is_class: bool = False,
    ) -> None:
        self.parent, self.is_class = parent, is_class
        self.module: object = parent.module if parent else module
        """Stands for the file that the code is in."""
        self.function: Function | None = function or (parent.function if parent else None)
        self.layers: list[Changes] = [{}]
        """What each open branch has assigned, outermost first."""
        self.outer_names: set[str] = set()
        """The names declared ``global`` or ``nonlocal``."""

    def local(self, name: str) -> Value | None:
        for layer in reversed(self.layers):
            if name in layer:
                return layer[name]
        return None

    def get(self, name: str) -> Value | None:
        value = self.local(name)
        if value is not None or self.parent is None:
            return value
        value = self.parent.get(name)
        # By the time an inner function runs, a placeholder or a dictionary may have been filled.
        return UNKNOWN if is_none(value) else value and escaped(value)

    def set(self, name: str, value: Value) -> None:
        self.layers[-1][name] = value
        if name in self.outer_names and (owner := self.parent):
            while owner.parent and owner.local(name) is None:
                owner = owner.parent
            owner.layers[-1][name] = join(filter(None, [owner.local(name), value]))

    def update(self, names: Iterable[str], change: Callable[[Constant], Value]) -> None:
        """Change those of these names that hold a constant which is the same on every release."""
        for name in names:
            if isinstance(value := self.local(name), Constant) and not value.depends_on_release:
                self.layers[-1][name] = change(value)

    def closure(self) -> "Scope":
        """What a function defined here sees, even after the open branches have ended."""
        if self.is_class and self.parent:
            return self.parent.closure()
        if len(self.layers) == 1:
            return self
        branches = Scope(self)
        branches.layers = self.layers[1:]
        return branches

    def changes_since(self, depth: int) -> Changes:
        return {name: value for layer in self.layers[depth:] for name, value in layer.items()}

    def branch(self, walk: Callable[[], object], start: Changes | None = None) -> Changes | None:
        """Run `walk` and return its assignments without applying them. None if its path ends."""
        self.layers.append(changes := dict(start or {}))
        try:
            walk()
        except Stop:
            return None
        finally:
            self.layers.pop()
        return changes

    def meet(self, branches: Iterable[Changes | None]) -> None:
        """Go on from any of these branches, or stop if all have ended."""
        alive = [changes for changes in branches if changes is not None]
        if not alive:
            raise Stop
        for name in {name for changes in alive for name in changes}:
            before = self.local(name)
            self.layers[-1][name] = join(filter(None, (x.get(name, before) for x in alive)))
