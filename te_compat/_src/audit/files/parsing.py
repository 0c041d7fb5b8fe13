"""Turning text into a syntax tree, or into a reason why that cannot be done."""

import ast
import sys
import warnings

MAX_NESTING = 200
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep; split the longest expression or chain"


class UnreadableError(Exception):
    """Says what is wrong with a file, to follow its name."""


def parse(text: str) -> ast.Module:
    """Raises SyntaxError as Python does, and `UnreadableError` for the rest."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Bad escapes and the like are not our concern.
            return ast.parse(text)
    except (RecursionError, MemoryError):
        raise UnreadableError(_TOO_DEEP) from None
    except ValueError as error:
        raise UnreadableError(f"is not valid text: {error}") from None


def explain(error: SyntaxError) -> str:
    python = "{}.{}".format(*sys.version_info)
    line = f"line {error.lineno}: " if error.lineno else ""
    return f"cannot be parsed by Python {python}: {line}{error.msg}"


def check_nesting(tree: ast.AST) -> None:
    level = [tree]
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise UnreadableError(_TOO_DEEP)
