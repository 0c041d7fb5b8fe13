"""What a rule is."""

from collections.abc import Iterator
from typing import ClassVar, Literal, NamedTuple

from te_compat._src.audit.api import facts
from te_compat._src.audit.interpreter.trace import Binding, Hooks

Severity = Literal["silent", "raises", "deprecated"]
SEVERITIES: tuple[Severity, ...] = ("silent", "raises", "deprecated")


class Case(NamedTuple):
    """One finding, before it is put into words."""

    key: str
    subjects: list[str]
    release: facts.Release
    """The first on which it occurs."""
    before: list[str]
    after: list[str]
    """For a silent change, what each subject was and what it becomes."""

    @property
    def name(self) -> str:
        return facts.short_name(self.key)

    @property
    def listed(self) -> str:
        return ", ".join(self.subjects)


class Change(NamedTuple):
    """How a call that runs on two releases differs between them."""

    subject: str
    before: str
    after: str
    doubt: str = ""


class Rule(Hooks):
    """One kind of finding.

    A rule notices its cases through the hooks of a walk, or by comparing how a call binds on two
    releases. For missing names and calls that do not fit, the interpreter does the noticing.
    """

    id: ClassVar[str]
    """Users write it in comments and options, so it never changes."""
    severity: ClassVar[Severity]

    def compare(self, old: Binding, new: Binding) -> Iterator[Change]:
        """`old` is from the release that the call was written for, and `new` from a later one."""
        return iter(())

    def message(self, case: Case) -> str:
        """What is wrong, to follow "On these releases, "."""
        raise NotImplementedError

    def suggestion(self, case: Case) -> str:
        """What the user should do, in whole sentences."""
        raise NotImplementedError
