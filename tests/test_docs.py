"""The manual's Python examples run, and its links lead somewhere."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from matrix import ROOT
from te_compat._src import reference

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
FENCED = re.compile(r"(?ms)^( *)```(\w*)\n(.*?)^\1```$")

# The blocks that cannot run: a page, a pattern that picks them out, and the reason.
NOT_RUN = [
    ("docs/api.md", r"\A(def |class )?[\w.]+\(", "a signature is not a program"),
    ("docs/testing.md", r"import nox", "a noxfile needs nox; `nox -s package` runs one like it"),
]


def blocks(page):
    found = FENCED.findall(PAGES[page])
    return [re.sub(f"(?m)^{indent}", "", code) for indent, kind, code in found if kind == "python"]


def examples(page):
    patterns = [pattern for name, pattern, _ in NOT_RUN if name == page]
    return [code for code in blocks(page) if not any(re.search(x, code) for x in patterns)]


INSTALL = re.compile(r"testing\.install\(.*?\)")
INSTALLING = [page for page in PAGES if any(map(INSTALL.search, examples(page)))]
OTHERS = [page for page in PAGES if examples(page) and page not in (*INSTALLING, "README.md")]


def run(page):
    """The names that a page's examples define. Each may use those of the ones above it."""
    names = {}
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"example {number} of {page}", "exec"), names)
    return names


@pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("te", marks=[pytest.mark.te, pytest.mark.thorough])]
)
def test_the_first_example_is_right(implementation, monkeypatch):
    monkeypatch.setenv("TE_COMPAT_IMPLEMENTATION", implementation)
    names = run("README.md")
    operands = {name: names[name] for name in ("query", "key", "value")}
    visible = reference.visibility(names["ids"], is_causal=True)
    want = reference.attention(operands, visible, names["output"])
    np.testing.assert_allclose(np.float32(names["output"]), want["output"], atol=0.03)


@pytest.mark.thorough
@pytest.mark.parametrize("page", OTHERS)
def test_the_examples_run(implementation, monkeypatch, page):
    """A bad row raises nothing under `jit`, so the results are searched for its NaN."""
    monkeypatch.setenv("TE_COMPAT_IMPLEMENTATION", implementation)
    arrays = {name: x for name, x in run(page).items() if isinstance(x, jax.Array)}
    floats = {name: x for name, x in arrays.items() if jax.dtypes.issubdtype(x.dtype, np.floating)}
    assert not [name for name, x in floats.items() if np.isnan(np.float32(x)).any()]


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.thorough
@pytest.mark.parametrize("page", INSTALLING)
def test_the_examples_that_install_the_model_run(page):
    """They need a fresh process. It takes this run's release, so that nothing is fetched."""
    program = INSTALL.sub("testing.install()", "\n".join(examples(page)))
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("page", "pattern", "reason"), NOT_RUN)
def test_a_block_that_is_not_run_exists(page, pattern, reason):
    assert any(re.search(pattern, code) for code in blocks(page)), f"no longer needed: {reason}"


def anchors(text):
    """Those that GitHub gives the headings. A repeated one gets a number."""
    found = set()
    for heading in re.findall(r"(?m)^#+ (.*)", FENCED.sub("", text)):
        plain = re.sub(r"\]\(.*?\)|[^\w\- ]", "", heading).lower().replace(" ", "-")
        names = (f"{plain}-{n}" if n else plain for n in range(len(found) + 1))
        found.add(next(name for name in names if name not in found))
    return found


def broken_links(page, text):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", FENCED.sub("", text))):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    assert not broken_links(page, PAGES[page])


def test_a_broken_link_is_found():
    good = "../LICENSE", "#terms", "flax.md#in-flaxs-own-layers", "https://example.org/#a"
    bad = ["LICENSE", "#no-such", "flax.md#terms", "images/no.png"]
    text = " ".join(f"[`a`]({link})" for link in (*good, *bad))
    assert broken_links("docs/attention.md", text) == bad


def test_the_readme_lists_every_page():
    assert not [x for x in PAGES if x.startswith("docs/") and f"]({x})" not in PAGES["README.md"]]
