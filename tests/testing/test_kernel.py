"""The modelled kernel is strict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_compat._src.jax_ext import versions as _jax
from tests import checks, raw_te
from tests.checks import Shape

pytestmark = [pytest.mark.te, pytest.mark.modelled]

OPERANDS, _ = Shape(batch=2, q_length=8, qk_dim=8).draw()


def attend(lengths, offsets, limit=2):
    described = raw_te.make_descriptor(
        "from_seqlens_and_offsets", seqlens=lengths, seq_offsets=offsets
    )
    return raw_te.fused_attn(OPERANDS, described, limit)


if raw_te.has_descriptor():

    def test_spans_that_overlap_or_leave_the_buffer_spoil_every_result():
        with raw_te.guard():
            run = jax.jit(attend)
            offsets = np.int32([[0, 4, -1], [0, 4, -1]])
            for lengths, is_valid in (
                ([4, 4, 4, 4], True),
                ([5, 3, 4, 4], False),
                ([4, 4, 4, 5], False),
            ):
                output = checks.as_float(run(np.int32(lengths).reshape(2, 2), offsets))
                assert np.isfinite(output).all() if is_valid else np.isnan(output).all()

    def test_a_buffer_of_the_wrong_size_or_dtype_raises():
        lengths, offsets = [[4, 4]] * 2, [[0, 4, -1]] * 2
        with raw_te.guard():
            with pytest.raises(AssertionError, match="lengths must hold 7 values"):
                jax.jit(attend, static_argnums=2).lower(jnp.array(lengths), jnp.array(offsets), 3)
            with _jax.enable_x64(True), pytest.raises(AssertionError, match="must be int32"):
                jax.jit(attend).lower(jnp.array(lengths), jnp.array(offsets))
