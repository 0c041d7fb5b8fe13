"""Applying edits to a file's bytes, and saving them. Every byte outside the edits stays."""

import bisect
import contextlib
import io
import json
import json.scanner
import os
import re
import shutil
import tempfile
import tokenize
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from te_compat._src.audit.files import source
from te_compat._src.audit.files.parsing import UnreadableError
from te_compat._src.audit.files.source import Edit, Source

_LINE_END = re.compile(r"\r\n?|\n")
_JSON_CHARACTER = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.", re.IGNORECASE | re.DOTALL)


class UnwritableError(Exception):
    """Says why a file was left as it is, to follow its name."""


def edited(file: Source, edits: Sequence[Edit]) -> Source:
    """The file with these edits, which are in order and do not overlap."""
    if source.is_notebook(file.path):
        encoding: str = json.detect_encoding(file.content)
        text = file.content.decode(encoding)
        placed = _in_notebook(file, text, edits)
    else:
        unified = io.BytesIO(re.sub(rb"\r\n?", b"\n", file.content))
        encoding = tokenize.detect_encoding(unified.readline)[0]
        text = file.content.decode(encoding)
        placed = [_in_code(file, text, edit, 0) for edit in edits]
    if text.encode(encoding) != file.content:
        raise UnwritableError(f"saving it as {encoding} would change other bytes")
    for start, end, new in reversed(placed):
        text = text[:start] + new + text[end:]
    with contextlib.suppress(UnreadableError):
        result = source.parse(file.path, text.encode(encoding))
        if len(result.errors) <= len(file.errors):
            return result
    raise UnwritableError("the result would not parse, which is a fault of the audit")


def _in_code(file: Source, code: str, edit: Edit, lines_before: int) -> Edit:
    """An edit for `code`, which is a file or cell with the line ends that it really has."""
    ends = list(_LINE_END.finditer(code))

    def position(offset: int) -> tuple[int, int]:
        line = bisect.bisect_right(file.line_starts, offset) - 1
        column, line = offset - file.line_starts[line], line - lines_before
        return line, (ends[line - 1].end() if line else 0) + column

    line, start = position(edit.start)
    line_end = ends[min(line, len(ends) - 1)][0] if ends else "\n"
    return Edit(start, position(edit.end)[1], edit.text.replace("\n", line_end))


class _String(str):
    """A string of a JSON document that knows where it stands, between its quotes."""

    span: tuple[int, int]


def _load_with_spans(document: str) -> Any:
    def parse_string(text: str, start: int, strict: bool) -> tuple[str, int]:
        value, end = scan_string(text, start, strict)
        string = _String(value)
        string.span = start, end - 1
        return string, end

    decoder: Any = json.JSONDecoder()
    scan_string, decoder.parse_string = decoder.parse_string, parse_string
    decoder.scan_once = vars(json.scanner)["py_make_scanner"](decoder)
    return decoder.decode(document)


def _in_notebook(file: Source, document: str, edits: Sequence[Edit]) -> list[Edit]:
    cells, placed = _load_with_spans(document)["cells"], []
    for edit in edits:
        line = bisect.bisect_right(file.line_starts, edit.start)
        lines_before, number = file.cells[bisect.bisect_left(file.cells, (line, 0)) - 1]
        code = cells[number - 1]["source"]
        parts: list[_String] = code if isinstance(code, list) else [code]
        start, end, text = _in_code(file, "".join(parts), edit, lines_before)
        offsets = [
            x.start() for part in parts for x in _JSON_CHARACTER.finditer(document, *part.span)
        ]
        offsets.append(parts[-1].span[1])
        # In a list of lines, a new line is a new item, laid out like the first.
        opening = document.rfind("[", 0, parts[0].span[0]) + 1
        indent = document[opening : parts[0].span[0] - 1] or " "
        separator = f'",{indent}"' if isinstance(code, list) else ""
        escaped = (json.dumps(piece)[1:-1] for piece in re.split(r"(?<=\n)", text))
        placed.append(Edit(offsets[start], offsets[end], separator.join(escaped)))
    return placed


def save(path: Path, before: bytes, after: bytes) -> None:
    """Replace the file in one step, so that no failure leaves half of it. Links stay links."""
    target, temporary = Path(os.path.realpath(path)), None
    try:
        status = target.stat()
        if not (status.st_mode & 0o222 and os.access(target, os.W_OK)):
            raise UnwritableError("it is read-only")
        handle, temporary = tempfile.mkstemp(prefix=".te-compat-", dir=target.parent)
        with open(handle, "wb") as file:
            file.write(after)
            file.flush()
            os.fsync(handle)
        with contextlib.suppress(OSError, AttributeError):  # Only root can, and only root needs to.
            os.chown(temporary, status.st_uid, status.st_gid)
        shutil.copymode(target, temporary)
        if target.read_bytes() != before:
            raise UnwritableError("it changed during the audit; run the audit again")
        os.replace(temporary, target)
    except OSError as error:
        raise UnwritableError(f"it cannot be written: {error.strerror}") from None
    finally:
        if temporary:
            Path(temporary).unlink(missing_ok=True)
