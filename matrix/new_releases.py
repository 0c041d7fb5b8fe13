"""Finding releases that the table lacks, and what changed in their signatures."""

import difflib
import subprocess
import sys

from packaging.version import Version

from matrix import api_facts
from te_compat._src.testing.releases import BY_VERSION, RELEASES, SUPERSEDED

_MODULES = ("jax.attention", "jax.cpp_extensions.attention", "jax.sharding", "jax.flax.transformer")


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


def changes(old_folder, new_folder):
    """What differs in the public API of two unpacked wheels, as lines that start with - or +."""
    lines = difflib.unified_diff(list(_lines(old_folder)), list(_lines(new_folder)), n=0)
    return [line for line in lines if not line.startswith(("---", "+++", "@@"))]


def _lines(folder):
    """A line for each public name and parameter of the attention modules, in their order."""
    for key, fact in api_facts.read(folder).items():
        module, _, name = key.partition(":")
        is_private = any(x.startswith("_") and not x.endswith("__") for x in name.split("."))
        if module not in _MODULES or not name or is_private or "Primitive" in name:
            continue
        start = f"{module.removeprefix('jax.').replace('.', '/')}.py: {name}"
        yield start
        yield from (f"{start}({x})" for x in fact.get("parameters", ()) if x != "*")
