"""The result of an audit."""

from dataclasses import dataclass, field

from te_compat._src.audit.files.source import Place
from te_compat._src.audit.rules.base import Severity


@dataclass(frozen=True)
class Finding:
    place: Place
    rule: str
    severity: Severity
    message: str
    suggestion: str
    works_on: list[str]
    """The releases on which the line runs, and this finding does not apply."""
    first_broken: str


@dataclass
class Report:
    start: str | None
    end: str
    files: int = 0
    files_using_te: int = 0
    runs_on: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[tuple[Place, str]] = field(default_factory=list)
    errors: list[tuple[str, str]] = field(default_factory=list)
    """A path that could not be checked, and why."""

    @property
    def exit_status(self) -> int:
        return 2 if self.errors else 1 if self.findings else 0
