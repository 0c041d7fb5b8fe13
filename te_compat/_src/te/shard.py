"""The forward and backward pass on one device's share of the batch and heads.

Arrays travel in dicts, and `axes` says for each name which axes are batch and heads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.jax_ext.partitioning import BATCH, HEADS, KV_HEADS, Axes
from te_compat._src.te import bindings as kernel
from te_compat._src.te.bindings import Arrays
from te_compat._src.te.detect import detect
from te_compat._src.te.kernel_call import Problem

SPANS = ("q_start", "q_length", "kv_start", "kv_length")
ACROSS_ROWS = frozenset({"bias", "sinks", "seed", "state"})
"""Arrays that belong to a whole call, so two calls that have one cannot be merged into one."""

# An unused slot takes about 0.7 microseconds, and a token 2 nanoseconds or more for each head. So
# one slot for every so many of the latter adds less than 5%.
_TOKEN_HEADS_A_SLOT = 8192
_FEWEST_SLOTS = 8
_SHORTEST_DOCUMENT = 16


def axes(problem: Problem, arrays: Arrays) -> Axes:
    queries, keys = (BATCH, None, HEADS, None), (BATCH, None, KV_HEADS, None)
    bias_for_each_row = problem.has_bias and len(arrays["bias"]) > 1
    return {
        **dict.fromkeys(("query", "output", "d_output"), queries),
        **dict.fromkeys(("key", "value"), keys),
        **dict.fromkeys((*SPANS, "marks"), (BATCH, None)),
        **dict.fromkeys(("seed", "state"), (BATCH, HEADS, None)),
        "bias": (BATCH if bias_for_each_row else None, HEADS, None, None),
        "sinks": (HEADS,),
        "stats": (BATCH, None, HEADS) if problem.packed else (BATCH, HEADS, None),
    }


def forward(problem: Problem, arrays: Arrays) -> Arrays:
    batch, _, heads, _ = arrays["query"].shape
    inputs = _kernel_inputs(arrays)
    output, stats, state = _with_fewest_slots(problem, inputs, kernel.forward)
    output = _unfold_rows(output, batch)
    if problem.layout == "padded":
        output = _zero_padding(output, arrays["q_length"])
    if "marks" in arrays:
        output = _mark(output, arrays["marks"])
    results = {"output": output}
    if problem.backward or problem.keeps_stats:
        # These are the true layouts, whatever shape a release declares.
        results["stats"] = stats.reshape(
            (batch, -1, heads) if problem.packed else (batch, heads, -1)
        )
        # How CK lays out packed statistics is not known, so they count as tied to the shard too.
        unknown = problem.packed and detect().backend == "rocm"
        if problem.options.dropout_rate or _is_by_slot(problem, stats) or unknown:
            words = jnp.append(state[0], _shard_tag(arrays))
            results["state"] = jnp.broadcast_to(words, (batch, heads, len(words)))
    return results


def backward(problem: Problem, arrays: Arrays) -> Arrays:
    inputs = _kernel_inputs(arrays)
    _, stats, state = jax.eval_shape(partial(kernel.forward, problem), inputs)
    inputs["stats"] = arrays["stats"].reshape(stats.shape)
    inputs["state"] = kernel.unused_words(state.shape)
    if "state" in arrays:
        # Dropout masks and statistics by slot hold only for the shard that made them. Should the
        # compiler cut the two passes differently, the gradients are NaN rather than wrong.
        words = arrays["state"][0, 0]
        inputs["state"] = jnp.broadcast_to(words[:-1], state.shape)
        inputs["stats"] = jnp.where(words[-1] == _shard_tag(arrays), inputs["stats"], jnp.nan)

    gradients = _with_fewest_slots(problem, inputs, kernel.backward)
    batch = len(arrays["query"])
    for name, side in (("query", "q_length"), ("key", "kv_length"), ("value", "kv_length")):
        gradients[name] = _unfold_rows(gradients[name], batch)
        if problem.layout == "padded":
            gradients[name] = _zero_padding(gradients[name], arrays.get(side, arrays["q_length"]))
    if problem.has_bias:
        gradients["bias"] = gradients["bias"].reshape(arrays["bias"].shape)
    if problem.has_sinks:
        gradients["sinks"] = _sink_gradient(problem, arrays)
    return gradients


def _mark(output: jax.Array, marks: jax.Array) -> jax.Array:
    """In place: a select over the whole output would cost up to 7% of the attention. Indices are
    distinct, so that --xla_gpu_deterministic_ops leaves the scatter as it is."""
    batch, length = output.shape[:2]
    repeated = (marks == marks[:, :1]) & (jnp.arange(2)[None] > 0)
    at = jnp.arange(batch)[:, None], jnp.where(repeated, length + 1, marks)
    return output.at[at].set(jnp.nan, mode="drop", unique_indices=True)


def _sink_gradient(problem: Problem, arrays: Arrays) -> jax.Array:
    """A sink takes its share of each query's weight away from the output."""
    stats = arrays["stats"] if problem.packed else arrays["stats"].swapaxes(1, 2)
    output, d_output = (arrays[name].astype(jnp.float32) for name in ("output", "d_output"))
    # At padding the output is zero, and the statistics and the cotangent may hold anything.
    overlap = jnp.where(output == 0, 0, output * d_output).sum(axis=3)
    share = jnp.exp(arrays["sinks"][None, None] - stats)
    return -jnp.where(overlap == 0, 0, share * overlap).sum(axis=(0, 1))


