"""Context parallelism by all-to-all: each rank trades its tokens for whole rows of a few heads.

Between the two exchanges a rank makes an ordinary call, so every option works. With more ranks
than heads, groups of ranks exchange among themselves, and the groups form a ring.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from te_compat._src.call import Operands, Results
from te_compat._src.context_parallel import ContextParallel
from te_compat._src.jax_ext import meshes
from te_compat._src.jax_ext.collectives import swap_ranks
from te_compat._src.segments.arrays import Array, namespace
from te_compat._src.segments.orders import Order

_MOST_SPARE_HEADS = 1 / 3
"""Up to this share, heads of zeros cost less than a ring does."""


@dataclass(frozen=True)
class Exchange:
    order: Order
    ranks: int
    """How many ranks exchange with each other."""
    heads: int
    """The query heads, with any heads of zeros that make them a multiple of `ranks`."""
    kv_heads: int
    """The key heads, with any heads of zeros, each of them `copies` times."""
    copies: int

    @property
    def ring(self) -> Order | None:
        """The order of the tokens after the exchange. None if each rank has the whole row."""
        groups = self.order.ranks // self.ranks
        return self.order._replace(ranks=groups) if groups > 1 else None

    def around(self, attend: Callable[[Operands], Results], operands: Operands) -> Results:
        """``attend(operands)``, with each rank calling `attend` on its own heads."""
        query, key, value, bias, sinks, seed, mask = operands
        heads, kv_heads = query.shape[2], key.shape[2]
        bias, mask = map(self.order.restore_logits, (bias, mask))

        def by_rank(array: jax.Array | None, axis: int) -> jax.Array | None:
            if array is None:
                return None
            if array.shape[axis] < heads:
                return jnp.broadcast_to(array, (self.ranks, *array.shape))
            # XLA's partitioner gets a pad and a reshape of these wrong. So they are gathered, and
            # a spare head, whose results are dropped, takes the entries of the first.
            index = self._split_heads(np.arange(heads, dtype=np.int32), 0, kv_heads)
            index = index.swapaxes(0, 1).reshape(self.ranks, -1)
            return jnp.moveaxis(jnp.take(array, index, axis, mode="clip"), axis, 0)

        def keys_by_rank(array: jax.Array) -> jax.Array:
            array = jnp.repeat(_padded(array, 2, self.kv_heads // self.copies), self.copies, axis=2)
            array = array.reshape(*array.shape[:2], -1, self.ranks, 1, array.shape[3])
            if self.order.fits(array.shape[1]):
                return self._to_rows(array)
            return jnp.moveaxis(array[..., 0, :], 3, 0)  # Each rank has all of these tokens.

        if seed is not None:
            root = jax.random.wrap_key_data(seed, impl="threefry2x32")
            seed = jax.random.bits(root, (self.ranks, 2), jnp.uint32)
        query = self._to_rows(self._split_heads(query, 2, kv_heads))
        tensors = query, keys_by_rank(key), keys_by_rank(value)
        others = by_rank(bias, 1), by_rank(sinks, 0), seed, by_rank(mask, 1)
        output, lse, max_logit = jax.vmap(attend)(Operands._make([*tensors, *others]))

        def by_token(array: jax.Array) -> jax.Array:
            return self._join_heads(self._to_tokens(array), 2, heads, kv_heads)

        if max_logit is not None:
            max_logit = max_logit.reshape(self.ranks, self.kv_heads // self.ranks, -1)
            max_logit = self._join_heads(max_logit.swapaxes(0, 1), 0, heads, kv_heads)
        lse = None if lse is None else by_token(lse[..., None])[..., 0]
        return Results(by_token(output), lse, max_logit)

    def _split_heads(self, array: Array, axis: int, kv_heads: int) -> Array:
        """From query heads to ``[key heads of a rank, ranks, query heads of a key head]``.

        The ranks take turns, so that heads which are sharded as well stay on their devices.
        """
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        array = array.reshape(*before, kv_heads, -1, *after)
        distinct = self.kv_heads // self.copies
        array = _padded(_padded(array, axis, distinct), axis + 1, self.heads // distinct)
        return array.reshape(*before, self.kv_heads // self.ranks, self.ranks, -1, *after)

    def _join_heads(self, array: jax.Array, axis: int, heads: int, kv_heads: int) -> jax.Array:
        distinct = self.kv_heads // self.copies
        array = array.reshape(*array.shape[:axis], distinct, -1, *array.shape[axis + 3 :])
        array = jax.lax.slice_in_dim(array, 0, kv_heads, axis=axis)
        return _merge(jax.lax.slice_in_dim(array, 0, heads // kv_heads, axis=axis + 1), axis)

    def _to_rows(self, array: jax.Array) -> jax.Array:
        """From ``[batch, length, heads, ranks, group, size]`` to the operand of each rank."""
        groups, batch = self.order.ranks // self.ranks, len(array)
        # The ranks of a group are those whose tokens together form one rank of the ring's order.
        if self.order.kind == "striped":
            array = array.reshape(batch, self.ranks, groups, -1, *array.shape[2:])
        else:
            array = array.reshape(batch, groups, self.ranks, -1, *array.shape[2:]).swapaxes(1, 2)
        array = swap_ranks(array.transpose(1, 5, 0, 2, 3, 4, 6, 7))
        array = _merge(_merge(jnp.moveaxis(array, 1, 3), 5), 3)
        return _merge(self.order._replace(ranks=self.ranks).restore(array, 3), 2)

    def _to_tokens(self, array: jax.Array) -> jax.Array:
        """The inverse of `_to_rows`."""
        ranks, batch, length, _, size = array.shape
        groups, share = self.order.ranks // ranks, length // self.order.ranks
        array = array.reshape(ranks, batch, groups, ranks * share, self.kv_heads // ranks, -1, size)
        array = self.order._replace(ranks=ranks).reorder(array, 3)
        array = array.reshape(ranks, batch, groups, ranks, share, *array.shape[4:])
        array = swap_ranks(jnp.moveaxis(array, 3, 1)).transpose(2, 0, 3, 4, 5, 1, 6, 7)
        array = array if self.order.kind == "striped" else array.swapaxes(1, 2)
        return array.reshape(batch, length, *array.shape[4:])


def plan(parallel: ContextParallel, operands: Operands, *, may_use_ring: bool) -> Exchange:
    heads, kv_heads, ranks = operands.query.shape[2], operands.key.shape[2], parallel.size

    def with_copies(copies: int) -> Exchange:
        """Each copy of a key head serves a share of its query heads, on a rank of its own."""
        distinct, group = kv_heads + -kv_heads % (ranks // copies), heads // kv_heads
        padded = distinct * (group + -group % copies)
        return Exchange(parallel._order, ranks, padded, distinct * copies, copies)

    def with_fewest_heads() -> Exchange:
        choices = (with_copies(n) for n in range(1, ranks + 1) if ranks % n == 0)
        return min(choices, key=lambda exchange: (exchange.heads, exchange.kv_heads))

    best = with_fewest_heads()
    if may_use_ring and best.heads > heads * (1 + _MOST_SPARE_HEADS):
        ranks = math.gcd(heads, ranks)
        best = with_fewest_heads()
    # Where heads are sharded as well, each shard needs a key head.
    shards = math.gcd(meshes.head_shards(operands.query, parallel.axis), best.heads // ranks)
    more = shards // math.gcd(shards, best.kv_heads // ranks)
    return replace(best, kv_heads=best.kv_heads * more, copies=best.copies * more)


def shard_tokens(operands: Operands, parallel: ContextParallel) -> Operands:
    """Shard the tokens over its axis. If JAX shows no mesh, the operands stay as they are."""
    mesh, axis = meshes.mesh_of(operands.query), parallel.axis
    if mesh is None or meshes.is_mapped_over(axis):
        return operands
    free = PartitionSpec.UNCONSTRAINED
    dealt_out = NamedSharding(mesh, PartitionSpec(free, axis, free, free))
    # Left free, the heads' gradients could lie on part of the axis, for which JAX has no name.
    whole = NamedSharding(mesh, PartitionSpec(free, None, None, free))
    of_keys = dealt_out if parallel._order.fits(operands.key.shape[1]) else whole
    query, key, value = _constrained(operands[:3], (dealt_out, of_keys, of_keys))
    return operands._replace(query=query, key=key, value=value)


@partial(jax.jit, static_argnums=1)  # Axes can be left free only under jit.
def _constrained(
    arrays: tuple[jax.Array, ...], shardings: tuple[NamedSharding, ...]
) -> tuple[jax.Array, ...]:
    return jax.lax.with_sharding_constraint(arrays, shardings)


def _padded(array: Array, axis: int, size: int) -> Array:
    spare = size - array.shape[axis]
    return namespace(array).pad(array, [(0, spare * (at == axis)) for at in range(array.ndim)])


def _merge(array: jax.Array, axis: int) -> jax.Array:
    """Merge `axis` with the next one."""
    return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])
