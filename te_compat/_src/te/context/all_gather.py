"""The all-gather: every rank gets all keys and values, and their gradients are scattered back."""

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.jax_ext.partitioning import MeshAxes
from te_compat._src.te.context import steps
from te_compat._src.te.context.steps import Keys, Visit
from te_compat._src.te.kernel_call import KernelCall


def visit_all(
    call: KernelCall, rank: jax.Array, keys: Keys, over: MeshAxes, visit: Visit
) -> Keys | None:
    """Visit each step. Any gradients are summed, and sent back to the rank that owns the keys."""
    order, schedule = call.order, steps.schedule(call)
    assert order is not None

    def whole_row(array: jax.Array) -> jax.Array:
        row = order.restore(array.reshape(len(array), -1, *array.shape[3:]))
        return row[:, None].repeat(rank.shape[1], axis=1)

    def keys_of_each_step(gathered: Keys) -> list[Keys]:
        if schedule[0].hops is None:
            key, value = map(whole_row, gathered)
            lengths = [step.call.kv_length for step in schedule]
            return [Keys(key[:, :, :length], value[:, :, :length]) for length in lengths]
        # One gather serves all steps, so that its transpose is one scatter.
        sources = (rank[0] - jnp.arange(len(schedule), dtype=jnp.int32)[:, None]) % order.ranks
        key, value = (array[:, sources] for array in gathered)
        return [Keys(key[:, at], value[:, at]) for at in range(len(schedule))]

    gathered = lax.all_gather(keys, over, axis=1, tiled=True) if over else keys
    parts = list(map(visit, schedule, keys_of_each_step(gathered)))
    if parts[0] is None:
        return None
    in_float32 = Keys(*(array.astype(jnp.float32) for array in gathered))
    (gradients,) = jax.vjp(keys_of_each_step, in_float32)[1](parts)
    return lax.psum_scatter(gradients, over, scatter_dimension=1, tiled=True) if over else gradients
