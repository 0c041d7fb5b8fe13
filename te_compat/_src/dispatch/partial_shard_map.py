"""A call inside a ``shard_map`` over only some of the mesh's axes.

There JAX can neither partition a custom call nor differentiate with explicit axes made automatic.
So we map over the remaining axes too, and the call runs on plain shards.
"""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from te_compat._src.call import Operands, Options, Results
from te_compat._src.jax_ext import meshes, remat
from te_compat._src.jax_ext.nested_shard_map import nested_shard_map
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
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
    on_shard: Attend, operands: Operands, mask: Mask, options: Options, remaining: dict[str, int]
) -> Results:
    """`remaining` has the size of each mesh axis that is not mapped over yet."""
    query = operands.query
    batch, heads = _batch_and_head_axes(query, operands.key.shape[2], remaining)

    def spec(*axes: tuple[str, ...]) -> Any:
        return PartitionSpec(*(names or None for names in axes))

    def like_logits(array: jax.Array | None) -> Any:
        rows, columns = (1, 1) if array is None else array.shape[:2]
        return spec(batch * (rows > 1), heads * (columns > 1))

    def run(floats: Operands, others: tuple[Any, Mask]) -> tuple[Any, Any]:
        seed, mask = others
        if seed is not None and batch + heads:
            seed += jax.lax.axis_index(batch + heads).astype(jnp.uint32)
        results = on_shard(floats._replace(seed=seed), mask)
        max_logit = results.max_logit
        if max_logit is not None and batch:
            max_logit = jax.lax.pmax(max_logit, batch)
        return (results.output, results.lse), max_logit

    tensor, rows = spec(batch, (), heads), spec(batch)
    of_operands = Operands(
        tensor, tensor, tensor, bias=like_logits(operands.bias), sinks=spec(heads)
    )
    of_mask = replace(jax.tree.map(lambda _: rows, mask), dense=like_logits(mask.dense))
    (output, lse), max_logit = nested_shard_map(
        run,
        (operands._replace(seed=None), (operands.seed, mask)),
        in_specs=(of_operands, (spec(), of_mask)),
        out_specs=((tensor, tensor), spec(heads)),
        axes=set(remaining),
        sharding_axes=batch + heads,
        keep=partial(
            remat.mark, name=options.checkpoint_name, always_save=options.dropout_rate > 0
        ),
    )
    return Results(meshes.sharded_like(output, query), lse, jax.lax.stop_gradient(max_logit))


def _batch_and_head_axes(
    query: jax.Array, kv_heads: int, remaining: dict[str, int]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """An explicit axis shards what it shards in the query. JAX does not show what an automatic one
    shards, so those cut the work into as many equal shares as they can, first by rows."""
    own = meshes.explicit_axes_of(query)
    free = [axis for axis, size in remaining.items() if size > 1]
    free = [axis for axis in free if axis not in meshes.explicit_axes()]

    def shards(axes: tuple[str, ...]) -> int:
        return math.prod(remaining[axis] for axis in axes)

    def dividing(size: int, axes: tuple[str, ...]) -> tuple[str, ...]:
        return () if size % shards(axes) else axes

    def choice(uses: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        batch, heads = (
            tuple(axis for axis, use in zip(free, uses, strict=True) if use == wanted)
            for wanted in ("batch", "heads")
        )
        return dividing(len(query), own[0] + batch), dividing(kv_heads, own[2] + heads)

    choices = map(choice, itertools.product(("batch", "heads", "neither"), repeat=len(free)))
    return max(choices, key=lambda pair: shards(pair[0] + pair[1]))
