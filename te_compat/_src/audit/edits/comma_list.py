"""Editing the arguments of a call or the names of an import, in the layout that they have."""

import ast
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import tokenize_rt

from te_compat._src.audit.edits.editor import Editor, require
from te_compat._src.audit.files.source import Edit

Item = ast.expr | ast.keyword | ast.alias
_SPACE = tokenize_rt.UNIMPORTANT_WS
_BLANK = _SPACE, tokenize_rt.ESCAPED_NL, "NL"


class _Extent(NamedTuple):
    """Token numbers."""

    first: int
    last: int
    """With any parentheses around the item."""
    comma: int | None


class CommaList:
    def __init__(self, editor: Editor, node: ast.Call | ast.ImportFrom) -> None:
        self._editor = editor
        start, end = editor.span(node)
        # In parentheses, any piece of code can be read whatever its indentation.
        tokens = tokenize_rt.src_to_tokens(f"({editor.text[start:end]})")
        self._tokens = [token for token in tokens if token.src][1:-1]
        self._offsets = list(
            itertools.accumulate((len(x.src) for x in self._tokens), initial=start)
        )
        require(self._offsets[-1] == end)
        items: Sequence[Item]
        items = [*node.args, *node.keywords] if isinstance(node, ast.Call) else node.names
        self._opener = self._find_opener() if self._tokens[-1].src == ")" else None
        self._extents = {x: self._extent(x) for x in sorted(items, key=editor.span)}

    def _find_opener(self) -> int:
        depth = 0
        for at in reversed(range(len(self._tokens))):
            if self._tokens[at].name == "OP":
                depth += {")": 1, "(": -1}.get(self._tokens[at].src, 0)
            if depth == 0:
                break
        return at

    def _skip(self, at: int, step: int, kinds: Collection[str] = (*_BLANK, "COMMENT")) -> int:
        """The next token in a direction that is not of these kinds."""
        at += step
        while 0 <= at < len(self._tokens) and self._tokens[at].name in kinds:
            at += step
        return at

    def _src(self, at: int) -> str:
        return self._tokens[at].src if 0 <= at < len(self._tokens) else ""

    def _extent(self, item: Item) -> _Extent:
        start, end = self._editor.span(item)
        first, last = self._offsets.index(start), self._offsets.index(end) - 1
        require(first != self._opener)  # A lone generator, which shares the call's parentheses.
        while self._src(outer := self._skip(first, -1)) == "(" and outer != self._opener:
            first, last = outer, self._skip(last, 1)
        following = self._skip(last, 1)
        return _Extent(first, last, following if self._src(following) == "," else None)

    def _put(self, first: int, stop: int, text: str = "") -> None:
        self._editor.edits.append(Edit(self._offsets[first], self._offsets[stop], text))

    def _starts_line(self, at: int) -> bool:
        return self._src(self._skip(at, -1, [_SPACE])) == "\n"

    def name(self, item: Item, keyword: str) -> None:
        """Pass an argument by this keyword, or by position if that is empty."""
        first = self._extents[item].first
        if not isinstance(item, ast.keyword):
            require(not isinstance(item, ast.NamedExpr))
            self._put(first, first, f"{keyword}=")
        elif keyword:
            self._put(first, first + 1, keyword)
        else:
            require(self._src(equals := self._skip(first, 1, _BLANK)) == "=")
            self._put(first, self._skip(equals, 1, [_SPACE]))

    def insert_after(self, item: Item, texts: Sequence[str]) -> None:
        """Where each item has a line to itself, so do the new ones."""
        first, last, comma = self._extents[item]
        line_end = self._skip(last if comma is None else comma, 1, [_SPACE, "COMMENT"])
        if not (self._starts_line(first) and self._src(line_end) == "\n"):
            return self._put(last + 1, last + 1, "".join(f", {text}" for text in texts))
        indent = self._editor.before(self._offsets[first])
        lines = ",".join(f"\n{indent}{text}" for text in texts)
        if comma is None:
            self._put(last + 1, last + 1, ",")
        return self._put(line_end, line_end, lines + "," * (comma is not None))

    def change(self, removed: Collection[Item] = (), added: Sequence[str] = ()) -> None:
        """Remove some items, and add others in their place or else at the end."""
        gone, new = [item for item in self._extents if item in removed], list(added)
        for first, last, _ in map(self._extents.__getitem__, gone):
            require(all(token.name != "COMMENT" for token in self._tokens[first:last]))
        while gone and new:
            first, last, _ = self._extents[gone.pop(0)]
            self._put(first, last + 1, new.pop(0))
        if new and self._extents:
            self.insert_after(list(self._extents)[-1], new)
        elif new:
            self._put(len(self._tokens) - 1, len(self._tokens) - 1, ", ".join(new))
        for at in sorted({at for item in gone for at in self._tokens_to_remove(item, gone)}):
            self._put(at, at + 1)

    def _tokens_to_remove(self, item: Item, gone: list[Item]) -> list[int]:
        first, last, comma = self._extents[item]
        if comma is not None and self._skip(last, 1, _BLANK) != comma:  # A comment before it.
            return [*range(first, last + 1), comma]
        following = self._skip(last if comma is None else comma, 1, [_SPACE])
        if self._starts_line(first) and self._src(following) == "\n":
            return [*range(self._skip(first, -1, [_SPACE]) + 1, following + 1)]
        kept = [extent for other, extent in self._extents.items() if other not in gone]
        is_at_end = all(extent.first < first for extent in kept)
        ends_line = self._src(following)[:1] in ("\n", "#") and not self._starts_line(first)
        if not kept or not (is_at_end or ends_line):
            return [*range(first, following)]
        start = self._skip(first, -1, _BLANK if is_at_end else [_SPACE])
        if self._tokens[start].name == "COMMENT":
            return [*range(first, following)]
        found = [*range(start + 1, (last if comma is None else comma) + 1)]
        return [*found, kept[-1].comma] if comma is None and kept[-1].comma else found
