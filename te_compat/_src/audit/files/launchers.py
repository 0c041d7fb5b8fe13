"""The environment variables that a shell script, Dockerfile or YAML or TOML file sets."""

import ast
import re
from pathlib import Path

from te_compat._src.audit.files import source

WORDS = "NVTE_", "JAX_USE_SHARDY"
"""A file without these sets nothing of interest."""
_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".sub", ".env", ".yml", ".yaml", ".toml")
_SETS_VARIABLE = re.compile(
    r"""\b(?P<name>NVTE_\w+|JAX_USE_SHARDY_PARTITIONER)["']?"""
    r"""(?:=|:[ \t]*|[ \t]+=[ \t]*|[ \t]+(?=["'\d])|\s+value:[ \t]*)["']?(?P<value>\w*)"""
)
_STARTS_SCRIPT = re.compile(
    r"([\w-]+)\.py\b|python[\d.]*\W+(?:-\w\W+)*-m\W+(?:\w+\.)*(?!pip\b)(\w+)"
)
_OPENS_BLOCK = re.compile(r"(?:^|[;\s])(?:if|case)\s")
_CLOSES_BLOCK = re.compile(r"(?:^|[;\s])(?:fi|esac)\b")


def is_launcher(name: str) -> bool:
    is_code = name.endswith((".py", ".ipynb"))
    return name.endswith(_SUFFIXES) or ("dockerfile" in name.lower() and not is_code)


def read(path: Path) -> source.Source:
    """The file, with a syntax tree that holds ``environ[name] = value`` for each setting."""
    content = source.read_bytes(path)
    text = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig", errors="replace"))
    tree = ast.Module([], [])
    for match in _SETS_VARIABLE.finditer(text):
        before = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
        if "#" not in before and not before.endswith(("$", "${")):
            value = repr(match["value"]) if match["value"] else "unknown"
            (statement,) = ast.parse(f"environ[{match['name']!r}] = {value}").body
            line, column = text.count("\n", 0, match.start()) + 1, len(before.encode())
            for node in ast.walk(statement):
                vars(node).update(lineno=line, end_lineno=line, col_offset=column)
            tree.body.append(statement)
    return source.Source(path, content, text, tree)


def always_sets(launcher: source.Source, variable: str) -> bool:
    """Whether some line sets the variable under no condition of the shell's."""
    depth = 0
    for line in launcher.text.split("\n"):
        code = line.partition("#")[0]
        before, is_here, after = code.partition(variable)
        depth += len(_OPENS_BLOCK.findall(before))
        if is_here and depth <= 0 and not re.search(r"&&|\|\|", before):
            return True
        depth += len(_OPENS_BLOCK.findall(after)) - len(_CLOSES_BLOCK.findall(code))
    return False


def may_run(launcher: source.Source, script: Path) -> bool:
    """True if the file starts this script, or names no script at all, as a Dockerfile may."""
    code = "\n".join(line.partition("#")[0] for line in launcher.text.split("\n"))
    stem = script.parent.name if script.stem == "__main__" else script.stem
    started = {path or module for path, module in _STARTS_SCRIPT.findall(code)}
    return not started or stem in started
