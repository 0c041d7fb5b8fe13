"""A notebook's code cells as Python, with lines and columns kept where they are."""

import ast
import json
import re
from collections.abc import Iterator

from te_compat._src.audit.files import parsing

_PYTHON_CELL = re.compile(r"%%(time|timeit|capture|prun|debug|python3?|writefile\s.*\.py)(\s|$)")
_RUNS_PYTHON = re.compile(r"%(time|timeit|prun)\s+(-[nrpsl]\s*\w+\s+|-\w+\s+)*")
_SETS_VARIABLE = re.compile(r"%(?:set_)?env\s+(\w+)[=\s]")
_MAGIC = re.compile(
    r"(?P<indent>\s*)(?P<target>[\w.,\s]+=\s*(?=[%!]))?"
    r"(?P<command>[%!?].*|[\w.*]+\?\??\s*|(pip|conda|uv|cd|ls|cat|mkdir|rm|cp|mv|env)\s.*)"
)


def code_cells(content: bytes) -> Iterator[tuple[int, str]]:
    """The number of each code cell among all cells, from 1, and its text."""
    try:
        notebook = json.loads(content.decode("utf-8-sig"))
        language = (notebook.get("metadata", {}).get("kernelspec") or {}).get("language", "python")
        cells = [
            (number, "".join(cell["source"]))
            for number, cell in enumerate(notebook["cells"], 1)
            if cell["cell_type"] == "code" and language.lower().startswith("python")
        ]
    except (ValueError, RecursionError) as error:
        raise parsing.UnreadableError(
            f"is not a notebook, as it is not JSON in UTF-8: {error}"
        ) from None
    except (AttributeError, KeyError, TypeError):
        raise parsing.UnreadableError(
            "is not a notebook of format 4; open it in Jupyter and save it again"
        ) from None
    for number, text in cells:
        yield number, re.sub(r"\r\n?", "\n", text)


def parse_cell(text: str) -> tuple[list[ast.stmt], list[str]]:
    """The cell's statements and its lines, in which magics have become Python.

    Only a line at which Python stops is taken for a magic, since ``% 2`` may continue an
    expression and ``!`` may stand in a string.
    """
    lines = text.split("\n")
    first = next((at for at, line in enumerate(lines) if line.strip()), 0)
    if lines[first].lstrip().startswith("%%"):
        if not _PYTHON_CELL.match(lines[first].lstrip()):
            return [], []
        lines[first] = ""
    is_indented = lines[first][:1] in (" ", "\t")  # IPython allows that of a whole cell.
    while True:
        try:
            tree = parsing.parse("\n".join(["if 1:"] * is_indented + lines))
        except SyntaxError as error:
            error.lineno = min(max((error.lineno or 1) - is_indented, 1), len(lines))
            if not _replace_magic(lines, error.lineno - 1):
                raise
        else:
            return ast.increment_lineno(tree, -is_indented).body, lines


def _replace_magic(lines: list[str], at: int) -> bool:
    magic = _MAGIC.fullmatch(lines[at])
    if not magic:
        return False
    start, command = lines[at][: magic.start("command")], magic["command"]
    if prefix := _RUNS_PYTHON.match(command):
        filler = "" if magic["target"] else "0;"
        lines[at] = start + filler.ljust(prefix.end()) + command[prefix.end() :]
        return True
    variable = _SETS_VARIABLE.match(command)
    lines[at] = start + (f"os.environ[{variable[1]!r}] = ..." if variable else "...")
    while command.endswith("\\") and (at := at + 1) < len(lines):
        command, lines[at] = lines[at], ""
    return True
