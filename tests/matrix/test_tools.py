"""The tools behind the nox sessions."""

import pytest

from matrix import ROOT
from matrix.mutations import MUTATIONS


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.file)
def test_each_mutation_still_changes_one_place(mutation):
    source = (ROOT / "te_compat" / "_src" / mutation.file).read_text()
    assert source.count(mutation.old) == 1, mutation.workaround
    compile(source.replace(mutation.old, mutation.new), mutation.file, "exec")
