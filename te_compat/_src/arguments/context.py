"""Fitting a call's operands to its `ContextParallel` and to the mesh."""

from functools import partial

import jax
from jax.sharding import NamedSharding, PartitionSpec

from te_compat._src.call import Operands
from te_compat._src.context_parallel import ContextParallel
from te_compat._src.jax_ext import versions as _jax
from te_compat.errors import ArgumentError, UnsupportedError


def check(spread: ContextParallel, operands: Operands) -> None:
    q_length, kv_length = operands.query.shape[1], operands.key.shape[1]
    extras = {"bias": operands.bias, "sinks": operands.sinks, "dropout": operands.seed}
    unfit = [name for name, array in extras.items() if array is not None]
    if unfit := unfit + ["cross-attention"] * (q_length != kv_length):
        raise UnsupportedError(
            feature=f"context parallelism with {' and '.join(unfit)}",
            needs="self-attention without bias, sinks or dropout",
            found=f"{spread}, lengths {q_length}/{kv_length}",
            mend="Leave that out, or restore the operands' order and leave out context_parallel.",
        )
    if _jax.is_mapped_over(spread.axis):
        raise UnsupportedError(
            feature="context parallelism inside a shard_map over its axis",
            needs="whole rows, sharded by jit",
            found=f"{spread}, with arrays already cut along {spread.axis!r}",
            mend="Make the call outside the shard_map.",
        )
    spread._order.chunk_size(q_length)
    mesh = _jax.mesh_of(operands.query)
    if mesh is not None and mesh.shape.get(spread.axis) != spread.size:
        raise ArgumentError(
            f"context_parallel names the axis {spread.axis!r} of size {spread.size}, but the mesh "
            f"is {dict(mesh.shape)}. Give it the name and size of one of these."
        )


def sharded(spread: ContextParallel, operands: Operands) -> Operands:
    """Shard the query's tokens, which the rest follows. Where JAX shows no mesh, they stay put."""
    mesh = _jax.mesh_of(operands.query)
    if mesh is None:
        return operands
    free = PartitionSpec.UNCONSTRAINED
    sharding = NamedSharding(mesh, PartitionSpec(free, spread.axis, free, free))
    return operands._replace(query=_constrained(operands.query, sharding))


@partial(jax.jit, static_argnums=1)  # Axes can be left free only under jit.
def _constrained(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, sharding)
