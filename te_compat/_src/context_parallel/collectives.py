"""An all-to-all that needs no mesh in context, because it follows its operand's sharding."""

import jax
from jax import lax

from te_compat._src.jax_ext import batching
from te_compat._src.jax_ext.linear import with_transpose
from te_compat._src.jax_ext.partitioning import MeshAxes, OnShard

_LABELS = "ranks _ batch ring _ heads _ _"


def swap_ranks(array: jax.Array) -> jax.Array:
    """Swap the first two axes, while the first stays the one that is sharded over the ranks.

    The axes are ``[ranks, ranks, batch, ring, tokens, heads, group, size]``. The batch, the ring
    and the heads keep their sharding.
    """
    return _swap_both_ways(array)


def _swap_shards(array: jax.Array) -> jax.Array:
    return batching.run(OnShard(_swap, _LABELS, _LABELS), array, rows_are_independent=False)


def _swap(array: jax.Array, over: MeshAxes) -> jax.Array:
    return lax.all_to_all(array, over, 1, 1, tiled=True) if over else array.swapaxes(0, 1)


_swap_both_ways = with_transpose(_swap_shards, swap_ranks)
