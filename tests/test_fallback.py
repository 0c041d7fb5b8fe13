"""By default, what the kernel cannot serve runs on "xla", with one warning that gives the cause."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from harness import checks
from harness.checks import Shape
from te_compat import FallbackWarning, UnsupportedError, fused_attention
from te_compat._src.dispatch import fallback
from te_compat._src.te import bindings
from tests.meshes import modern_context, shard_map

SMALL = Shape(batch=2, q_length=24, heads=2, qk_dim=16, extras={"sinks": (2,)})
IDS = np.int32([[1] * 5 + [2] * 16 + [0] * 3, [0] * 3 + [1] * 21])


@pytest.fixture(autouse=True)
def _nothing_said_yet(monkeypatch):
    monkeypatch.setattr(fallback, "_already_said", set())


@pytest.mark.te
@pytest.mark.parametrize(
    ("dtype", "options", "cause"),
    [("float32", {}, "float32 input"), ("bfloat16", {"logits_soft_cap": 2}, "logits_soft_cap")],
)
def test_a_call_without_a_kernel_is_right_and_warns_once(dtype, options, cause):
    operands, d_output = Shape(batch=2, q_length=24, dtype=dtype).draw()
    passes = checks.both_passes(checks.attention(None, **options))
    with pytest.warns(FallbackWarning, match=f"Not supported: {cause}") as said:
        program = checks.compiled("xla", passes, operands, IDS, d_output)
    assert len(said) == 1
    jax.eval_shape(lambda *x: passes(*x), operands, IDS, d_output)  # A warning would be an error.
    want = checks.expected(operands, d_output, IDS, **options)
    checks.assert_right(program(operands, IDS, d_output), *want)


@pytest.mark.te
def test_a_named_implementation_is_taken_at_its_word(monkeypatch):
    x = jax.ShapeDtypeStruct((2, 8, 2, 16), jnp.float32)

    def trace(implementation):
        return jax.eval_shape(lambda x: fused_attention(x, x, x, implementation=implementation), x)

    assert trace(("te", "xla")).shape == x.shape  # Any warning is an error here.
    for _ in range(2):  # As an error, the warning is not used up.
        with pytest.raises(FallbackWarning):
            trace(None)
    with pytest.raises(UnsupportedError, match="float32"):
        trace("te")
    monkeypatch.setenv("TE_COMPAT_IMPLEMENTATION", "te")
    with pytest.raises(UnsupportedError, match="float32"):
        trace(None)


@pytest.mark.te
@pytest.mark.usefixtures("a100")
def test_packed_cross_attention_over_8192_tokens_on_an_a100():
    x = jax.ShapeDtypeStruct((2, 8192, 32, 128), jnp.bfloat16)
    passes = checks.both_passes(checks.attention(None, is_causal=True, max_segments_per_seq=32))
    ids = (jax.ShapeDtypeStruct((2, 8192), jnp.int32),) * 2
    with pytest.warns(FallbackWarning, match="(?s)packed input on sm80.*at most 4"):
        assert jax.eval_shape(passes, dict(query=x, key=x, value=x), ids, x)["key"].shape == x.shape


@pytest.fixture
def _no_backward_kernel(monkeypatch, fresh_plans):
    gate = bindings.ask_gate
    monkeypatch.setattr(bindings, "ask_gate", lambda x: "no training" if x.backward else gate(x))


@pytest.mark.te
@pytest.mark.thorough
@pytest.mark.usefixtures("_no_backward_kernel")
@pytest.mark.parametrize("around", ["nothing", "remat and vmap", "shard_map"])
def test_without_a_backward_kernel_only_a_gradient_leaves_the_kernel(around):
    options = dict(is_causal=True, max_segments_per_seq=3, return_residual=True)
    attend = inner = checks.attention(None, **options)
    if around == "remat and vmap":

        def attend(operands, ids):
            mapped = jax.vmap(jax.checkpoint(inner), (None, 0))(operands, ids[None])
            return jax.tree.map(lambda x: x[0], mapped)
    elif around == "shard_map":
        specs = dict.fromkeys(("query", "key", "value"), P("x")) | {"sinks": P()}
        mesh = Mesh(np.array(jax.devices()[:2]), ("x",))
        attend = shard_map(inner, mesh=mesh, in_specs=(specs, P("x")), out_specs=P("x"))

    operands, d_output = SMALL.draw()
    arguments, want = (operands, IDS, d_output), checks.expected(operands, d_output, IDS, **options)
    forward = checks.compiled("te", checks.both_passes(attend, False), *arguments, backward=False)
    checks.assert_right(forward(*arguments), *want)
    with pytest.warns(FallbackWarning, match=r"(?s)backward; it said: .*no training"):
        both = checks.compiled("xla", checks.both_passes(attend), *arguments)
    checks.assert_right(both(*arguments), *want)


@pytest.mark.te
@pytest.mark.modelled
@pytest.mark.skipif(not (0, 6) <= jax.__version_info__ < (0, 7), reason="only JAX 0.6 refuses it")
def test_a_shard_map_over_some_axes_on_old_jax():
    operands, d_output = Shape(batch=2, q_length=24, heads=2, qk_dim=16).draw()
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
    mapping = dict(mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    passes = checks.both_passes(jax.shard_map(checks.attention(None), **mapping))
    with modern_context(mesh), pytest.warns(FallbackWarning, match="Map over all axes"):
        got = jax.jit(passes)(operands, IDS, d_output)
    checks.assert_right(got, *checks.expected(operands, d_output, IDS))


def test_the_warning_is_a_plain_one():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        fallback.warn(UnsupportedError("this", "that", "another", "Mend it."))
    copy = pickle.loads(pickle.dumps(said[0].message))
    assert isinstance(copy, FallbackWarning) and "Mend it." in str(copy)
