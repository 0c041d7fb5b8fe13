"""From the walks of one file on all releases to its findings."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from te_compat._src.audit import patchable
from te_compat._src.audit.api import facts, releases
from te_compat._src.audit.files.source import Place, Site
from te_compat._src.audit.interpreter.trace import (
    PROBED,
    SWALLOWED,
    UNCHECKED,
    Binding,
    Note,
    Trace,
)
from te_compat._src.audit.programs import Programs
from te_compat._src.audit.project import Project
from te_compat._src.audit.report.result import Finding
from te_compat._src.audit.rules import RULES
from te_compat._src.audit.rules.base import Case, Rule
from te_compat._src.audit.rules.name_change import NameChange
from te_compat._src.audit.rules.signature_change import SignatureChange
from te_compat._src.audit.rules.silent_fallback import SilentFallback

_PARTLY_AUDITED = "the rest of its package was not audited"
_TURNS_TE_OFF = "<off>"
"""In place of a doubt: the failure is caught, and that turns TransformerEngine off."""


class Upgrade(NamedTuple):
    """The releases of ``--from`` and ``--to``."""

    start: int | None
    end: int


class Detection(NamedTuple):
    """A finding, with what a rewrite of it needs."""

    finding: Finding
    site: Site
    rule: Rule
    case: Case
    releases: int
    """All that have it."""
    is_too_new: bool
    """The line works on ``--to``, and has only lost releases from before it was written."""


class _Occurrence(NamedTuple):
    note: Note
    releases: int
    before: str = ""
    after: str = ""


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


class FileVerdict:
    def __init__(self, project: Project, programs: Programs, path: Path, upgrade: Upgrade) -> None:
        self.path, self.source, self.upgrade = path, project.sources[path], upgrade
        self._traces, self._programs = project.traces[path], programs
        self._coverage = functools.cache(functools.partial(programs.coverage, path))
        self._is_whole = functools.cache(lambda: project.imports.is_whole(path))
        self._passed: defaultdict[Site, int] = defaultdict(int)
        self._failed: defaultdict[Site, int] = defaultdict(int)
        self._failed_lines: defaultdict[int, int] = defaultdict(int)
        self._calls: defaultdict[tuple[Site, str], dict[int, Binding]] = defaultdict(dict)
        notes: defaultdict[Note, int] = defaultdict(int)
        for trace in self._traces:
            for site in trace.passed:
                self._passed[site] |= trace.releases
            for site in trace.failed:
                self._failed[site] |= trace.releases
                self._failed_lines[site.line] |= trace.releases
            for note in trace.notes:
                notes[note] |= trace.releases
            for call, binding in trace.bindings.items():
                self._calls[call][trace.releases] = binding
        self._importable = sum(trace.releases for trace in self._traces if trace.imports)

        self.broken = sum(trace.releases for trace in self._traces if trace.refuses)
        """The releases on which the file raises, or goes on without TransformerEngine."""
        seen = [*(_Occurrence(*item) for item in notes.items()), *self._changes()]
        occurrences = [x for found in seen for x in self._in_context(found) if x.releases]
        for note, affected in ((x.note, x.releases) for x in occurrences):
            raises = note.rule != UNCHECKED and RULES[note.rule].severity == "raises"
            if raises and note.doubt in ("", _TURNS_TE_OFF):
                self._failed_lines[note.site.line] |= affected
                self.broken |= 0 if self._is_silenced(note) else affected

        self.detections: list[Detection] = []
        self.unchecked: defaultdict[str, list[tuple[Place, str]]] = defaultdict(list)
        """A place and a message for each, by rule."""
        for group, first in self._groups(occurrences):
            self._add(group, first)
        for line, named in self.source.silencers.items():
            for name in sorted(named - RULES.keys() - {UNCHECKED}):
                place = self.source.place(Site(line, 0, line, 0))
                self.unchecked[UNCHECKED].append((place, f"this comment names no rule: {name}"))

    def ran_on(self, site: Site) -> int:
        """The releases of the upgrade on which this use runs."""
        return self._passed[site] & ~self._failed[site] & self._releases_to_check(site)

    def _is_silenced(self, note: Note) -> bool:
        rule = SilentFallback.id if note.doubt == _TURNS_TE_OFF else note.rule
        return self.source.silences(note.site, rule)

    def _releases_to_check(self, site: Site) -> int:
        """The releases of the upgrade. Without ``--from``, it starts where this use first ran."""
        start, within = self.upgrade.start, releases.until(self.upgrade.end)
        if start is not None:
            return releases.since(start) & within
        works = self._passed[site] & ~self._failed[site] & within
        if not works:
            return releases.newest((self._passed[site] | self._failed[site]) & within)
        return releases.since(works & releases.since(self._importable) or works) & within

    def _binding(self, note: Note, release: int) -> Binding | None:
        bindings = self._calls.get((note.site, note.key.partition(":")[2]), {})
        return next((binding for among, binding in bindings.items() if among & release), None)

    def _written_for(self, site: Site, key: str) -> int:
        """The first release of the upgrade on which a call runs, or else the last before it."""
        bindings = self._calls.get((site, key.partition(":")[2]), {})
        runs = sum(among for among, binding in bindings.items() if binding.runs)
        checked = self._releases_to_check(site)
        return releases.oldest(runs & checked) or releases.newest(runs & releases.until(checked))

    def _changes(self) -> Iterator[_Occurrence]:
        """How each call differs on later releases from the one that it was written for."""
        for (site, _), bindings in self._calls.items():
            key = next(iter(bindings.values())).key
            start = self._written_for(site, key) & self._releases_to_check(site)
            for old in (binding for among, binding in bindings.items() if among & start):
                for among, new in bindings.items():
                    for rule in RULES.values() if new != old else ():
                        # Without --from, a call that binds may well be meant for the new release.
                        if rule.severity == "raises" and self.upgrade.start is None:
                            continue
                        for subject, before, after, doubt in rule.compare(old, new):
                            note = Note(site, rule.id, new.key, subject, doubt or new.doubt)
                            yield _Occurrence(note, among & releases.since(start), before, after)

    def _in_context(self, found: _Occurrence) -> Iterator[_Occurrence]:
        """Judge by the rest of the file and the project. That may differ between releases."""
        note, affected = found.note, found.releases

        def part(among: int, doubt: str) -> _Occurrence:
            return found._replace(note=note._replace(doubt=doubt), releases=affected & among)

        rule = RULES.get(note.rule, Rule)
        if note.doubt in (SWALLOWED, PROBED):
            off = _releases_going_without(self._traces, note.site, affected)
            # Only a loss is a finding. On older releases, the code has always done without.
            lost = releases.since(self._passed[note.site] & self._releases_to_check(note.site))
            if note.doubt == PROBED and note.rule != "missing-module":
                yield part(off & lost, "the code tests for that, and then goes without it")
                return
            if not self._is_silenced(note._replace(doubt=_TURNS_TE_OFF)):
                self.broken |= off
            yield part(off & lost, _TURNS_TE_OFF)
            if note.doubt == SWALLOWED:
                yield part(~(off & lost), SWALLOWED)
        elif rule.needs:
            somewhere, everywhere, doubt = self._coverage(rule.needs)
            yield part(somewhere & ~everywhere, note.doubt or doubt)
            yield part(~somewhere, note.doubt or ("" if self._is_whole() else _PARTLY_AUDITED))
        elif rule.moot_with:
            yield part(~self._coverage(rule.moot_with).everywhere, note.doubt)
        elif not rule.only_beside or self._programs.has(rule.only_beside):
            yield found

    def _groups(self, occurrences: list[_Occurrence]) -> Iterator[tuple[list[_Occurrence], int]]:
        """What makes one finding, and its first release in the upgrade.

        Arguments that break together make one; so does a name that has moved between modules.
        """
        merged: dict[tuple[Note, str], _Occurrence] = {}
        for occurrence in occurrences:
            note = occurrence.note
            identity = note._replace(key=facts.short_name(note.key)), occurrence.before
            known = merged.get(identity, occurrence)
            latest = max(
                known, occurrence, key=lambda x: x.releases & releases.until(self.upgrade.end)
            )
            merged[identity] = latest._replace(releases=known.releases | occurrence.releases)
        groups: defaultdict[tuple[Note, int], list[_Occurrence]] = defaultdict(list)
        for (note, _), occurrence in sorted(merged.items()):
            is_listed = note.rule.endswith(("-argument", "-default"))
            if first := releases.oldest(occurrence.releases & self._releases_to_check(note.site)):
                groups[note._replace(subject="") if is_listed else note, first].append(occurrence)
        certain = {(note.site, note.rule, first) for note, first in groups if not note.doubt}
        for (note, first), group in groups.items():
            is_repeat = note.doubt and (note.site, note.rule, first) in certain
            # Arguments shift because a required one is missing, and that is the finding.
            is_symptom = (
                note.rule == "shifted-argument"
                and (note.site, "missing-argument", first) in certain
            )
            if not (is_repeat or is_symptom or self._is_silenced(note)):
                yield group, first

    def _add(self, group: list[_Occurrence], first: int) -> None:
        note, affected = group[0].note, _union(x.releases for x in group)
        site, place, end = note.site, self.source.place(note.site), self.upgrade.end
        if note.rule == UNCHECKED:
            message = f"{facts.short_name(note.key)}: {note.subject}"
            self.unchecked[UNCHECKED].append((place, message))
            return
        rule = RULES[note.rule]
        rule = SilentFallback(rule) if note.doubt == _TURNS_TE_OFF else rule
        case = self._case(group, end if affected & end else first)
        message = f"On {releases.in_words(affected)}, {rule.message(case)}"
        if note.doubt not in ("", _TURNS_TE_OFF):
            if not self.source.silences(site, UNCHECKED):
                self.unchecked[rule.id].append((place, f"{message}; but {note.doubt}"))
            return
        message += "; no audited file sets it" * bool(rule.needs)

        works = self._passed[site] & ~affected
        for line in range(site.line, site.last_line + 1):
            works &= ~self._failed_lines.get(line, 0)
        since = releases.run_start(affected, first)
        if self.upgrade.start is None and not self.ran_on(site):
            first = since
        is_about_api = isinstance(rule, NameChange | SignatureChange) and rule.severity != "silent"
        ran_before = self.ran_on(site) & ~affected & releases.until(first)
        is_too_new = is_about_api and not (ran_before or affected & end)
        suggestion = _too_new(affected, end) if is_too_new else rule.suggestion(case)
        if works and rule.severity != "deprecated":
            suggestion += patchable.offer(note.rule, case, self.upgrade.start)
        finding = Finding(
            place,
            rule.id,
            rule.severity,
            message,
            suggestion,
            releases.versions(works),
            *(releases.versions(release)[0] for release in (first, since)),
        )
        self.detections.append(Detection(finding, site, rule, case, affected, is_too_new))

    def _case(self, group: list[_Occurrence], release: int) -> Case:
        note = group[0].note
        group = [x for x in group if x.releases & release] or group
        written_for = self._written_for(note.site, note.key)
        start = releases.oldest(self._releases_to_check(note.site))
        # If the file is broken on every release that has the change, it is not in use on one.
        may_be_in_use = _union(x.releases for x in group) & ~self.broken
        return Case(
            note.key,
            [x.note.subject for x in group],
            [x.before for x in group],
            [x.after for x in group],
            facts.Release.oldest_of(release),
            self._binding(note, written_for),
            self._binding(note, release),
            start,
            self.upgrade.start is not None or not may_be_in_use,
        )


def _releases_going_without(traces: list[Trace], site: Site, failing: int) -> int:
    """Of the releases on which `site` fails, those where something is lost with no replacement.

    What an upgrade takes away is lost. What an old release never had is lost only if the file
    then skips a call, since it may as well be an optional feature.
    """
    reached: defaultdict[Site, int] = defaultdict(int)
    for trace in traces:
        for other in trace.passed | trace.failed:
            reached[other] |= trace.releases
    working = [x for x in traces if site in x.passed and not x.releases & failing]
    works = sum(trace.releases for trace in working)
    found = 0
    for trace in (x for x in traces if x.releases & failing and works):
        is_removed = releases.oldest(works) < releases.oldest(trace.releases)
        side = failing & (releases.since(works) if is_removed else ~releases.since(works))
        # A replacement is a use that is reached just when this one fails.
        is_replaced = any(not among & works and not side & ~among for among in reached.values())
        skips_call = any(other.bindings.keys() - trace.bindings.keys() for other in working)
        if not is_replaced and (is_removed or skips_call):
            found |= trace.releases
    return found & failing


def _too_new(affected: int, end: int) -> str:
    needs = releases.in_words(releases.run_start(~affected, end))
    return (
        f"This is written for {needs} or later. Keep it, and raise --from once you have upgraded; "
        "or put it under a version check if older releases must still run."
    )
