"""``vmap`` over the kernel, which has no batching rule for packed input."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from te_compat._src.jax_ext.partitioning import Axes, OnShard, partitioned
from te_compat._src.te.bindings import Arrays
from te_compat._src.te.shard import ACROSS_ROWS


def run(function: OnShard, axes: Axes, arrays: Arrays) -> Arrays:
    """`function` under any sharding and any nesting of ``vmap``.

    A mapped axis is dealt with on the shard, so it can be sharded like the batch.
    """

    @custom_vmap
    def call(arrays: Arrays) -> Arrays:
        return partitioned(function, axes, arrays)

    @call.def_vmap
    def call_mapped(size: int, batched: Any, arrays: Arrays) -> tuple[Arrays, dict[str, bool]]:
        arrays = {
            name: array if batched[0][name] else jnp.broadcast_to(array, (size, *array.shape))
            for name, array in arrays.items()
        }
        label = f"mapped{len(axes['query'])}"
        wider = {name: (label, *labels) for name, labels in axes.items()}
        results = run(partial(_mapped, function), wider, arrays)
        return results, dict.fromkeys(results, True)

    return dict(call(arrays))


def _mapped(on_shard: OnShard, arrays: Arrays, over: tuple[str, ...]) -> Arrays:
    """The mapped axis joins the batch if it can; else the kernel runs once for each example."""

    def function(arrays: Arrays) -> Arrays:
        return on_shard(arrays, over)

    example = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in arrays.items()}
    if ACROSS_ROWS & {*arrays, *jax.eval_shape(function, example)}:
        return dict(jax.lax.map(function, arrays))
    size = len(arrays["query"])
    results = function({name: x.reshape(-1, *x.shape[2:]) for name, x in arrays.items()})
    return {name: x.reshape(size, -1, *x.shape[1:]) for name, x in results.items()}
