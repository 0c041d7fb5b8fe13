"""TransformerEngine's own layers run over the model, through its JAX fallbacks."""

from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from harness import checks, raw_te
from te_compat import UnsupportedError
from te_compat._src.testing import native
from te_compat._src.testing.calls import kernel_calls
from tests import needs
from tests.testing import direct

pytestmark = [
    pytest.mark.te,
    pytest.mark.modelled,
    pytest.mark.filterwarnings("ignore:Transformer ?Engine logical axes:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:Pass mask to fused_attn:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:GSPMD sharding propagation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:`with mesh:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:Using unfused JAX softmax"),
    pytest.mark.filterwarnings("ignore:Scan loop is disabled"),
]

# With under 8 rows x heads, the unfused attention of the oldest releases drops its causal mask.
X = np.random.default_rng(0).normal(size=(2, 128, 32)).astype(np.float32)


@pytest.fixture(autouse=True)
def _guard():
    with raw_te.guard():
        yield


def layer(name, **fields):
    """Without the fields that this release lacks."""
    kind = getattr(raw_te.module("flax.module"), name)
    return kind(**{k: v for k, v in fields.items() if k in kind.__dataclass_fields__})


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)


def test_the_layers_without_attention_compute_what_they_should():
    @jax.jit
    def run(x):
        options = dict(transpose_batch_sequence=False, return_layernorm_output=False)
        layers = (
            layer("LayerNorm"),
            layer("DenseGeneral", features=4, use_bias=False),
            layer("LayerNormDenseGeneral", features=4, **options),
            layer("LayerNormMLP", intermediate_dim=8, activations=("relu",), **options),
        )
        results = []
        for each in layers:
            arguments = {"deterministic": True} if hasattr(each, "activations") else {}
            output, variables = each.init_with_output(jax.random.key(0), x, **arguments)
            results.append((jax.tree.leaves(output)[0], variables["params"]))
        return results, layer("Softmax", scale_factor=2.0).apply({}, x[None].astype("float16"))

    def kernel(params, name="kernel"):
        (array,) = jax.tree.leaves(params[name])
        return np.asarray(array).reshape(len(array), -1)

    (norm, dense, both, mlp), softmax = run(X)
    hidden = np.maximum(normalised(X) @ kernel(mlp[1], "wi_kernel"), 0)
    for got, want in (
        (norm[0], normalised(X)),
        (dense[0], X @ kernel(dense[1])),
        (both[0], normalised(X) @ kernel(both[1])),
        (mlp[0], hidden @ kernel(mlp[1], "wo_kernel")),
        (softmax[0], np.exp(2 * X) / np.exp(2 * X).sum(-1, keepdims=True)),
    ):
        np.testing.assert_allclose(got, want, atol=3e-3)


def test_a_transformer_layer_trains_as_it_does_with_unfused_attention(monkeypatch):
    block = raw_te.module("flax").TransformerLayer(
        hidden_size=32,
        mlp_hidden_size=64,
        num_attention_heads=4,
        mlp_activations=("gelu",),
        attention_dropout=0.0,
        enable_relative_embedding=False,
        transpose_batch_sequence=False,
        dtype=jnp.float16,
    )

    def gradient(fused):
        def loss(x):
            output, _ = block.init_with_output(jax.random.key(0), x, deterministic=True)
            return (output * X).sum()

        monkeypatch.setenv("NVTE_FUSED_ATTN", fused)
        with kernel_calls() as calls:
            return checks.as_float(jax.jit(jax.grad(loss))(X.astype(np.float16))), calls

    (fused, calls), (unfused, no_calls) = gradient("1"), gradient("0")
    assert [call.backward for call in calls] == [False, True] and no_calls == []
    np.testing.assert_allclose(fused, unfused, atol=0.03)


def test_fp8_runs_and_rounds_as_fp8_does():
    mlp = layer("LayerNormMLP", intermediate_dim=32, activations=("gelu",))

    def run():
        def apply(x):
            return mlp.init_with_output(jax.random.key(0), x, deterministic=True)[0][0]

        return np.asarray(jax.jit(apply)(X))

    te, exact = import_module("transformer_engine.jax"), run()
    autocast = getattr(te, "autocast", None) or te.fp8_autocast
    recipe = import_module("transformer_engine.common.recipe").DelayedScaling()
    with autocast(True, recipe, raw_te.module("sharding").MeshResource()):
        rounded = run()
    assert 0.01 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.15


def test_a_kernel_that_is_not_modelled_is_named():
    with pytest.raises(UnsupportedError, match="function get_norm_fwd_workspace_sizes"):
        native.module.get_norm_fwd_workspace_sizes(1)
    primitive = raw_te.module("cpp_extensions.softmax").ScaledSoftmaxFwdPrimitive.outer_primitive
    with pytest.raises(UnsupportedError, match="te_scaled_softmax_forward"):
        primitive.bind(jnp.ones((1, 4, 32, 32), jnp.float16), scale_factor=1.0)


@pytest.mark.parametrize("strategy", ["ALL_GATHER", "RING"])
@needs.descriptor
def test_its_own_context_parallelism(strategy, monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_RING_ATTENTION_USE_SCAN", "0")
    shape = checks.Shape(batch=1, q_length=512, heads=2, qk_dim=8)
    operands, d_output = shape.draw()
    mesh = Mesh(np.array(jax.devices()[:2]), "cp")
    sharded = jax.device_put((operands, d_output), NamedSharding(mesh, PartitionSpec(None, "cp")))
    options = dict(
        context_parallel_axis="cp",
        context_parallel_strategy=raw_te.module().CPStrategy[strategy],
    )
    with mesh, raw_te.guard(cp_resource="cp"), kernel_calls() as calls:
        got = direct.both_passes(direct.attend, sharded[0], None, sharded[1], **options)
    checks.assert_right(got, checks.expected(operands, d_output, shape.unpacked_ids())[0])
    assert max(call.query_shape[1] for call in calls) <= 256
