"""Sharding the query's tokens over the context axis. The other operands follow the query."""

from functools import partial

import jax
from jax.sharding import NamedSharding, PartitionSpec

from te_compat._src.call import Operands
from te_compat._src.jax_ext import meshes


def shard_tokens(operands: Operands, axis: str) -> Operands:
    """If JAX shows no mesh, the operands stay as they are sharded."""
    mesh = meshes.mesh_of(operands.query)
    if mesh is None:
        return operands
    free = PartitionSpec.UNCONSTRAINED
    sharding = NamedSharding(mesh, PartitionSpec(free, axis, free, free))
    return operands._replace(query=_constrained(operands.query, sharding))


@partial(jax.jit, static_argnums=1)  # Axes can be left free only under jit.
def _constrained(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, sharding)
