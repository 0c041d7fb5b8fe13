"""A check of output and gradients that needs no length x length matrix.

If the cotangent is zero at all but a sample of the queries, dense attention of those queries alone
gives every gradient exactly.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import HEAD_SIZE, draw, pack, specify
from harness import checks

SAMPLED_QUERIES = 64
TOLERANCE = checks.ROUNDING["bfloat16"]


class Reference(NamedTuple):
    sample: jax.Array
    d_output: jax.Array
    """The cotangent to check with."""
    right: dict

    def error(self, results):
        """The largest error of any array, as a share of that array's largest value."""
        return float(_error(self.sample, self.right, results))


def sample_of(shape):
    """The rows' ends, a document's edges, and tokens at random."""
    edge = pack(shape).lengths[0, 0]
    chosen = [0, edge - 1, edge % shape.length, shape.length - 1]
    others = np.random.default_rng(0).permutation(shape.length)[:SAMPLED_QUERIES]
    return np.array([*dict.fromkeys([*chosen, *others])][:SAMPLED_QUERIES], np.int32)


def compute(shape, operands, d_output):
    return Reference(*_compute(shape.window, sample_of(shape), pack(shape).ids, operands, d_output))


def precompile(shape):
    """Compile the check, without taking any of the device's memory."""
    operands, d_output = specify(shape)
    draw.lower(shape).compile()
    arguments = shape.window, sample_of(shape), pack(shape).ids, operands, d_output
    _compute.lower(*arguments).compile()
    sample, _, right = _compute.eval_shape(*arguments)
    for results in ({"output": d_output}, {"output": d_output, **operands}):
        _error.lower(sample, right, results).compile()
        difference.lower(results, results).compile()


@partial(jax.jit, static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
def _compute(window, sample, ids, operands, d_output):
    behind = sample[:, None] - jnp.arange(ids.shape[1])
    visible = (ids[:, sample, None] == ids[:, None]) & (behind >= 0)
    visible &= behind <= window[0] if window else True

    def attend(x):
        query = x["query"][:, sample]
        grouped = query.reshape(*query.shape[:2], x["key"].shape[2], -1, HEAD_SIZE)
        logits = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, x["key"], precision="highest")
        weights = jax.nn.softmax(logits * HEAD_SIZE**-0.5, where=visible[:, None, None])
        output = jnp.einsum("bhgqk,bkhd->bqhgd", weights, x["value"], precision="highest")
        return output.reshape(query.shape)

    output, pull_back = jax.vjp(attend, jax.tree.map(jnp.float32, operands))
    right = {"output": output, **pull_back(jnp.float32(d_output[:, sample]))[0]}
    return sample, jnp.zeros_like(d_output).at[:, sample].set(d_output[:, sample]), right


@jax.jit
def _error(sample, right, results):
    results = results | {"output": results["output"][:, sample]}
    return difference(results, right)


@jax.jit
def difference(results, right):
    def share(found, right):
        error = abs(jnp.float32(found) - right)
        return jnp.where(jnp.isnan(error), jnp.inf, error).max() / jnp.maximum(
            abs(right).max(), 1e-3
        )

    return jnp.array([share(found, right[name]) for name, found in results.items()]).max()
