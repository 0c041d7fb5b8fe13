"""How a call's operands and the mesh must fit its `ContextParallel`."""

from functools import partial

import jax
from jax.sharding import NamedSharding, PartitionSpec

from te_compat._src.call import Operands
from te_compat._src.context_parallel.settings import ContextParallel, order_of, runs_in_steps
from te_compat._src.implementations import Implementation
from te_compat._src.jax_ext import meshes
from te_compat.errors import ArgumentError, UnsupportedError


def check(parallel: ContextParallel, operands: Operands) -> None:
    if meshes.is_mapped_over(parallel.axis):
        raise UnsupportedError(
            feature="context parallelism inside a shard_map over its axis",
            needs="whole rows, sharded by jit",
            found=f"{parallel}, with arrays already cut along {parallel.axis!r}",
            mend="Make the call outside the shard_map.",
        )
    order_of(parallel).chunk_size(operands.sizes.q_length)
    if runs_in_steps(parallel):  # An all-to-all takes keys that are not dealt out.
        order_of(parallel).chunk_size(operands.sizes.kv_length)
    mesh = meshes.mesh_of(operands.query)
    if mesh is not None and mesh.shape.get(parallel.axis) != parallel.size:
        raise ArgumentError(
            f"context_parallel names the axis {parallel.axis!r} of size {parallel.size}, but the "
            f"mesh is {dict(mesh.shape)}. Give it the name and size of one of these."
        )


def shard_tokens(
    operands: Operands, parallel: ContextParallel, implementation: Implementation
) -> Operands:
    """Shard the tokens over its axis. If JAX shows no mesh, the operands stay as they are."""
    if runs_in_steps(parallel) and implementation.plan_in_parts is None:
        return operands  # It works on whole rows.
    mesh, axis = meshes.mesh_of(operands.query), parallel.axis
    if mesh is None or meshes.is_mapped_over(axis):
        return operands
    free = PartitionSpec.UNCONSTRAINED
    dealt_out = NamedSharding(mesh, PartitionSpec(free, axis, free, free))
    # Left free, the heads' gradients could lie on part of the axis, for which JAX has no name.
    whole = NamedSharding(mesh, PartitionSpec(free, None, None, free))
    of_keys = dealt_out if order_of(parallel).fits(operands.sizes.kv_length) else whole
    return operands.with_qkv(_constrained(operands.qkv, (dealt_out, of_keys, of_keys)))


@partial(jax.jit, static_argnums=1)  # Axes can be left free only under jit.
def _constrained(
    arrays: tuple[jax.Array, ...], shardings: tuple[NamedSharding, ...]
) -> tuple[jax.Array, ...]:
    return jax.lax.with_sharding_constraint(arrays, shardings)
