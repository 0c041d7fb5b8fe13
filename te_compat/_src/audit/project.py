"""`audit`: read every file, walk those that reach TransformerEngine, and gather the report."""

import contextlib
import functools
import gc
import os
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from te_compat._src.audit.api import facts, releases
from te_compat._src.audit.files import discovery, parsing, source
from te_compat._src.audit.files.imports import ImportGraph
from te_compat._src.audit.files.parsing import UnreadableError
from te_compat._src.audit.findings import FileVerdict, Upgrade
from te_compat._src.audit.interpreter import modules, relevance, syntax
from te_compat._src.audit.interpreter.trace import Trace
from te_compat._src.audit.report.result import Report
from te_compat._src.audit.rules import RULES
from te_compat._src.audit.rules.base import SEVERITIES
from te_compat.errors import ArgumentError

_SETS_VARIABLE = re.compile(
    rb"""^[^#\n]*?\b(NVTE_\w+)["']?(?:[=:]|[ \t]+[="'\d]|\s+value:)""", re.M
)
_MOST_WALKS = 4
"""A file is walked again when one that it imports has been; this ends a cycle of imports."""


def audit(paths: Sequence[str], start: str | None = None, end: str | None = None) -> Report:
    first = None if start is None else releases.oldest(releases.named(start))
    last = releases.newest(facts.EVERY_RELEASE if end is None else releases.named(end))
    if first is not None and first > last:
        raise ArgumentError(f"--from {start} is later than --to {end}. Swap them")
    report = Report(releases.versions(first)[0] if first else None, releases.versions(last)[0])
    listing = discovery.discover(paths)
    report.errors += ((path.as_posix(), cause) for path, cause in listing.errors)
    project = _Project(report, listing.code)
    with _tuned_for_syntax_trees():
        project.read()
        project.walk()

    traces = [trace for found in project.traces.values() for trace in found]
    guarded = 0
    for trace in traces:
        guarded |= trace.releases * trace.sets_guard
    variables = {name for trace in traces for name in trace.variables}
    for path in listing.launchers if traces else ():
        with contextlib.suppress(UnreadableError):
            if b"NVTE_" in (content := source.read_bytes(path)):
                variables.update(name.decode() for name in _SETS_VARIABLE.findall(content))
    upgrade = Upgrade(first, last, guarded, frozenset(variables))

    runs_on = facts.EVERY_RELEASE
    for path, found in project.traces.items():
        verdict = FileVerdict(project.sources[path], found, upgrade, project.imports.is_whole(path))
        verdict.add_to(report)
        runs_on &= ~verdict.broken
        report.files_using_te += any(trace.passed or trace.failed for trace in found)
    report.runs_on = releases.versions(runs_on)
    report.findings.sort(key=lambda x: (SEVERITIES.index(x.severity), x.place, x.rule))
    report.unchecked = sorted(set(report.unchecked))
    report.errors.sort()
    return report


@contextlib.contextmanager
def _tuned_for_syntax_trees() -> Iterator[None]:
    """Allow recursion as deep as code nests, and stop the garbage collector rescanning trees."""
    limit, was_collecting = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, 15 * parsing.MAX_NESTING))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if was_collecting:
            gc.enable()


class _Project:
    """The audited files, by absolute path. Only the trees that are walked are kept."""

    def __init__(self, report: Report, paths: list[Path]) -> None:
        self._report = report
        self._given = {Path(os.path.abspath(path)): path for path in paths}
        self.imports = ImportGraph(self._given)
        self.sources: dict[Path, source.Source] = {}
        self.traces: dict[Path, list[Trace]] = {}
        self._texts: dict[Path, str] = {}
        self._exported: set[str] = set()

    def read(self) -> None:
        for path, given in self._given.items():
            with self._naming_errors(path):
                read = source.read(given)
                self._report.files += 1
                self._report.errors += ((given.as_posix(), cause) for cause in read.errors)
                self._texts[path] = read.text
                self.imports.add_imports(path, syntax.imported_modules(read.tree))
                if relevance.mentions_te(read.text):
                    self.sources[path] = read

    @contextlib.contextmanager
    def _naming_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Even a fault of ours must not pass for "no findings".
            cause = f"could not be followed, which is a fault of the audit: {error!r}"
            if isinstance(error, UnreadableError):
                cause = str(error)
            elif isinstance(error, RecursionError):
                cause = "nests calls and values too deeply to be followed; split it"
            self._report.errors.append((self._given[path].as_posix(), cause))
            self._texts.pop(path, None)
            self.traces.pop(path, None)

    def walk(self) -> None:
        queue, walks = deque(self.sources), defaultdict[Path, int](int)
        waiting = set(queue)
        while queue:
            waiting.remove(path := queue.popleft())
            walks[path] += 1
            with self._naming_errors(path):
                if path not in self.sources:
                    self.sources[path] = source.read(self._given[path])
                tree = self.sources[path].tree
                parsing.check_nesting(tree)
                unrelated = relevance.unrelated_functions(tree, self._exported)
                neighbours = functools.cache(functools.partial(self._imported, path))
                self.traces[path] = modules.walk(tree, neighbours, unrelated, list(RULES.values()))
                for user in self._users(path):
                    if user not in waiting and walks[user] < _MOST_WALKS:
                        queue.append(user)
                        waiting.add(user)

    def _users(self, path: Path) -> list[Path]:
        """The files that may take from this one something that came from TransformerEngine."""
        exported = {name for trace in self.traces[path] for name in trace.exports}
        self._exported |= exported
        words = ("import *", *exported)
        importers = self.imports.importers(path) if exported else []
        return [x for x in importers if any(word in self._texts.get(x, "") for word in words)]

    def _imported(self, importer: Path, dotted: str) -> list[Trace]:
        path = self.imports.resolve(importer, dotted)
        return self.traces.get(path, []) if path else []
