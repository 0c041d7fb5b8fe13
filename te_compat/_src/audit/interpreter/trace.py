"""Recording what one walk of a file sees on one release."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from te_compat._src.audit.api.facts import Release
from te_compat._src.audit.files.source import Site
from te_compat._src.audit.interpreter.scope import Changes, Scope, Stop
from te_compat._src.audit.interpreter.values import FAILED, Guard, Partial, Value

UNCHECKED = "unchecked"
_PARENTS = {"ModuleNotFoundError": "ImportError", "KeyError": "LookupError"}


class Note(NamedTuple):
    """Something that a rule has noticed on one release. It may become a finding."""

    site: Site
    rule: str
    key: str
    """What is imported or called."""
    subject: str = ""
    """The argument or attribute at stake; for an unchecked use, the reason."""
    doubt: str = ""
    """Why this may not matter, which makes it unchecked rather than a finding."""


class Binding(NamedTuple):
    """How a call's arguments met the signature."""

    key: str
    positions: tuple[str, ...]
    """All the parameters that can be passed by position."""
    by_position: int
    """How many arguments were passed by position."""
    defaults: dict[str, str]
    """The defaults that the call relies on, as Python text."""
    doubt: str


@dataclass
class Trace:
    releases: int = 0
    """The releases on which the walk goes the same way."""
    passed: set[Site] = field(default_factory=set)
    failed: set[Site] = field(default_factory=set)
    notes: set[Note] = field(default_factory=set)
    bindings: dict[tuple[Site, str], Binding] = field(default_factory=dict)
    exports: dict[str, Value] = field(default_factory=dict)
    variables: set[str] = field(default_factory=set)
    """The environment variables that the file sets."""
    sets_guard: bool = False
    imports: bool = True
    """False if an import that the module cannot do without fails."""
    refuses: bool = False
    """The file's own version check raises."""


@dataclass
class Handler:
    """An ``except`` clause whose ``try`` is being walked."""

    names: frozenset[str]
    scope: Scope
    depth: int
    caught: list[tuple[Note, Changes, bool]] = field(default_factory=list)
    """Each failure, the variables at that moment, and whether it came from another function."""
    is_possible: bool = False
    """Something that the audit could not judge may have raised."""

    def catches(self, exception: str) -> bool:
        return not self.names.isdisjoint({exception, _PARENTS.get(exception), "Exception"})


ANY_ARGUMENT = "*"


class BoundCall(NamedTuple):
    """A call into TransformerEngine, with its arguments matched to the parameters."""

    site: Site
    key: str
    given: dict[str, Value]
    has_hidden_arguments: bool
    enabled: frozenset[str]
    """The parameters that may have a true value, with `ANY_ARGUMENT` if some are hidden. For a
    layer's method, this includes the layer's fields."""

    def may_set(self, *names: str) -> bool:
        return not self.enabled.isdisjoint({*names, ANY_ARGUMENT})


class Hooks:
    """The points of a walk at which a rule can look. Each does nothing by default."""

    def on_call(self, run: "Recorder", call: BoundCall) -> None:
        """A call that fits its signature."""

    def refusal(
        self, run: "Recorder", call: BoundCall, faults: list[Note]
    ) -> tuple[str, list[Note]] | None:
        """The exception that a call raises and why, where its signature does not tell."""
        return None

    def implicit_defaults(self, run: "Recorder", call: BoundCall) -> dict[str, str]:
        """Defaults that a call relies on, beside those of its signature."""
        return {}

    def on_variable(self, run: "Recorder", site: Site, key: str) -> None:
        """The code sets an environment variable that some release reads."""

    def on_unguarded_block(self, run: "Recorder", guard: Guard) -> None:
        """A ``with`` block has erased the mesh resource, and nothing inside has set another."""


class Recorder:
    """The state of one walk: its trace, and the context that decides how a failure counts."""

    def __init__(self, release: Release, scope: Scope, hooks: Sequence[Hooks]) -> None:
        self.release, self.scope, self.hooks, self.trace = release, scope, hooks, Trace()
        self._module = scope.module
        self.handlers: list[Handler] = []
        self.doubt = ""
        """Why the code that is being walked may not run on this release, if so."""
        self.is_guarded = False
        """Inside a ``with`` that sets the mesh resource, or is reported for erasing it."""
        self.guards = self.uses = 0
        self.partials: dict[Site, Partial | None] = {}
        """Partial calls into TransformerEngine; None once the rest of the call has been seen."""

    @property
    def is_in_own_file(self) -> bool:
        """A function of another file is followed for its result, but reported on in that file."""
        return self.scope.module is self._module

    @contextlib.contextmanager
    def setting(self, **attributes: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        try:
            yield
        finally:
            vars(self).update(before)

    def note(self, site: Site, rule: str, key: str, subject: str = "", doubt: str = "") -> None:
        if self.is_in_own_file:
            self.trace.notes.add(Note(site, rule, key, subject, doubt or self.doubt))

    def unchecked(self, site: Site, key: str, reason: str) -> None:
        for handler in self.handlers:
            handler.is_possible = True
        self.passes(site)
        self.note(site, UNCHECKED, key, reason)

    def passes(self, site: Site) -> None:
        self.uses += 1
        if self.is_in_own_file:
            self.trace.passed.add(site)

    def is_blocked(self, site: Site) -> Value:
        """This cannot run, for a reason that is reported elsewhere."""
        if self.is_in_own_file:
            self.trace.failed.add(site)
        return FAILED

    def handler_for(self, exception: str) -> Handler | None:
        return next((x for x in reversed(self.handlers) if x.catches(exception)), None)

    def raises(self, exception: str, *notes: Note) -> Value:
        """Jump to the handler, if there is one. Otherwise report, and go on to find more."""
        self.uses += 1
        self.is_blocked(notes[0].site)
        if handler := self.handler_for(exception):
            variables = handler.scope.changes_since(handler.depth)
            is_remote = handler.scope.function is not self.scope.function
            for note in notes:
                shown = note if self.is_in_own_file else note._replace(rule="")
                handler.caught.append((shown._replace(doubt=self.doubt), variables, is_remote))
            raise Stop
        for note in notes:
            self.note(*note)
        return FAILED
