"""The tools behind the nox sessions."""

import json

import pytest

from matrix import ROOT, support
from matrix.mutations import MUTATIONS


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.file)
def test_each_mutation_still_changes_one_place(mutation):
    source = (ROOT / "te_compat" / "_src" / mutation.file).read_text()
    assert source.count(mutation.old) == 1, mutation.workaround
    compile(source.replace(mutation.old, mutation.new), mutation.file, "exec")


def test_the_support_page_claims_no_more_than_the_records(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "RESULTS", tmp_path)
    common = dict(passed=True, jax="1", cudnn=[9, 19], device="H100", selection="te", commit="abc")
    for tier, name, record in [
        ("cpu", "2.18.0", dict(features={"a": "native", "b": "polyfilled", "c": "refused cap"})),
        ("cpu", "2.19.0", dict(features={"a": "native"}, passed=False)),
        ("cpu", "2.20.2", dict(features={"a": "native"}, represented_by="2.21.0")),
        ("cpu", "2.21.0", dict(features={"a": "native", "b": "native", "c": "polyfilled"})),
        ("gpu", "2.21.0-cudnn9.19", dict(features={"a": "polyfilled", "b": "forward 2.17"})),
        ("gpu", "2.21.0-cudnn9.9", dict(features={"a": "native"}, cudnn=[9, 9], passed=False)),
    ]:
        (tmp_path / tier).mkdir(exist_ok=True)
        record["release"] = name.partition("-")[0]
        (tmp_path / tier / f"{name}.json").write_text(json.dumps(common | record))
    page = support.render()
    assert "| Feature | 1.10.0 to 2.17.1 | 2.18.0 |\n" in page
    assert "| a | - | model |\n| b | - | model+ |\n| c | - | no [2] |\n" in page
    assert "| a | FAILED | model | GPU+ |\n| b | FAILED | (model) | fwd [1] |\n" in page
    assert "| c | FAILED | (model+) | model+ |" in page
    runs = "| 9.9 | 2.21.0 | H100, jax 1 | `abc` | FAILED | - |\n| 9.19 | 2.21.0 | H100, jax 1 |"
    assert runs in page
