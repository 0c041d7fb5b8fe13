"""Turning the patch on and off, in this process and from the command line."""

import inspect
import subprocess
import sys
from functools import partial

import jax
import pytest

import te_compat
from harness import raw_te
from te_compat import ArgumentError
from te_compat._src.cli import main
from te_compat._src.patch import in_place
from tests.patch import calls
from tests.test_installation import ROOT, python

REPORT = """
import transformer_engine.jax.flax as flax
from transformer_engine.jax.attention import fused_attn
print(hasattr(fused_attn, "te_compat_unpatched"), flax.TransformerLayer().mlp_activations[0])
"""


def snapshot():
    """Every attribute of what the patch changes, two levels deep."""
    found = {}
    for module in map(raw_te.module, ("attention", "flax.transformer", "flax.module")):
        for name, value in vars(module).items():
            found[module, name] = value
            if getattr(value, "__module__", "") == module.__name__:
                for key, member in [("", value), *getattr(value, "__dict__", {}).items()]:
                    inner = inspect.unwrap(member) if inspect.isfunction(member) else member
                    code = getattr(getattr(inner, "__func__", inner), "__code__", None)
                    if key == "__dataclass_fields__":  # Flax copies them for each subclass.
                        member = [(field.name, field.default) for field in member.values()]
                    found[module, name, key] = member, code
    return found


@pytest.mark.te
def test_it_stays_until_every_call_is_undone_and_then_leaves_nothing():
    te, before = raw_te.module(), snapshot()
    signature = inspect.signature(te.fused_attn)
    first = te_compat.patch()
    with te_compat.patch("2.4") as second:
        second.undo()
    assert snapshot() != before and inspect.signature(te.fused_attn) == signature
    first.undo()
    assert snapshot() == before


@pytest.mark.te
@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
def test_what_was_bound_or_traced_before_is_served(plans, monkeypatch):
    import flax.linen as nn

    monkeypatch.setenv("NVTE_FUSED_ATTN", "1")
    kind = nn.remat(raw_te.module("flax").DotProductAttention)
    layer = kind(64, 4, 4, dtype=calls.D_OUTPUT.dtype, transpose_batch_sequence=False)
    function = jax.jit(partial(calls.through(layer), described=None))
    with raw_te.guard():
        function.lower(calls.OPERANDS)
        assert not plans
        with te_compat.patch():
            function.lower(calls.OPERANDS)
        traced = len(plans)
        function.lower(calls.OPERANDS)
    assert len(plans) == traced > 0


def test_a_function_with_a_closure_is_redirected_too():
    step = 1

    def function(x, *, y=2):
        return x + y + step

    with in_place.Changes() as changes:
        changes.redirect(function, lambda own: lambda x: -own(x))
        assert function(1) == -4
    assert function(1) == 4


@pytest.mark.parametrize(
    ("value", "message"),
    [(2.1, "As a number"), ("25.04", "not a release"), ("2.10.0.dev0", "development build")],
)
def test_written_for_must_be_a_release(value, message):
    with pytest.raises(ArgumentError, match=message):
        te_compat.patch(value)


def test_it_imports_neither_jax_nor_te():
    python(
        "import sys, te_compat\n"
        "finders = list(sys.meta_path)\n"
        "with te_compat.patch('2.9'):\n"
        "    assert not {'jax', 'transformer_engine'} & set(sys.modules)\n"
        "assert sys.meta_path == finders"
    )


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.thorough
def test_it_waits_for_the_import_even_if_the_model_comes_later():
    start = "import te_compat.testing; te_compat.patch('2.9'); te_compat.testing.install()"
    assert python(start + REPORT, "-W", "ignore") == "True relu\n"


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.thorough
def test_run_patches_over_the_model():
    command = "-m", "te_compat", "run", "--patch", "--written-for", "2.9", "-c", REPORT
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "True relu\n", done.stderr


@pytest.mark.thorough
def test_the_command_reaches_the_program_and_its_children(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import subprocess, sys\n"
        "from te_compat._src.patch import switch\n"
        "print([call._written_for for call in switch._calls], sys.argv[1:], flush=True)\n"
        "sys.exit(subprocess.call([sys.executable, __file__]) if sys.argv[1:] else 7)\n"
    )
    command = "-m", "te_compat", "patch", "--written-for", "2.9", script, "--written-for", "-I"
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "['2.9'] ['--written-for', '-I']\n['2.9'] []\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["patch"], "name a script"),
        (["patch", "--written-for=3.7", "-m", "json"], "not a release"),
        (["patch", "sh", "-c", "python train.py"], "is no Python program"),
        (["patch", "python", "-W", "error", "-uI", "train.py"], "-I would keep the patch out"),
        (["run", "--written-for", "2.9", "-m", "json"], "Add --patch"),
    ],
)
def test_a_command_that_would_run_unpatched_is_refused(words, message, capsys, monkeypatch):
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("it ran"))
    assert main(words) == 2
    assert message in capsys.readouterr().err