def _shard_tag(arrays: Arrays) -> jax.Array:
    batch, _, heads, _ = arrays["query"].shape
    return jnp.uint32((batch * 4099 + heads) % 2**32)


def _is_by_slot(problem: Problem, stats: Any) -> bool:
    """Before TransformerEngine 1.13 or cuDNN 9.6, statistics take a whole row for each slot."""
    return problem.packed and stats.shape[-1] > 1


def _zero_padding(array: jax.Array, lengths: jax.Array) -> jax.Array:
    return jnp.where((jnp.arange(array.shape[1])[None] < lengths)[..., None, None], array, 0)


def _kernel_inputs(arrays: Arrays) -> Arrays:
    inputs = dict(arrays)
    if "seed" in arrays:
        inputs["seed"] = arrays["seed"][0, 0]
    if "bias" in arrays and (batch := len(arrays["bias"])) > 1:
        # Before 2.13 the kernel writes the gradient of a [1, heads, q, k] bias alone, and leaves
        # that of any other shape as it found the memory. So rows become heads of a single row.
        inputs["bias"] = arrays["bias"].reshape(1, -1, *arrays["bias"].shape[2:])
        for name in arrays.keys() & {"query", "key", "value", "output", "d_output"}:
            _, length, _, size = arrays[name].shape
            inputs[name] = arrays[name].swapaxes(0, 1).reshape(1, length, -1, size)
        if "sinks" in arrays:
            inputs["sinks"] = jnp.tile(arrays["sinks"], batch)
    return inputs


def _unfold_rows(array: jax.Array, batch: int) -> jax.Array:
    if len(array) == batch:
        return array
    _, length, _, size = array.shape
    return array.reshape(length, batch, -1, size).swapaxes(0, 1)


def _sizes_on_offer(slots: int, heads: int) -> list[int]:
    """Each is a kernel to compile, so they grow fourfold, and end where documents get tiny."""
    sizes = [max(min(slots * heads // _TOKEN_HEADS_A_SLOT, slots // 64), _FEWEST_SLOTS)]
    while sizes[-1] < slots // _SHORTEST_DOCUMENT:
        sizes.append(4 * sizes[-1])
    return [size for size in sizes if 4 * size <= slots]


def _with_fewest_slots(problem: Problem, arrays: Arrays, run: Callable[..., Any]) -> Any:
    """``run(problem, arrays)``. An unused slot costs time, so with no limit the device picks
    the smallest of a few sizes that holds this shard's documents."""
    if problem.limited or not problem.packed:
        return run(problem, arrays)
    slots = arrays["q_length"].shape[1]
    sizes = _sizes_on_offer(slots, arrays["query"].shape[2])
    if not sizes or _is_by_slot(
        problem, jax.eval_shape(partial(kernel.forward, problem), arrays)[1]
    ):
        return run(problem, arrays)

    def branch(size: int) -> Callable[[], Any]:
        return lambda: run(
            problem, {k: v[:, :size] if k in SPANS else v for k, v in arrays.items()}
        )

    needed = jnp.where(arrays["q_length"] > 0, jnp.arange(1, slots + 1)[None], 0).max()
    too_small = (needed > jnp.array(sizes)).sum()
    smallest, *others = map(branch, [*sizes, slots])
    # In a CUDA graph each branch of a switch takes time, taken or not. The usual case passes one.
    return lax.cond(too_small == 0, smallest, lambda: lax.switch(too_small - 1, others))
