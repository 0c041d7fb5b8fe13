"""One launch of the backward kernel takes fewer than 65,536 rows or slots. More run in pieces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks
from harness.checks import Shape
from harness.environment import current
from te_compat import testing
from te_compat._src.te import known_faults

pytestmark = [pytest.mark.te, pytest.mark.nvidia]


def ids_of(batch, length, size):
    """Documents of `size` tokens, and a little padding."""
    row = np.where(np.arange(length) < length - 5, np.arange(length) // size + 1, 0)
    return np.tile(row.astype(np.int32), (batch, 1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        (Shape(64, 1024, heads=2), 8, {}),
        (Shape(1024, 128, heads=1), 2, dict(max_segments_per_seq=64)),
        (Shape(1, 70_016, heads=1), 2, dict(return_residual=True)),
        (Shape(70_000, 16, heads=1, qk_dim=16), None, {}),
        (Shape(1016, 128, heads=1), 2, dict(max_segments_per_seq=64)),
        (Shape(4100, 16, heads=16, qk_dim=16, extras={"bias": (4100, 16, 16, 16)}), None, {}),
    ],
    ids=["no-limit", "limit", "one-row", "unpacked", "the-most", "bias-for-each-row"],
)
def test_on_the_real_kernel(shape, size, options):
    operands, d_output = shape.draw()
    arguments = operands, size and ids_of(shape.batch, shape.q_length, size), d_output
    got, want = (
        checks.prepared(name, *arguments, is_causal=True, **options)(*arguments)
        for name in ("te", "xla")
    )
    checks.assert_right(got, jax.tree.map(checks.as_float, want))


@pytest.mark.modelled
@pytest.mark.thorough
def test_the_default_call_of_64_rows_of_1024_tokens():
    """The model refuses to compile a launch that is too large."""
    x = jax.ShapeDtypeStruct((64, 1024, 1, 16), jnp.bfloat16)
    ids = jax.ShapeDtypeStruct((64, 1024), jnp.int32)
    checks.prepared("te", dict(query=x, key=x, value=x), ids, x, is_causal=True)


@pytest.fixture
def small_launches(monkeypatch):
    monkeypatch.setattr(known_faults, "MOST_SLOTS", 6)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.thorough
@pytest.mark.usefixtures("small_launches")
@pytest.mark.parametrize(
    ("shape", "size", "options", "launches"),
    [
        (Shape(5, 24, heads=2), 7, dict(max_segments_per_seq=3), 3),
        (Shape(2, 24, heads=2, extras={"sinks": (2,)}), 2, dict(max_segments_per_seq=10), 4),
        (Shape(7, 24, heads=2), None, dict(query_seq_lengths=np.arange(7) * 4), 2),
        (Shape(7, 24, heads=2, extras={"bias": (1, 2, 24, 24)}), None, {}, 2),
        (Shape(4, 24, heads=2, extras={"bias": (4, 2, 24, 24)}), None, {}, 2),
        (Shape(7, 24, heads=2), 7, dict(mask=np.tri(24, dtype=bool)), 2),
    ],
    ids=["rows", "slots", "padded", "shared-bias", "bias-for-each-row", "mask"],
)
def test_pieces_give_the_result_of_the_whole(shape, size, options, launches):
    options = dict(options, is_causal=True, return_residual=True)
    operands, d_output = shape.draw()
    ids = size and ids_of(shape.batch, shape.q_length, size)
    program = checks.prepared("te", operands, ids, d_output, **options)
    with testing.kernel_calls() as calls:
        got = program(operands, ids, d_output)
    segments = shape.unpacked_ids() if ids is None else ids
    checks.assert_right(got, *checks.expected(operands, d_output, segments, **options))
    assert len(calls) == 2 * launches * (current.kernel == "modelled")


@pytest.mark.thorough
@pytest.mark.usefixtures("small_launches")
@pytest.mark.parametrize("size", [32, 2], ids=["few-slots", "all-slots"])
def test_each_piece_keeps_its_dropout_mask(monkeypatch, size):
    """The output is linear in the value, so its gradient shows the mask of the backward pass."""
    monkeypatch.setattr(known_faults, "MOST_SLOTS", 40)
    operands, d_output = Shape(2, 64, heads=2).draw()
    arguments = operands, ids_of(2, 64, size), d_output
    dropout = dict(dropout_rate=0.5, dropout_key=jax.random.key(0))
    got = jax.tree.map(checks.as_float, checks.prepared("te", *arguments, **dropout)(*arguments))
    forward = (got["output"] * checks.as_float(d_output)).sum(axis=1)
    backward = (got["value"] * checks.as_float(operands["value"])).sum(axis=1)
    assert np.abs(forward - backward).max() < 0.02 * np.abs(forward).max()
