"""All that reaches below TransformerEngine's public interface: its two passes, on one shard.

The public ``fused_attn`` partitions by a process-wide guard and the mesh in context, sums bias
gradients over the guard's axes, gets those of sinks wrong, and hands the kernel int64 under x64. So
we call the two functions beneath it, and do the partitioning and differentiation ourselves.
"""

import contextlib
import enum
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_compat._src.jax_ext import versions as _jax
from te_compat._src.te import descriptor, loading, signatures
from te_compat._src.te.kernel_call import Problem

Arrays = dict[str, jax.Array]


def takes(parameter: str) -> bool:
    return signatures.takes(loading.module("cpp_extensions").fused_attn_fwd, parameter)


def _takes_native_enums() -> bool:
    """Up to 2.1 these functions take the extension's enums, which the public ones wrap."""
    annotations = loading.module("cpp_extensions").fused_attn_fwd.__annotations__
    return "NVTE_" in str(annotations.get("qkv_layout"))


def cudnn_version() -> tuple[int, ...]:
    return tuple(loading.module("cpp_extensions.misc").get_cudnn_version())


@contextlib.contextmanager
def neutral_context() -> Iterator[None]:
    """Hide the caller's mesh, axis rules and x64 from TransformerEngine.

    All three belong to the thread. The guard does not, so it is neither set nor read.
    """
    import flax.linen  # A dependency of TransformerEngine's JAX side.

    with contextlib.ExitStack() as stack:
        stack.enter_context(_jax.enable_x64(False))
        stack.enter_context(_jax.no_abstract_mesh())
        if loading.module("sharding").get_all_mesh_axes():
            with warnings.catch_warnings():
                # The caller is inside `with mesh:`, and has had JAX's notice about that.
                warnings.filterwarnings("ignore", "`with mesh:`", DeprecationWarning)
                stack.enter_context(jax.sharding.Mesh(np.empty((), object), ()))
        # Without any rule, TransformerEngine warns about sinks and turns to the guard.
        stack.enter_context(flax.linen.logical_axis_rules([("te_compat", None)]))
        yield


def unused_words(shape: tuple[int, ...]) -> jax.Array:
    """Random state for a call without dropout. XLA would launch a kernel to fill in zeros."""
    return jnp.asarray(np.arange(math.prod(shape), 0, -1, dtype=np.uint32).reshape(shape))


def forward(problem: Problem, arrays: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The output, the softmax's statistics and the random state, each as the release shapes it."""
    function = loading.module("cpp_extensions").fused_attn_fwd
    seed = arrays.get("seed", unused_words((2,)))
    output, stats, state, *_ = signatures.call(function, seed=seed, **_arguments(problem, arrays))
    return output, stats, state


def stats_shape(problem: Problem) -> tuple[int, ...]:
    """The shape that the release declares for the statistics of one packed row."""
    shapes = {
        "query": (problem.q_length, problem.heads, problem.qk_dim),
        "key": (problem.kv_length, problem.kv_heads, problem.qk_dim),
        "value": (problem.kv_length, problem.kv_heads, problem.v_dim),
    }
    arrays = {name: jax.ShapeDtypeStruct((1, *x), problem.dtype) for name, x in shapes.items()}
    arrays |= dict.fromkeys(("q_start", "q_length"), jax.ShapeDtypeStruct((1, 2), jnp.int32))
    with neutral_context():
        return jax.eval_shape(partial(forward, replace(problem, has_sinks=False)), arrays)[1].shape


def backward(problem: Problem, arrays: Arrays) -> Arrays:
    """The gradients of query, key, value and any bias, under those names.

    Sinks are left out. These gradients need only the statistics, which include them, and
    TransformerEngine's backward pass would read the bias buffer in their place.
    """
    problem = replace(problem, has_sinks=False)
    (d_query, d_key, d_value), d_bias, *_ = signatures.call(
        loading.module("cpp_extensions").fused_attn_bwd,
        softmax_aux=arrays["stats"],
        rng_state=arrays["state"],
        output=arrays["output"],
        doutput=arrays["d_output"],
        **_arguments(problem, arrays),
    )
    gradients = {"query": d_query, "key": d_key, "value": d_value}
    return gradients | {"bias": d_bias} if problem.has_bias else gradients


def _arguments(problem: Problem, arrays: Arrays) -> dict[str, Any]:
    query, key = arrays["query"], arrays["key"]
    lengths: Any = [jnp.full((len(x), 1), x.shape[1], jnp.int32) for x in (query, key)]
    offsets = None
    if "q_length" in arrays:
        lengths = arrays["q_length"], arrays.get("kv_length", arrays["q_length"])
    if problem.packed:
        starts = arrays["q_start"], arrays.get("kv_start", arrays["q_start"])
        # TransformerEngine compacts lengths and offsets apart, over the whole batch, so there
        # must be exactly one offset for each positive length, and one spare slot.
        q_offsets, kv_offsets = (
            jnp.pad(jnp.where(length > 0, start, -1), ((0, 0), (0, 1)), constant_values=-1)
            for start, length in zip(starts, lengths, strict=True)
        )
        offsets = q_offsets, kv_offsets
    else:
        lengths = lengths[0][:, 0], lengths[1][:, 0]

    arguments = problem.te_arguments()
    if _takes_native_enums():
        arguments = {k: v.value if isinstance(v, enum.Enum) else v for k, v in arguments.items()}
    if takes("sequence_descriptor"):
        arguments["sequence_descriptor"] = descriptor.from_lengths(lengths, offsets)
    else:
        arguments["q_seqlen"], arguments["kv_seqlen"] = lengths
        arguments["q_seq_offsets"], arguments["kv_seq_offsets"] = offsets or (None, None)
    return arguments | {
        "qkv": (query, key, arrays["value"]),
        "bias": arrays.get("bias"),
        "softmax_offset": arrays["sinks"].reshape(1, -1, 1, 1) if problem.has_sinks else None,
        "scaling_factor": problem.options.scale,
        "max_segments_per_seq": lengths[0].shape[1] if problem.packed else 1,
        # Given no name, it asks the guard for one. On a single shard the name is never used.
        "context_parallel_axis": "te_compat_unused",
    }
