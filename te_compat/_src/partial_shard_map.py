"""A call inside a ``shard_map`` over only some of the mesh's axes.

There JAX can neither partition a custom call nor differentiate with explicit axes made automatic.
So we map over the remaining axes too, and the call runs on plain shards.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from te_compat._src.call import Operands, Results
from te_compat._src.jax_ext import meshes
from te_compat._src.jax_ext.nested_shard_map import nested_shard_map
from te_compat._src.segments.spans import Spans
from te_compat.errors import UnsupportedError


def refusal(remaining: dict[str, int]) -> UnsupportedError | None:
    if jax.__version_info__ >= (0, 7):
        return None
    return UnsupportedError(
        feature="a shard_map over only some of the mesh's axes",
        needs="JAX 0.7 or later: older ones cannot nest a second shard_map in it",
        found=f"JAX {jax.__version__}, with the axes {list(remaining)} left over",
        mend="Map over all axes, or make the call outside the shard_map, or upgrade JAX.",
    )


def attend(
    on_shard: Callable[[Operands, Spans | None], Results],
    operands: Operands,
    spans: Spans | None,
    remaining: dict[str, int],
) -> Results:
    """`remaining` has the size of each mesh axis that is not mapped over yet."""
    query = operands.query
    batch, heads = meshes.batch_and_head_axes(query, remaining)
    batch = batch if len(query) % math.prod(map(remaining.__getitem__, batch)) == 0 else ()
    kv_heads = operands.key.shape[2]
    heads = heads if kv_heads % math.prod(map(remaining.__getitem__, heads)) == 0 else ()

    def spec(*axes: tuple[str, ...]) -> PartitionSpec:
        return PartitionSpec(*(names or None for names in axes))

    def like_logits(array: jax.Array | None) -> PartitionSpec:
        rows, columns = (1, 1) if array is None else array.shape[:2]
        return spec(batch * (rows > 1), heads * (columns > 1))

    def run(floats: tuple[Any, ...], others: tuple[Any, ...]) -> tuple[jax.Array, Any]:
        seed, mask, spans = others
        if seed is not None and batch + heads:
            seed += jax.lax.axis_index(batch + heads).astype(jnp.uint32)
        output, lse, max_logit = on_shard(Operands._make([*floats, seed, mask]), spans)
        if max_logit is not None and batch:
            max_logit = jax.lax.pmax(max_logit, batch)
        return output, (lse, max_logit)

    tensor = spec(batch, (), heads)
    output, extras = nested_shard_map(
        run,
        (operands[:5], (operands.seed, operands.mask, spans)),
        in_specs=(
            (tensor, tensor, tensor, like_logits(operands.bias), spec(heads)),
            (spec(), like_logits(operands.mask), spec(batch)),
        ),
        out_specs=(tensor, (tensor, spec(heads))),
        axes=set(remaining),
        sharding_axes=batch + heads,
    )
    return Results(meshes.sharded_like(output, query), *jax.lax.stop_gradient(extras))
