"""``te-compat audit``: its options, its exit status and its three formats."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from matrix import ROOT
from te_compat._src.audit.api.facts import VERSIONS
from te_compat._src.cli import main
from tests.audit.helpers import write

BREAKS = "import transformer_engine.jax as te\nte.MeshResource(a, b, c)\n"
TREE = {"a.py": BREAKS + "te.MeshResource(**axes)\n", "b.py": "(transformer_engine"}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(files, *options):
        write(".", files)
        return main(["audit", ".", *options]), *capsys.readouterr()

    return run


def test_the_json_is_pinned(run):
    status, printed, _ = run(TREE, "--format=json", "--from=2.6", "--to=2.14")
    document = json.loads(printed)
    (finding,), (unchecked,), (error,) = map(document.get, ["findings", "unchecked", "errors"])
    texts = finding.pop("edit"), *(x.pop("message") for x in (finding, unchecked, error))
    assert status == 2 and all(isinstance(text, str) and text for text in texts)
    assert document == {
        "version": 1,
        "from": "2.6.0.post1",
        "to": "2.14.1",
        "files": 1,
        "runs_on": list(VERSIONS),
        "findings": [
            dict(path="a.py", cell=None, line=2, column=1)
            | dict(rule="shifted-argument", severity="silent", first_broken="2.8.0")
            | dict(since="2.8.0", fix="--fix")
            | dict(works_on=list(VERSIONS[: VERSIONS.index("2.8.0")]))
        ],
        "unchecked": [dict(path="a.py", cell=None, line=3, column=1)],
        "errors": [dict(path="b.py")],
        "skipped": [],
        "fixes": [],
    }


def test_text(run):
    _, printed, _ = run(TREE)
    for words in (
        "Silently changes results:\na.py:2:1: [shifted-argument] ",
        "    Works on 1.10.0 to 2.7.0; breaks at 2.8.0.\n    Edit: ",
        "Unchecked:\na.py:3:1: ",
        "Could not check:\nb.py: cannot be parsed",
        f"1 finding (1 silent) up to TransformerEngine {VERSIONS[-1]}, 1 unchecked.",
        f"What could be checked runs on 1.10.0 to {VERSIONS[-1]}.",
    ):
        assert words in printed


def test_github(run):
    lines = run(TREE, "--format=github")[1].splitlines()
    assert [line.split("::")[1] for line in lines[:3]] == [
        "error file=a.py,line=2,col=1,title=te-compat%3A shifted-argument (silent)",
        "notice file=a.py,line=3,col=1,title=te-compat%3A unchecked",
        "error file=b.py,line=1,col=1,title=te-compat%3A could not check",
    ]


@pytest.mark.parametrize(
    ("options", "status"),
    [((), 1), (("--to", "2.7"), 0), (("--from", "v2.8.0+abc"), 0), (("--from=2.7", "--to=2.8"), 1)],
)
def test_exit_status(run, options, status):
    assert run({"a.py": TREE["a.py"]}, *options)[0] == status


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--to=latest"], "not a version"),
        (["--to=99.0"], "Upgrade te-compat"),
        (["--from=2"], "choose from 1.10.0"),
        (["--to=2.14.0.dev0"], "development build"),
        (["--from=2.12", "--to=2.9"], "later than"),
    ],
)
def test_a_bad_version_is_refused_with_its_mend(run, options, words):
    status, printed, error = run(TREE, *options)
    assert (status, printed) == (2, "") and words in error


@pytest.mark.parametrize("form", ["text", "json", "github"])
def test_names_from_the_tree_stay_text(run, form):
    name = "::error::\x1b[2J\n::stop,%0A\u202e" + os.fsdecode(b"\xff") + ".py"
    code = BREAKS + "te.MeshResource(**{'\\n::error::\\x1b': 1})"
    printed = run({name: code}, f"--format={form}")[1]
    assert all(line.isprintable() for line in printed.split("\n"))
    commands = [line for line in printed.split("\n") if line.lstrip().startswith("::")]
    assert len(commands) == (2 if form == "github" else 0)
    if form == "json":
        assert json.loads(printed)["findings"][0]["path"] == name
    if form == "github":
        assert "file=%3A%3Aerror%3A%3A\\x1b[2J%0A%3A%3Astop%2C%250A" in commands[0]


def hook_entries():
    lines = (ROOT / ".pre-commit-hooks.yaml").read_text().split("\n")
    return [line for line in lines if "entry:" in line]


def test_the_hook_as_a_process_imports_neither_jax_nor_te(tmp_path):
    write(tmp_path, {"é.py": BREAKS})
    entry, _ = hook_entries()
    done = subprocess.run(
        [sys.executable, "-Werror", "-Ximporttime", "-m", "te_compat", *shlex.split(entry)[2:]],
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "ascii"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1 and "\\xe9.py:2:1" in done.stdout
    assert "ast" in imported and not imported & {"jax", "numpy", "transformer_engine"}
