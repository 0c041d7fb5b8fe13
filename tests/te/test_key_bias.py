"""A bias or mask over keys alone, which the kernel gets in spare head dimensions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness import checks
from harness.checks import Shape
from te_compat import UnsupportedError
from te_compat._src.mask import KeyRanges
from te_compat._src.te import levels

pytestmark = pytest.mark.te

SPARE = "the keys' bias or mask in spare head dimensions"
KEYS = np.arange(136, dtype=np.float32)
IDS = np.int32([np.repeat([1, 2, 0], [60, 70, 6]), np.repeat([0, 1], [9, 127]), [5] * 136])
SHOWN = (np.random.default_rng(0).random((3, 1, 1, 136)) < 0.7) & (KEYS >= 20)


@pytest.fixture
def implementation():
    return "te"


@pytest.mark.parametrize(
    ("dtype", "size"), [("bfloat16", 128), pytest.param("float16", 64, marks=pytest.mark.thorough)]
)
def test_packed_alibi_keeps_its_precision(plans, record_outcome, dtype, size):
    operands, d_output = Shape(kv_heads=2, qk_dim=size, dtype=dtype).draw()
    operands["bias"] = 9000 + np.float32([0.84, 0.3, 0.01, -0.1])[:, None, None] * KEYS
    checks.checked("te", operands, d_output, IDS, {}, is_causal=True, max_segments_per_seq=2)
    assert SPARE in plans[-1].polyfills
    record_outcome("bias over keys")


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.thorough)])
def test_an_attention_mask_hides_keys_and_what_they_hold(plans, record_outcome, dtype):
    options = dict(is_causal=True, return_residual=True, return_max_logit=True)
    checks.checked("te", *Shape(kv_heads=2, dtype=dtype).draw(), None, dict(mask=SHOWN), **options)
    assert SPARE in plans[-1].polyfills
    record_outcome("mask over keys")


@pytest.mark.thorough
@pytest.mark.parametrize("extras", [{}, {"sinks": (4,)}], ids=len)
def test_a_head_whose_keys_are_all_hidden_gives_zero_beside_one_that_sees(extras):
    operands, d_output = Shape(kv_heads=2, extras=extras).draw()
    operands["bias"] = np.where(np.c_[[0, 70, 30, 136]] > KEYS, -np.inf, KEYS / 9)[:, None].astype(
        "f"
    )
    options = dict(is_causal=True, max_segments_per_seq=2, return_residual=True)
    checks.checked("te", operands, d_output, IDS, {}, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("logits", [1, 40])
def test_a_huge_bias_on_all_keys_of_a_query_changes_nothing(logits):
    """Beside a key of a higher level it leaves no weight, even if the logits are thousands."""
    operands, d_output = Shape(batch=1, kv_heads=2, dtype="float16").draw()
    for name in "query", "key":
        operands[name] *= logits
    level = np.repeat([0, 1, 2, 3, 1], [20, 20, 20, 20, 56])
    bias = np.float32([jnp.finfo("float32").min, -2e9, -1e9, 0])[level]
    highest = np.where(np.tri(136) - np.tri(136, k=-31), level, 0).max(axis=1, keepdims=True)
    options = dict(is_causal=True, local_window_size=(30, 0))
    want, _ = checks.expected(
        operands, d_output, np.ones((1, 136)), mask=level == highest, **options
    )
    given = operands | {"bias": bias}, None, d_output
    got = checks.prepared("te", *given, **options)(*given)
    names = ["output"] if logits > 1 else set(got) - {"bias"}
    checks.assert_right({name: got[name] for name in names}, want)


@pytest.mark.thorough
def test_only_a_query_whose_whole_bias_is_too_low_for_float32_gets_nan():
    operands, d_output = Shape(batch=2, q_length=400, heads=1).draw()
    operands["bias"] = np.float32([1000, -1000]).reshape(2, 1, 1, 1) * np.arange(400, dtype="f")
    output = jax.jit(checks.attention("te", is_causal=True))(operands, None)
    is_nan = np.isnan(checks.as_float(output)).all(axis=(2, 3))
    assert np.array_equal(is_nan, [np.arange(400) < 399 - 2**18 / 1000, [False] * 400])
    want, _ = checks.expected(operands, d_output, np.ones((2, 400)), is_causal=True)
    checks.assert_right({"output": output}, want, rows=~is_nan)


@pytest.mark.thorough
@pytest.mark.modelled
def test_a_bias_over_too_many_keys_is_left_to_xla():
    x = jax.ShapeDtypeStruct((1, 2**16, 2, 64), jnp.float16)
    operands = dict(query=x, key=x, value=x, bias=jax.ShapeDtypeStruct((2**16,), jnp.float32))
    with pytest.raises(UnsupportedError, match="rows are too long"):
        jax.eval_shape(checks.attention("te"), operands, None)


@pytest.mark.thorough
def test_an_a100_takes_the_next_best_route_where_heads_cannot_grow(a100, plans):
    for size in 64, 128:
        operands, d_output = Shape(kv_heads=2, qk_dim=size, extras={"sinks": (4,)}).draw()
        options = dict(is_causal=True, max_segments_per_seq=2, mask=SHOWN)
        checks.checked("te", operands, d_output, IDS, {}, **options)
        assert size == 128 or SPARE in plans[-1].polyfills


@pytest.mark.thorough
@pytest.mark.modelled
def test_the_largest_entry_of_every_range_is_found():
    values = np.random.default_rng(0).normal(size=(1, 16, 2)).astype(np.float32)
    first, stop = np.triu_indices(17, 1)
    found = jax.jit(levels.largest_in)(values, [KeyRanges(first[None], stop[None])])
    assert np.array_equal(found[0], [values[0, a:b].max(axis=0) for a, b in np.c_[first, stop]])
