"""The demo, which is also the README's first command."""

import pytest

from harness import checks
from te_compat import demo
from te_compat._src import self_check


@pytest.mark.parametrize(
    "implementation",
    [
        pytest.param("xla", marks=pytest.mark.thorough),
        pytest.param("te", marks=[pytest.mark.te, pytest.mark.gpu]),
    ],
)
def test_it_says_what_ran(implementation, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo", "--implementation", implementation])
    status, printed = demo._main(), capsys.readouterr()
    if checks.has_backward(implementation):
        assert status == 0 and f'Ran implementation="{implementation}"' in printed.out
    else:
        assert status == 1 and "Not supported" in printed.err


@pytest.mark.thorough
def test_it_fails_when_documents_leak(monkeypatch, capsys):
    attend = self_check.fused_attention
    monkeypatch.setattr(
        self_check, "fused_attention", lambda **named: attend(**named | {"segments": None})
    )
    monkeypatch.setattr("sys.argv", ["demo", "--implementation", "xla"])
    assert demo._main() == 1 and "WRONG" in capsys.readouterr().out
