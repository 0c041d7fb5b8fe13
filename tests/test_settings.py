"""Our environment variables, our logger, and JAX's own debugging flags."""

import contextlib

import jax
import numpy as np
import pytest

from harness import checks
from harness.checks import Shape
from te_compat import ArgumentError, fused_attention, segment_descriptor, to_segment_ids
from te_compat._src import implementations as choosing
from tests import cases

OPERANDS, D_OUTPUT = Shape(batch=2, q_length=8).draw()
TOO_MANY = next(case for case in cases.BAD if case.name == "too many documents").ids[::-1]


@pytest.mark.parametrize(
    ("value", "names"), [("xla", ("xla",)), ("TE, xla", ("te", "xla")), (" te\n", ("te",))]
)
def test_the_variable_replaces_the_default_alone(monkeypatch, value, names):
    monkeypatch.setenv("TE_COMPAT_IMPLEMENTATION", value)
    assert choosing.read_implementations(None) == (names, False)
    assert choosing.read_implementations("xla") == (("xla",), False)


@pytest.mark.parametrize("name", ["TE_COMPAT_IMPLEMENTATION", "TE_COMPAT_DEBUG"])
def test_a_wrong_value_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "cudnn")
    with pytest.raises(ArgumentError, match=f"{name} must be"):
        fused_attention(**OPERANDS, segments=cases.GOOD[0].ids)


@pytest.mark.parametrize("through", ["ids", "descriptor"])
@pytest.mark.thorough
def test_debug_mode_explains_a_traced_bad_row(implementation, monkeypatch, capfd, through):
    monkeypatch.setenv("TE_COMPAT_DEBUG", "1")

    def attend(ids):
        segments = ids if through == "ids" else segment_descriptor(ids, max_segments_per_seq=3)
        return checks.attention(implementation, max_segments_per_seq=3)(OPERANDS, segments)

    assert np.isnan(checks.as_float(jax.jit(attend)(TOO_MANY))[1]).any()
    jax.effects_barrier()
    said = capfd.readouterr().err
    assert "row 1: 4 documents, limit 3. Raise max_segments_per_seq" in said and "row 0" not in said


def test_each_traced_call_logs_its_route_once(implementation, caplog):
    caplog.set_level("INFO", "te_compat")
    attend = jax.jit(checks.attention(implementation))
    for _ in range(2):
        attend(OPERANDS, None)
    (message,) = caplog.messages
    assert f'(2, 8, 4, 64) runs on "{implementation}"' in message


def test_a_default_of_xla_warns_when_it_is_lowered_for_a_gpu(monkeypatch):
    monkeypatch.setattr(choosing.loading, "is_modelled", lambda: False)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")

    def lower(platform, **options):
        traced = jax.jit(lambda x: fused_attention(**x, **options)).trace(OPERANDS)
        return traced.lower(lowering_platforms=(platform,))

    lower("cpu")
    lower("cuda", implementation="xla")
    with pytest.warns(UserWarning, match="lowered for one"):
        lower("cuda")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "flags",
    [
        [(jax.numpy_rank_promotion, "raise"), (jax.numpy_dtype_promotion, "strict")],
        [(jax.debug_nans, True), (jax.disable_jit, True)],
        [(jax.transfer_guard, "disallow")],
    ],
    ids=["promotion", "debug-nans", "transfers"],
)
@pytest.mark.parametrize("more", [{}, {"mask": np.tri(8, dtype=bool)}], ids=["ids", "mask"])
def test_jaxs_strict_flags_change_nothing(implementation, flags, more):
    shape = Shape(batch=2, q_length=8, extras={"sinks": (4,)})
    lengths = np.int32([[3, 2], [4, 4]])
    options = dict(more, is_causal=True, query_seq_lengths=np.int32([8, 7]), return_residual=True)
    operands, d_output = shape.draw()
    want = checks.expected(operands, d_output, cases.GOOD[0].ids, **options)
    attend = checks.attention(implementation, **options)
    passes = checks.both_passes(
        lambda x, lengths: attend(x, segment_descriptor(to_segment_ids(lengths=lengths, length=8))),
        checks.has_backward(implementation),
    )
    arguments = jax.device_put((operands, lengths, d_output))
    with contextlib.ExitStack() as stack:
        for flag, value in flags:
            stack.enter_context(flag(value))
        results = passes(*arguments), jax.jit(passes)(*arguments)
    for got in results:
        checks.assert_right(got, *want)
