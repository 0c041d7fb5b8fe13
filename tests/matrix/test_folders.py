"""The benchmarks, the examples and what they share run without the suite and without pytest."""

import ast

import pytest

from matrix import ROOT


def imported_packages(path):
    """At the top of the file or inside a function."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("folder", "barred"),
    [
        ("benchmarks", {"tests", "pytest"}),
        ("harness", {"tests", "pytest", "benchmarks"}),
        ("examples", {"tests", "harness"}),  # The example project has tests of its own.
    ],
)
def test_a_folder_does_not_import_the_suite(folder, barred):
    imports = [
        (str(path.relative_to(ROOT)), package)
        for path in (ROOT / folder).rglob("*.py")
        if not any(part.startswith(".") for part in path.relative_to(ROOT).parts)
        for package in imported_packages(path)
    ]
    assert imports
    assert not [(path, package) for path, package in imports if package in barred]
