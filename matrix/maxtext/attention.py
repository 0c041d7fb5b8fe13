"""Compare the port's output and gradients with those of MaxText's own `dot_product`.

    te-compat run --te 2.13 -m matrix.maxtext.attention [--unchanged] [CASE ...]

With --unchanged, it is MaxText's own `cudnn_flash_te` that is compared.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np

from matrix import maxtext
from te_compat import testing

_LENGTHS = [[50, 3, 40, 20], [128]]
_IMAGES = np.zeros((2, 128), bool)
_IMAGES[0, 5:25] = _IMAGES[0, 60:70] = _IMAGES[1, 30:90] = True
_WINDOW = dict(attention_type="local_sliding", sliding_window_size=8)
_SINKS = np.float32([-1, 0, 2, 4])
# The fields of MaxText's AttentionOp, and the arguments of its call.
CASES = {
    "causal": ({}, {}),
    "no-limit": ({}, {}),
    "window": (_WINDOW, {}),
    "chunks": (dict(attention_type="chunk", chunk_attn_window_size=32), {}),
    "soft-cap": (dict(attn_logits_soft_cap=1.0), {}),
    "sinks": ({}, dict(sinks=_SINKS)),
    "window-sinks": (_WINDOW, dict(sinks=_SINKS)),
    "full": (dict(attention_type="full"), {}),
    "images": ({}, dict(bidirectional_mask=_IMAGES)),
    "window-images": (_WINDOW, dict(bidirectional_mask=_IMAGES)),
    "max-logits": ({}, dict(record_max_logits=True)),
    "prefill": ({}, dict(model_mode="prefill")),
    "chunked-prefill": (_WINDOW, dict(model_mode="prefill", previous_chunk=np.zeros((2, 48)))),
    "decoding": ({}, dict(model_mode="autoregressive", sinks=_SINKS)),
}
# With hardware=gpu, MaxText refuses its own default limit of -1. With this it passes it on.
_OPTIONS = {"no-limit": dict(hardware="gpu_multiprocess", max_segments_per_seq=-1)}
TOLERANCE = 0.02
"""The largest error that counts as bf16's rounding, as a share of the array's largest value."""


def batch():
    """Ids, positions, and the query, key, value and cotangent. All four are zero at padding."""
    ids, positions = np.zeros((2, 2, 128), np.int32)
    for row, sizes in enumerate(_LENGTHS):
        ids[row, : sum(sizes)] = np.repeat(np.arange(len(sizes)) + 1, sizes)
        positions[row, : sum(sizes)] = np.concatenate([np.arange(size) for size in sizes])
    draw = np.random.default_rng(0)
    arrays = [
        draw.normal(0, deviation, (2, 128, heads, 64)) * (ids > 0)[..., None, None]
        for heads, deviation in [(4, 0.25), (2, 1), (2, 1), (4, 1)]
    ]
    return ids, positions, [array.astype(jnp.bfloat16) for array in arrays]


def with_cache(query, key, value, ids, arguments):
    """The queries of this step, and MaxText's two caches."""
    if arguments["model_mode"] == "autoregressive":
        in_use = (
            np.int32(np.arange(64) < np.c_[[50, 64]]),
            np.int32(np.arange(64) % 60 < [[9], [1]]),
        )
        return slice(1), [
            (key[:, :64], value[:, :64], in_use[0]),
            (key[:, 64:], value[:, 64:], in_use[1], in_use[1].sum(axis=1)),
        ]
    return slice(48, 96) if "previous_chunk" in arguments else slice(None), [
        (key, value, ids),
        None,
    ]


def results(config, kernel, dtype, fields, arguments):
    """The output, the gradients, and the largest logit of each head if that is recorded."""
    from flax import nnx
    from maxtext.common.common_types import MODEL_MODE_TRAIN
    from maxtext.layers.attention_op import AttentionOp
    from maxtext.utils import max_utils, maxtext_utils

    mesh = jax.sharding.Mesh(maxtext_utils.create_device_mesh(config), config.mesh_axes)
    ids, positions, arrays = batch()
    *operands, cotangent = (array.astype(dtype) for array in arrays)

    def loss(operands, sinks):
        op = AttentionOp(config, mesh, kernel, 128, 4, 2, dtype=dtype, rngs=nnx.Rngs(0), **fields)
        given, own = {"model_mode": MODEL_MODE_TRAIN} | arguments | {"sinks": sinks}, slice(None)
        if "model_mode" in arguments:
            own, given["cached_values"] = with_cache(*operands, jnp.asarray(ids), arguments)
        described = jnp.asarray(ids), jnp.asarray(positions)
        output = op(operands[0][:, own], *operands[1:], *described, **given)
        output *= (ids > 0)[:, own, None, None]
        largest = op.max_logits[...].max(axis=0) if "record_max_logits" in given else None
        return (output * cotangent[:, own]).sum(dtype=jnp.float32), (output, largest)

    with jax.set_mesh(mesh), max_utils.maybe_get_transformer_engine_context(config):
        found = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(operands, arguments.get("sinks"))
    return [np.asarray(array, np.float32) for array in jax.tree.leaves(found)]


def check(case):
    """Whether the case matches `dot_product`, and a line that says what was seen."""
    from maxtext.configs import pyconfig

    config = pyconfig.initialize(maxtext.command_line(packing=True, **_OPTIONS.get(case, {})))
    expected = results(config, "dot_product", jnp.float32, *CASES[case])
    try:
        with testing.kernel_calls() as calls:
            found = results(config, "cudnn_flash_te", jnp.bfloat16, *CASES[case])
    except Exception as error:
        return False, f"raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    pairs = zip(found, expected, strict=True)
    error = np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs])
    kernels = sorted({"packed" if call.packed else "unpacked" for call in calls})
    return error <= TOLERANCE, f"off by {error:.2%}, kernels {kernels}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unchanged", action="store_true", help="leave the port out")
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    arguments = parser.parse_args()

    maxtext.stay_offline()
    if not arguments.unchanged:
        from examples import maxtext_port

        maxtext_port.apply()
    return maxtext.report(check, arguments.cases or CASES)


if __name__ == "__main__":
    sys.exit(main())
