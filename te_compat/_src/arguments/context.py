"""Checking that a call's operands and the mesh fit its `ContextParallel`."""

from te_compat._src.call import Operands
from te_compat._src.context_parallel import ContextParallel
from te_compat._src.jax_ext import meshes
from te_compat.errors import ArgumentError, UnsupportedError


def check_context_parallel(parallel: ContextParallel, operands: Operands) -> None:
    if meshes.is_mapped_over(parallel.axis):
        raise UnsupportedError(
            feature="context parallelism inside a shard_map over its axis",
            needs="whole rows, sharded by jit",
            found=f"{parallel}, with arrays already cut along {parallel.axis!r}",
            mend="Make the call outside the shard_map.",
        )
    parallel._order.chunk_size(operands.query.shape[1])
    if parallel._runs_in_steps:  # An all-to-all takes keys that are not dealt out.
        parallel._order.chunk_size(operands.key.shape[1])
    mesh = meshes.mesh_of(operands.query)
    if mesh is not None and mesh.shape.get(parallel.axis) != parallel.size:
        raise ArgumentError(
            f"context_parallel names the axis {parallel.axis!r} of size {parallel.size}, but the "
            f"mesh is {dict(mesh.shape)}. Give it the name and size of one of these."
        )
