"""Finding releases that the table lacks, and what changed in their signatures."""

import ast
import difflib
import subprocess
import sys

from packaging.version import Version

from te_compat._src.testing.releases import BY_VERSION, RELEASES, SUPERSEDED

_MODULES = ("attention.py", "cpp_extensions/attention.py", "sharding.py", "flax/transformer.py")


def published():
    command = sys.executable, "-m", "pip", "index", "versions", "transformer-engine"
    options = ["--ignore-requires-python"]
    listing = subprocess.run([*command, *options], check=True, stdout=subprocess.PIPE, text=True)
    return listing.stdout.split("Available versions:")[1].splitlines()[0].replace(",", "").split()


def missing(versions):
    oldest = Version(RELEASES[0].version)
    unknown = set(versions) - BY_VERSION.keys() - SUPERSEDED.keys()
    return sorted((version for version in unknown if Version(version) > oldest), key=Version)


def predecessor(version):
    return max((known for known in BY_VERSION if Version(known) < Version(version)), key=Version)


def signatures(folder):
    """A line for each public function, parameter, class, field and enum member, in their order."""
    for module in _MODULES:
        path = folder / "transformer_engine" / "jax" / module
        if path.exists():
            yield from _describe(ast.parse(path.read_bytes()), f"{module}: ")


def _describe(parent, prefix):
    for node in parent.body:
        if isinstance(node, ast.AnnAssign | ast.Assign) and isinstance(parent, ast.ClassDef):
            yield prefix + ast.unparse(node)
        elif isinstance(node, ast.ClassDef) and not node.name.endswith("Primitive"):
            yield f"{prefix}class {node.name}"
            yield from _describe(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef) and (node.name[0] != "_" or node.name[-1] == "_"):
            yield f"{prefix}{node.name}()"
            positional = node.args.posonlyargs + node.args.args
            defaults = [None] * (len(positional) - len(node.args.defaults)) + node.args.defaults
            parameters = positional + node.args.kwonlyargs, defaults + node.args.kw_defaults
            for parameter, default in zip(*parameters, strict=True):
                suffix = "" if default is None else f"={ast.unparse(default)}"
                yield f"{prefix}{node.name}({parameter.arg}{suffix})"


def changes(old_folder, new_folder):
    lines = difflib.unified_diff(list(signatures(old_folder)), list(signatures(new_folder)), n=0)
    return [line for line in lines if not line.startswith(("---", "+++", "@@"))]
