"""The suite can fail: TransformerEngine's own calls break where the documentation says they do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks, raw_te
from harness.checks import Shape
from harness.environment import current
from te_compat._src.testing import kernel, native
from tests import cases, needs

pytestmark = pytest.mark.te

OPERANDS, D_OUTPUT = Shape(batch=2, q_length=8).draw()
WRONG = {
    "corpus numbers",
    "counted across rows",
    "descending",
    "id used twice",
    "numbered from 0",
    "0 and -1",
    "counted from 0",
    "too many documents",
    "no limit",
}


def attend(operands, ids):
    positions = jnp.broadcast_to(jnp.arange(8), ids.shape)
    described = raw_te.make_descriptor(
        "from_segment_ids_and_pos", segment_ids=ids, segment_pos=positions
    )
    return raw_te.fused_attn(operands, described, 3)


def on(device, backward):
    passes = jax.jit(checks.both_passes(attend, backward))

    def run(ids):
        with raw_te.guard():
            return passes(*jax.device_put((OPERANDS, ids, D_OUTPUT), device))

    return run


def test_the_descriptor_came_with_2_1():
    assert raw_te.has_descriptor() != current.before("2.1")


@needs.descriptor
def test_ids_without_positions_break_at_2_12_and_again_at_2_14():
    factory, ids = (
        raw_te.module().SequenceDescriptor.from_segment_ids_and_pos,
        jnp.ones((1, 4), int),
    )
    if current.before("2.12"):
        assert factory(ids, None).segment_pos[0].tolist() == [[0, 1, 2, 3]]
        return
    error, words = (TypeError, "is_thd") if current.before("2.14") else (ValueError, "segment_pos")
    with pytest.raises(error, match=words):
        factory(ids, None)


@needs.descriptor
def test_the_two_flags_work_on_2_12_and_2_13_alone():
    factory, ids = (
        raw_te.module().SequenceDescriptor.from_segment_ids_and_pos,
        jnp.ones((1, 4), int),
    )
    flags = dict(is_thd=True, is_segment_ids_reordered=False)
    if current.before("2.14") and not current.before("2.12"):
        assert factory(ids, None, **flags).segment_pos[0].tolist() == [[0, 1, 2, 3]]
    else:
        with pytest.raises(TypeError, match="is_thd"):
            factory(ids, None, **flags)


@pytest.mark.modelled
@needs.descriptor
def test_raw_ids_give_wrong_numbers_without_an_error():
    run = on(jax.devices()[0], backward=False)

    def is_wrong(case):
        pad_id = -1 if case.name == "counted from 0" else case.pad_id
        want, _ = checks.expected(OPERANDS, D_OUTPUT, case.ids, is_causal=True, pad_id=pad_id)
        error = np.abs(checks.as_float(run(case.ids)["output"]) - want["output"]).max()
        return not error < 0.1

    wrong = {case.name for case in cases.CASES if is_wrong(case)}
    # Whether -1 passes for padding differs from release to release.
    assert wrong - {"padded with -1", "0 and -1"} == WRONG - {"0 and -1"}


@needs.own_axis_names
@pytest.mark.nvidia
@needs.te_from("2.10", "a sink")
@needs.backward
def test_the_raw_sink_gradient_is_short_by_the_factor_exp_of_the_sink():
    shape = Shape(batch=2, q_length=8, extras={"sinks": (4,)})
    operands, d_output = shape.draw()
    full = raw_te.make_descriptor("from_seqlens", seqlens=jnp.int32([8, 8]))
    passes = checks.both_passes(
        lambda *arguments: raw_te.fused_attn(*arguments, 1, layout="BSHD_BSHD_BSHD")
    )
    with raw_te.guard():
        got = jax.jit(passes)(operands, full, d_output)
    want, _ = checks.expected(operands, d_output, shape.unpacked_ids(), is_causal=True)
    assert np.abs(got["sinks"] - want["sinks"]).max() > 0.5
    checks.assert_right(got, want | {"sinks": want["sinks"] / np.exp(operands["sinks"])})


@pytest.mark.gpu
@needs.descriptor
def test_the_modelled_kernel_agrees_with_the_real_one_when_wrong_too(record_property):
    """The model goes first, and spans that it rejects never reach the GPU."""
    machine = native.ModelledMachine(current.release, current.cudnn)
    kernel.register(raw_te.module("cpp_extensions.attention"), machine)
    backward = checks.has_backward("te")
    modelled, real = on(jax.devices("cpu")[0], backward), on(jax.devices()[0], backward)
    agree = {"right": [], "wrong": []}
    for case in cases.CASES:
        model = jax.tree.map(checks.as_float, modelled(case.ids))
        if np.isnan(model["output"]).any():
            continue
        checks.assert_right(real(case.ids), model)
        want, _ = checks.expected(OPERANDS, D_OUTPUT, case.ids, is_causal=True, pad_id=case.pad_id)
        is_right = np.abs(model["output"] - want["output"]).max() < 0.1
        agree["right" if is_right else "wrong"].append(case.name)
    assert len(agree["right"]) >= 5 and len(agree["wrong"]) >= 3, agree
    record_property("model_agrees", {verdict: len(names) for verdict, names in agree.items()})
