"""Finding releases that the table lacks, and what changed in them."""

from matrix import new_releases
from te_compat._src.testing.releases import BY_VERSION


def test_only_unknown_releases_are_missing():
    published = ["2.100.0", "1.9.0", "2.6.0", "2.16.2", *BY_VERSION]
    assert new_releases.missing(published) == ["2.16.2", "2.100.0"]
    assert new_releases.predecessor("2.16.2") == "2.16.1"


def test_changed_signatures_are_listed(tmp_path):
    for name, text in {
        "old": "def f(a, b=1): ...\nclass Layer(Module):\n  fused: bool = False\ndef _g(): ...",
        "new": "def f(a, b=1, *, c): ...\nclass Layer(Module):\n  fused: bool = True",
    }.items():
        (tmp_path / name / "transformer_engine/jax").mkdir(parents=True)
        (tmp_path / name / "transformer_engine/jax/attention.py").write_text(text)
    assert new_releases.changes(tmp_path / "old", tmp_path / "new") == [
        "+attention.py: f(c)",
        "-attention.py: Layer(fused=False)",
        "+attention.py: Layer(fused=True)",
    ]
