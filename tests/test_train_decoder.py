"""The decoder example: what it reads and learns, what it generates, and its step of GRPO."""

from functools import partial
from importlib import import_module

import jax
import numpy as np
import pytest

from te_compat import fused_attention
from te_compat._src import reference
from tests import needs

pytestmark = pytest.mark.thorough
TEXT = "First paragraph,\nin two lines.\n\nSecond: café.\n \n\n    Third.\n"
PARAGRAPHS = [b"First paragraph,\nin two lines.", "Second: café.".encode(), b"    Third."]
SINKS = "--sinks", "--window", "8"
_trained = {}


@pytest.fixture
def example(monkeypatch):
    module = import_module("examples.train_decoder")
    small = module.Size(32, 32, 1, 16, length=64, batch=2, steps=30, learning_rate=1e-2)
    monkeypatch.setitem(module.SIZES, "tiny", small)
    return module


@pytest.fixture
def trained(example, tmp_path):
    """The model and its losses after training with these options, which each does only once."""

    def train(*options):
        if options not in _trained:
            (tmp_path / "a.txt").write_text(f"{TEXT}\n" * 4, encoding="utf-8")
            _trained[options] = example.main(
                ["--text", str(tmp_path), "--implementation=xla", *options]
            )
        return _trained[options]

    return train


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_files_give_the_same_paragraphs_however_they_were_saved(
    example, tmp_path, encoding, line_end
):
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert list(example.read_documents(tmp_path)) == PARAGRAPHS


def test_other_files_are_named_and_hidden_ones_passed_over(example, tmp_path, capsys):
    for name, content in {"deep/a": TEXT.encode(), ".git/b": b"x", "c.png": b"\x89PNG\0"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert list(example.read_documents(tmp_path)) == PARAGRAPHS
    assert "c.png" in capsys.readouterr().out


def test_packing_loses_no_byte_and_cuts_only_what_no_row_holds(example):
    tokens, ids = example.pack([b"abc", b"de", b"fghijklm", b"n"], 6)
    found = [
        bytes(text[start : start + length].tolist())
        for text, row in zip(tokens, ids, strict=True)
        for _, start, length in reference.documents(row)
    ]
    assert found == [b"abc", b"de", b"fghijk", b"lm", b"n"] and len(ids) == 3


def test_the_default_text_is_megabytes_of_paragraphs(example):
    documents = list(example.read_documents())
    assert len(documents) > 10_000 and sum(map(len, documents)) > 4_000_000


def test_a_packed_row_has_the_loss_of_its_documents_apart(example):
    size = example.SIZES["tiny"]
    parameters = example.initialise(size, jax.random.key(0))
    attend = partial(fused_attention, is_causal=True, implementation="xla")
    loss = jax.jit(partial(example.mean_loss, size, attend, parameters))
    documents = b"one document", b"and one more"
    apart = [loss(*example.pack([text], size.length)) for text in documents]
    assert loss(*example.pack(documents, size.length)) == pytest.approx(np.mean(apart), rel=2e-3)


@pytest.mark.parametrize("options", [(), SINKS], ids=["plain", "sinks"])
def test_it_learns(trained, options):
    _, losses = trained(*options)
    assert len(losses) == 30 and losses[-1] < losses[0] / 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "{}/missing"], "is not a folder"),
        (["--text", "{}"], "there is no text"),
        (["--steps", "0"], "1 or more"),
    ],
)
def test_bad_input_is_named(example, tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit):
        example.main([word.format(tmp_path) for word in arguments])
    assert message in capsys.readouterr().err


def test_a_cache_generates_the_tokens_that_whole_rows_give(example, trained, implementation):
    from examples import generate

    model, _ = trained(*SINKS)
    model = model._replace(attend=partial(model.attend, implementation=implementation))
    prompts = [b"First paragraph,\nin", b"Sec"]
    found = generate.generate(model, prompts, 8)
    assert len(set(found[0].tolist())) > 3
    for prompt, tokens in zip(prompts, found, strict=True):
        row = np.int32([[*prompt, *tokens]])
        logits = jax.jit(partial(example.logits_of, *model))(row, None)
        assert logits[0, len(prompt) - 1 : -1].argmax(axis=1).tolist() == tokens.tolist()


@needs.backward
def test_a_shared_prompt_has_the_gradients_of_repeated_ones(example, implementation):
    from examples import grpo

    size, rng = example.SIZES["tiny"], np.random.default_rng(0)
    attend = partial(fused_attention, is_causal=True, implementation=implementation)
    model = example.Model(size, attend, example.initialise(size, jax.random.key(0)))
    group = rng.integers(256, size=21), rng.integers(256, size=(3, 5)), np.float32([1, -2, 1])
    shared, repeated = (grpo.gradients(model, way, *group) for way in (grpo.shared, grpo.repeated))
    assert grpo.difference(shared, repeated) < 0.02

    def without_branches(*arrays, branches):
        return attend(*arrays)

    leaking = grpo.gradients(model._replace(attend=without_branches), grpo.shared, *group)
    assert grpo.difference(leaking, repeated) > 0.1


def test_a_step_of_grpo_favours_the_better_completions(example, trained, monkeypatch):
    from examples import grpo

    found = trained()
    monkeypatch.setattr(example, "main", lambda _: found)
    before, after = grpo.main()
    assert after < before
