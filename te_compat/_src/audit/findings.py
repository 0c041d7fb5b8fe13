"""From the walks of one file on all releases to its findings."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from te_compat._src.audit.api import facts, releases
from te_compat._src.audit.files.source import Site, Source
from te_compat._src.audit.interpreter.trace import UNCHECKED, Binding, Note, Trace
from te_compat._src.audit.report.result import Finding, Report
from te_compat._src.audit.rules import RULES
from te_compat._src.audit.rules.base import Case, Change

_ELSEWHERE = "the rest of its package was not audited"
_JUDGED_ACROSS_FILES = ("missing-guard", "fused-default")


@dataclass(frozen=True)
class Upgrade:
    """What the user asked, and what holds for all the audited files together."""

    start: int | None
    """The release of ``--from``."""
    end: int
    guarded: int
    """The releases on which some file sets a guard."""
    variables: frozenset[str]


class _Occurrence(NamedTuple):
    note: Note
    releases: int
    before: str = ""
    after: str = ""


class FileVerdict:
    def __init__(
        self, source: Source, traces: list[Trace], upgrade: Upgrade, is_whole: bool
    ) -> None:
        """`is_whole` is false if the file's package has files outside the audit."""
        self._source, self._traces, self._upgrade = source, traces, upgrade
        self._is_whole = is_whole
        self._passed: defaultdict[Site, int] = defaultdict(int)
        self._failed: defaultdict[Site, int] = defaultdict(int)
        self._failed_lines: defaultdict[int, int] = defaultdict(int)
        self._notes: defaultdict[Note, int] = defaultdict(int)
        for trace in traces:
            for site in trace.passed:
                self._passed[site] |= trace.releases
            for site in trace.failed:
                self._failed[site] |= trace.releases
                self._failed_lines[site.line] |= trace.releases
            for note in trace.notes:
                guarded = upgrade.guarded if note.rule == "missing-guard" else 0
                self._notes[self._with_doubt(note)] |= trace.releases & ~guarded
        self._importable = sum(trace.releases for trace in traces if trace.imports)

        self.broken = sum(trace.releases for trace in traces if trace.refuses)
        """The releases on which something in the file raises."""
        for note, affected in self._notes.items():
            if note.rule != UNCHECKED and RULES[note.rule].severity == "raises" and not note.doubt:
                self._failed_lines[note.site.line] |= affected
                self.broken |= 0 if source.silences(note.site, note.rule) else affected

    def _with_doubt(self, note: Note) -> Note:
        if note.rule in _JUDGED_ACROSS_FILES and not self._is_whole:
            return note._replace(doubt=note.doubt or _ELSEWHERE)
        return note

    def _releases_to_check(self, site: Site) -> int:
        """The releases of the upgrade. Without ``--from``, it starts where this use first ran."""
        start, within = self._upgrade.start, releases.until(self._upgrade.end)
        if start is not None:
            return releases.since(start) & within
        works = self._passed[site] & ~self._failed[site] & within
        if not works:
            return releases.newest((self._passed[site] | self._failed[site]) & within)
        return releases.since(works & releases.since(self._importable) or works) & within

    def _occurrences(self) -> Iterator[_Occurrence]:
        for note, affected in self._notes.items():
            yield _Occurrence(note, affected)
        calls: defaultdict[tuple[Site, str], list[tuple[int, Binding]]] = defaultdict(list)
        for trace in self._traces:
            for call, binding in trace.bindings.items():
                calls[call].append((trace.releases, binding))
        for (site, _), bindings in calls.items():
            first = releases.oldest(
                sum(among for among, _ in bindings) & self._releases_to_check(site)
            )
            found: defaultdict[tuple[str, Change], int] = defaultdict(int)
            for old in (binding for among, binding in bindings if among & first):
                for among, new in bindings:
                    for rule in RULES.values():
                        for change in rule.compare(old, new):
                            found[rule.id, change._replace(doubt=change.doubt or new.doubt)] |= (
                                among
                            )
                for (rule_id, change), affected in found.items():
                    if change.subject.removeprefix("$") not in self._upgrade.variables:
                        note = Note(site, rule_id, old.key, change.subject, change.doubt)
                        yield _Occurrence(
                            self._with_doubt(note), affected, change.before, change.after
                        )

    def add_to(self, report: Report) -> None:
        """Subjects that break together make one finding; so does a name that has moved about."""
        merged: dict[tuple[Note, str], _Occurrence] = {}
        for occurrence in self._occurrences():
            note = occurrence.note
            if occurrence.releases & self._releases_to_check(note.site):
                identity = note._replace(key=facts.short_name(note.key)), occurrence.before
                known = merged.get(identity, occurrence)
                merged[identity] = known._replace(releases=known.releases | occurrence.releases)
        groups: defaultdict[tuple[Note, int], list[_Occurrence]] = defaultdict(list)
        for (note, _), occurrence in sorted(merged.items()):
            is_listed = note.rule.endswith(("-argument", "-default"))
            first = releases.oldest(occurrence.releases & self._releases_to_check(note.site))
            groups[note._replace(subject="") if is_listed else note, first].append(occurrence)
        certain = {(note.site, note.rule) for note, _ in groups if not note.doubt}
        for (note, first), group in groups.items():
            is_repeat = note.doubt and (note.site, note.rule) in certain
            if not is_repeat and not self._source.silences(note.site, note.rule):
                self._add(report, group, first)
        for line, named in self._source.silencers.items():
            for name in sorted(named - RULES.keys() - {UNCHECKED}):
                place = self._source.place(Site(line, 0, line, 0))
                report.unchecked.append((place, f"this comment names no rule: {name}"))

    def _add(self, report: Report, group: list[_Occurrence], first: int) -> None:
        note, affected = group[0].note, 0
        site, place = note.site, self._source.place(note.site)
        if note.rule == UNCHECKED:
            return report.unchecked.append((place, f"{facts.short_name(note.key)}: {note.subject}"))
        for occurrence in group:
            affected |= occurrence.releases
        rule, release = RULES[note.rule], facts.Release(first.bit_length() - 1)
        case = Case(
            note.key,
            [occurrence.note.subject for occurrence in group],
            release,
            [occurrence.before for occurrence in group],
            [occurrence.after for occurrence in group],
        )
        shown = affected & releases.since(first) if rule.severity == "silent" else affected
        message = f"On {releases.describe(releases.versions(shown))}, {rule.message(case)}"
        if note.doubt:
            if not self._source.silences(site, UNCHECKED):
                report.unchecked.append((place, f"{message}; but {note.doubt}"))
            return None
        works = self._passed[site] & ~affected
        for line in range(site.line, site.last_line + 1):
            works &= ~self._failed_lines.get(line, 0)
        works_on, suggestion = releases.versions(works), rule.suggestion(case)
        return report.findings.append(
            Finding(
                place, note.rule, rule.severity, message, suggestion, works_on, release.version()
            )
        )
