"""Collecting the edits of one rewrite."""

import ast
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from te_compat._src.audit.api import facts
from te_compat._src.audit.edits.names import Names
from te_compat._src.audit.files.source import Edit, Site, Source

_Node = TypeVar("_Node", bound=ast.AST)


class NoSafeRewrite(Exception):
    """No rewrite is known to keep the meaning of this code."""


class UnknownStart(NoSafeRewrite):
    """What the code means depends on the release in use, and ``--from`` was not given."""


def require(condition: object) -> None:
    if not condition:
        raise NoSafeRewrite


def require_start(is_known: bool) -> None:
    if not is_known:
        raise UnknownStart


class Span(NamedTuple):
    start: int
    end: int


class Document:
    """A file that may be rewritten."""

    def __init__(self, source: Source, is_imported: Callable[[str], bool]) -> None:
        """`is_imported` says whether another audited file may take a name from this one."""
        self.source, self._is_imported = source, is_imported

    @functools.cached_property
    def names(self) -> Names:
        return Names(self.source.tree)

    def exports(self, name: str) -> bool:
        is_package = self.source.path.name == "__init__.py"
        return is_package or name in self.names.strings or self._is_imported(name)


class Editor:
    """One rewrite in the making. Offsets count the characters of `Source.text`."""

    def __init__(self, document: Document, site: Site) -> None:
        self.document, self.site, self.text = document, site, document.source.text
        self.edits: list[Edit] = []
        self.runs_on = facts.EVERY_RELEASE
        """The releases that have everything which the new code uses."""
        self.replaced_names: set[str] = set()
        """Imported names that have lost a use. Their import goes once they have lost the last."""

    @property
    def names(self) -> Names:
        return self.document.names

    def node(self, kind: type[_Node]) -> _Node:
        """The node that the finding is about."""
        node = self.names.nodes.get(self.site)
        if not isinstance(node, kind):
            raise NoSafeRewrite
        # An f-string may print its own code, and old Pythons misplace the nodes inside one.
        require(not any(isinstance(x, ast.JoinedStr) for x in self.names.ancestors(node)))
        return node

    def span(self, node: ast.expr | ast.stmt | ast.alias | ast.keyword) -> Span:
        site, source = Site.of(node), self.document.source
        return Span(source.start_of(site), source.offset(site.last_line, site.last_offset))

    def text_of(self, node: ast.expr) -> str:
        return self.text[slice(*self.span(node))]

    def before(self, offset: int) -> str:
        """The text on this line before the offset."""
        return self.text[self.text.rfind("\n", 0, offset) + 1 : offset]

    def after(self, offset: int) -> str:
        end = self.text.find("\n", offset)
        return self.text[offset : end if end >= 0 else None]

    def insert(self, offset: int, text: str) -> None:
        self.edits.append(Edit(offset, offset, text))

    def replace(self, node: ast.expr | ast.alias, text: str) -> None:
        start, end = self.span(node)
        require("#" not in self.text[start:end])
        self.edits.append(Edit(start, end, text))
