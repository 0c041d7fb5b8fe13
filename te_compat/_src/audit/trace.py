"""What one walk of a file on one release has seen, and the context that decides what counts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from te_compat._src.audit.api import Release
from te_compat._src.audit.scope import Changes, Scope, Stop
from te_compat._src.audit.source import Site
from te_compat._src.audit.values import FAILED, Partial, Value

UNCHECKED = "unchecked"
_PARENTS = {"ModuleNotFoundError": "ImportError", "KeyError": "LookupError"}


class Note(NamedTuple):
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
    """How many arguments were."""
    defaults: dict[str, str]
    """Those that the call relies on."""
    doubt: str


@dataclass
class Trace:
    releases: int = 0
    """Those on which the walk goes the same way."""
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
class Catcher:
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


class Recorder:
    def __init__(self, release: Release, scope: Scope) -> None:
        self.release, self.scope, self.trace = release, scope, Trace()
        self._module = scope.module
        self.catchers: list[Catcher] = []
        self.doubt = ""
        self.is_guarded = False
        """Inside a ``with`` that sets the mesh resource, or is reported for erasing it."""
        self.guards = self.uses = 0
        self.partials: dict[Site, Partial | None] = {}
        """Partial calls into TransformerEngine; None once the rest of the call has been seen."""

    @property
    def is_at_home(self) -> bool:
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
        if self.is_at_home:
            self.trace.notes.add(Note(site, rule, key, subject, doubt or self.doubt))

    def unchecked(self, site: Site, key: str, reason: str) -> None:
        for catcher in self.catchers:
            catcher.is_possible = True
        self.passes(site)
        self.note(site, UNCHECKED, key, reason)

    def passes(self, site: Site) -> None:
        self.uses += 1
        if self.is_at_home:
            self.trace.passed.add(site)

    def is_blocked(self, site: Site) -> Value:
        """This cannot run, for a reason that is reported elsewhere."""
        if self.is_at_home:
            self.trace.failed.add(site)
        return FAILED

    def catcher_of(self, exception: str) -> Catcher | None:
        return next((x for x in reversed(self.catchers) if x.catches(exception)), None)

    def raises(self, exception: str, *notes: Note) -> Value:
        """Leave for the handler, if there is one. Otherwise report, and go on to find more."""
        self.uses += 1
        self.is_blocked(notes[0].site)
        if catcher := self.catcher_of(exception):
            variables = catcher.scope.changes_since(catcher.depth)
            is_remote = catcher.scope.function is not self.scope.function
            for note in notes:
                shown = note if self.is_at_home else note._replace(rule="")
                catcher.caught.append((shown._replace(doubt=self.doubt), variables, is_remote))
            raise Stop
        for note in notes:
            self.note(*note)
        return FAILED
