"""One file, read and parsed: where a node stands in it, and what its comments silence."""

import ast
import contextlib
import functools
import io
import itertools
import re
import stat
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from te_compat._src.audit.files import notebook, parsing
from te_compat._src.audit.files.parsing import UnreadableError

MAX_MIB = 5
MAX_NOTEBOOK_MIB = 100  # Most of a notebook is output.
_SILENCER = re.compile(r"#\s*te[-_]compat:\s*ignore(?:\s*\[([^\]]*)\]|(?![\w\[-]|\s*\[))")


class Site(NamedTuple):
    """Where a node stands, as `ast` counts. The cells of a notebook follow each other."""

    line: int
    offset: int
    last_line: int
    last_offset: int

    @staticmethod
    @functools.lru_cache(maxsize=1 << 16)
    def of(node: ast.expr | ast.stmt | ast.alias | ast.keyword) -> "Site":
        return Site(node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)


class Place(NamedTuple):
    """Where a node stands, as an editor counts."""

    path: str
    cell: int | None
    line: int
    column: int


class Edit(NamedTuple):
    """Replaces ``Source.text[start:end]``."""

    start: int
    end: int
    text: str


class Cell(NamedTuple):
    lines_before: int
    number: int


@dataclass
class Source:
    path: Path
    content: bytes
    text: str
    """The code, with ``\\n`` for every line end."""
    tree: ast.Module
    cells: list[Cell] = field(default_factory=list)
    """The code cells of a notebook."""
    errors: list[str] = field(default_factory=list)
    """Cells that could not be parsed."""

    @functools.cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    @functools.cached_property
    def line_starts(self) -> list[int]:
        return list(itertools.accumulate((len(line) + 1 for line in self._lines), initial=0))

    def offset(self, line: int, byte: int) -> int:
        """The index in `text` of a position as `ast` gives it."""
        before = self._lines[line - 1].encode()[:byte].decode(errors="ignore")
        return self.line_starts[line - 1] + len(before)

    def start_of(self, site: Site) -> int:
        return self.offset(site.line, site.offset)

    def ends_cell(self, line: int) -> bool:
        """Whether no line follows this one in its cell or file."""
        return line in (0, len(self._lines), *(cell.lines_before for cell in self.cells))

    def cell_of(self, line: int) -> Cell:
        return next(cell for cell in reversed(self.cells) if cell.lines_before < line)

    def place(self, site: Site) -> Place:
        column = self.start_of(site) - self.line_starts[site.line - 1] + 1
        if not self.cells:
            return Place(self.path.as_posix(), None, site.line, column)
        cell = self.cell_of(site.line)
        return Place(self.path.as_posix(), cell.number, site.line - cell.lines_before, column)

    @functools.cached_property
    def silencers(self) -> dict[int, set[str]]:
        """For each line with an ignore comment, the rules that it names. An empty set means all."""
        found: dict[int, set[str]] = {}
        if not _SILENCER.search(self.text):
            return found
        # Indentation means nothing to a comment, and that of a notebook's cells may disagree.
        flush = io.StringIO("\n".join(line.lstrip() for line in self._lines))
        with contextlib.suppress(tokenize.TokenError, SyntaxError):
            for token in tokenize.generate_tokens(flush.readline):
                if token.type == tokenize.COMMENT and (match := _SILENCER.search(token.string)):
                    found[token.start[0]] = set((match[1] or "").replace(",", " ").split())
        return found

    @functools.cached_property
    def _import_starts(self) -> dict[int, int]:
        imports = (x for x in ast.walk(self.tree) if isinstance(x, ast.ImportFrom))
        return {alias.lineno: node.lineno for node in imports for alias in node.names}

    def silences(self, site: Site, rule: str) -> bool:
        if not self.silencers:
            return False
        lines = {*range(site.line, site.last_line + 1), self._import_starts.get(site.line, 0)}
        named = [self.silencers[line] for line in lines & self.silencers.keys()]
        return any(not rules or rule in rules for rules in named)


def read_bytes(path: Path, limit_mib: int = MAX_MIB) -> bytes:
    try:
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= limit_mib << 20:
            return path.read_bytes()
    except OSError as error:
        raise UnreadableError(f"cannot be read: {error.strerror}") from None
    if stat.S_ISREG(status.st_mode):
        raise UnreadableError(f"is larger than the limit of {limit_mib} MiB; split it")
    raise UnreadableError("is not a regular file")


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def read_code(path: Path) -> bytes:
    return read_bytes(path, MAX_NOTEBOOK_MIB if is_notebook(path) else MAX_MIB)


def parse(path: Path, content: bytes) -> Source:
    if is_notebook(path):
        return _parse_notebook(path, content)
    try:
        # Python looks for a coding line after it has unified the line ends.
        text = decode_source(re.sub(rb"\r\n?", b"\n", content))
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise UnreadableError(
            f"cannot be decoded: {error}; save it as UTF-8, or name its encoding in a coding line"
        ) from None
    try:
        return Source(path, content, text, parsing.parse(text))
    except SyntaxError as error:
        raise UnreadableError(parsing.explain(error)) from None


def _parse_notebook(path: Path, content: bytes) -> Source:
    source = Source(path, content, "", ast.Module([], []))
    lines: list[str] = []
    for number, text in notebook.code_cells(content):
        try:
            statements, cell_lines = notebook.parse_cell(text)
        except (SyntaxError, UnreadableError) as error:
            cause = parsing.explain(error) if isinstance(error, SyntaxError) else error
            source.errors.append(f"cell {number} {cause}")
            continue
        if cell_lines:
            source.cells.append(Cell(len(lines), number))
            source.tree.body += (ast.increment_lineno(node, len(lines)) for node in statements)
            lines += cell_lines
    source.text = "\n".join(lines)
    return source


def may_contain(path: Path, words: Iterable[str]) -> bool:
    """Whether a file of any size holds one of these words, or cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_file():
            content = path.read_bytes()
            return any(word.encode() in content for word in words)
    return True
