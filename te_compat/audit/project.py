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

from te_compat.audit import api, discovery, modules, parsing, releases, relevance, source, syntax
from te_compat.audit.findings import FileVerdict, Question
from te_compat.audit.parsing import UnreadableError
from te_compat.audit.report import Report
from te_compat.audit.rules import SEVERITIES
from te_compat.audit.trace import Trace
from te_compat.errors import ArgumentError

_SETS_VARIABLE = re.compile(
    rb"""^[^#\n]*?\b(NVTE_\w+)["']?(?:[=:]|[ \t]+[="'\d]|\s+value:)""", re.M
)
_MOST_WALKS = 4
"""A file is walked again when one that it imports has been; this ends a cycle of imports."""


def audit(paths: Sequence[str], start: str | None = None, end: str | None = None) -> Report:
    first = None if start is None else releases.oldest(releases.named(start))
    last = releases.newest(api.EVERY_RELEASE if end is None else releases.named(end))
    if first is not None and first > last:
        raise ArgumentError(f"--from {start} is later than --to {end}. Swap them")
    report = Report(releases.versions(first)[0] if first else None, releases.versions(last)[0])
    listing = discovery.discover(paths)
    report.errors += ((path.as_posix(), cause) for path, cause in listing.errors)
    project = _Project(report)
    with _room_for_trees():
        project.read(listing.code)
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
    question = Question(first, last, guarded, frozenset(variables))

    runs_on = api.EVERY_RELEASE
    for path, found in project.traces.items():
        verdict = FileVerdict(project.sources[path], found, question, project.is_whole(path))
        verdict.add_to(report)
        runs_on &= ~verdict.broken
        report.files_using_te += any(trace.passed or trace.failed for trace in found)
    report.runs_on = releases.versions(runs_on)
    report.findings.sort(key=lambda x: (SEVERITIES.index(x.severity), x.place, x.rule))
    report.unchecked = sorted(set(report.unchecked))
    report.errors.sort()
    return report


@contextlib.contextmanager
def _room_for_trees() -> Iterator[None]:
    """The walk recurses as deep as the code nests, and the collector would rescan every tree."""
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

    def __init__(self, report: Report) -> None:
        self._report = report
        self.sources: dict[Path, source.Source] = {}
        self.traces: dict[Path, list[Trace]] = {}
        self._given: dict[Path, Path] = {}
        self._texts: dict[Path, str] = {}
        self._importers: defaultdict[str, list[Path]] = defaultdict(list)
        self._exporters: defaultdict[str, set[Path]] = defaultdict(set)
        self._exported: set[str] = set()

    def read(self, paths: list[Path]) -> None:
        for given in paths:
            self._given[path := Path(os.path.abspath(given))] = given
            with self._naming_errors(path):
                read = source.read(given)
                self._report.files += 1
                self._report.errors += ((given.as_posix(), cause) for cause in read.errors)
                self._texts[path] = read.text
                for word in syntax.imported_words(read.tree):
                    self._importers[word].append(path)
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
                idle = relevance.idle_functions(tree, self._exported)
                neighbours = functools.cache(functools.partial(self._imported, path))
                self.traces[path] = modules.walk(tree, neighbours, idle)
                for user in self._users(path):
                    if user not in waiting and walks[user] < _MOST_WALKS:
                        queue.append(user)
                        waiting.add(user)

    def _users(self, path: Path) -> Iterator[Path]:
        """The files that may take from this one something that came from TransformerEngine."""
        exported = {name for trace in self.traces[path] for name in trace.exports}
        if not exported or path.suffix != ".py":
            return
        stem = _module_path(path).name
        self._exporters[stem].add(path)
        self._exported |= exported
        mentions = re.compile("|".join([r"import\s+\*", *(rf"\b{name}\b" for name in exported)]))
        relative = self._importers[""] if path.stem == "__init__" else []
        for user in [*self._importers[stem], *(x for x in relative if path.parent in x.parents)]:
            if user != path and mentions.search(self._texts.get(user, "")):
                yield user

    def _imported(self, importer: Path, dotted: str) -> list[Trace]:
        parts = [part for part in dotted.split(".") if part]
        if level := len(dotted) - len(dotted.lstrip(".")):
            base = importer.parents[min(level, len(importer.parents)) - 1].joinpath(*parts)
            candidates = [x for x in self._exporters.get(base.name, ()) if _module_path(x) == base]
        else:
            named = self._exporters.get(parts[-1], ()) if parts else ()
            candidates = [x for x in named if self._answers_to(x, parts, importer)]
        nearest = max(
            sorted(candidates), key=lambda x: len(os.path.commonpath([x, importer])), default=None
        )
        return self.traces.get(nearest, []) if nearest and nearest != importer else []

    def _answers_to(self, path: Path, parts: list[str], importer: Path) -> bool:
        """Whether an absolute import finds it, from a folder that could be on ``sys.path``."""
        module = _module_path(path)
        if list(module.parts[-len(parts) :]) != parts:
            return False
        root = module.parents[len(parts) - 1]
        return root == importer.parent or root / "__init__.py" not in self._given

    def is_whole(self, path: Path) -> bool:
        """False if it is part of a package whose top is outside the audit."""
        marks = (folder / "__init__.py" for folder in path.parents)
        inside = [mark in self._given for mark in marks if os.path.exists(mark)]
        return all(inside)


def _module_path(path: Path) -> Path:
    return path.parent if path.stem == "__init__" else path.with_suffix("")
