"""``vmap`` over a partitioned function that has no batching rule of its own."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.jax_ext.partitioning import In, MeshAxes, OnShard, Out, partitioned


def run(on_shard: OnShard[In, Out], arrays: In, *, rows_are_independent: bool) -> Out:
    """Run the function under any sharding and any nesting of ``vmap``.

    A mapped axis is handled on the shard, so it can be sharded like the batch. If
    `rows_are_independent`, it is merged into the batch. Otherwise each example has its own call.
    """

    @custom_vmap
    @standard_flags()
    def call(arrays: In) -> Out:
        return partitioned(on_shard, arrays)

    @call.def_vmap
    @standard_flags()
    def call_mapped(size: int, batched: Any, arrays: In) -> tuple[Out, Any]:
        def broadcast(array: jax.Array, is_mapped: bool) -> jax.Array:
            return array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))

        arrays = jax.tree.map(broadcast, arrays, batched[0])
        label = f"mapped{jax.tree.leaves(arrays)[0].ndim}"
        labels = jax.tree.map(lambda x: f"{label} {x}", (on_shard.in_labels, on_shard.out_labels))
        mapped = partial(_merged if rows_are_independent else _one_by_one, on_shard.function)
        results = run(OnShard(mapped, *labels), arrays, rows_are_independent=rows_are_independent)
        return results, jax.tree.map(lambda _: True, results)

    return call(arrays)


def _merged(function: Any, arrays: Any, ranks: MeshAxes) -> Any:
    size = len(jax.tree.leaves(arrays)[0])
    results = function(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), arrays), ranks)
    return jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)


def _one_by_one(function: Any, arrays: Any, ranks: MeshAxes) -> Any:
    return jax.lax.map(lambda example: function(example, ranks), arrays)
