"""Context parallelism by all-to-all: each rank trades its tokens for whole rows of a few heads.

Between the two exchanges a rank makes an ordinary call, so every option works. With more ranks
than heads, groups of ranks exchange among themselves, and the groups form a ring.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_compat._src.call import Call, Operands, Results
from te_compat._src.context_parallel.collectives import swap_ranks
from te_compat._src.context_parallel.orders import Order
from te_compat._src.context_parallel.settings import ContextParallel, order_of
from te_compat._src.jax_ext import meshes
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.segments.arrays import Same, is_traced, namespace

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

    def call_of_a_rank(self, call: Call) -> Call:
        """For planning: query, key and value are only shapes."""

        def share(array: jax.Array, heads: int) -> Any:
            batch, length, _, size = array.shape
            return jax.ShapeDtypeStruct((batch, length, heads // self.ranks, size), array.dtype)

        qkv = map(share, call.operands.qkv, (self.heads, self.kv_heads, self.kv_heads))
        devices = max(call.devices // self.ranks, 1)
        return replace(call, operands=call.operands.with_qkv(qkv), devices=devices)

    def around(self, attend: Attend, operands: Operands, mask: Mask) -> Results:
        """``attend(operands, mask)``, with each rank calling `attend` on its own heads."""
        heads, kv_heads = operands.query.shape[2], operands.key.shape[2]
        bias, dense = map(self.order.restore_logits, (operands.bias, mask.dense))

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

        def on_rank(operands: Operands, dense: jax.Array | None) -> Results:
            return attend(operands, replace(mask, dense=dense))

        def by_token(array: jax.Array) -> jax.Array:
            return self._join_heads(self._to_tokens(array), 2, heads, kv_heads)

        seed = operands.seed
        if seed is not None:
            root = jax.random.wrap_key_data(seed, impl="threefry2x32")
            seed = jax.random.bits(root, (self.ranks, 2), jnp.uint32)
        of_ranks = Operands(
            query=self._to_rows(self._split_heads(operands.query, 2, kv_heads)),
            key=keys_by_rank(operands.key),
            value=keys_by_rank(operands.value),
            bias=by_rank(bias, 1),
            sinks=by_rank(operands.sinks, 0),
            seed=seed,
        )
        results = jax.vmap(on_rank)(of_ranks, by_rank(dense, 1))
        max_logit = results.max_logit
        if max_logit is not None:
            max_logit = max_logit.reshape(self.ranks, self.kv_heads // self.ranks, -1)
            max_logit = self._join_heads(max_logit.swapaxes(0, 1), 0, heads, kv_heads)
        lse = None if results.lse is None else by_token(results.lse[..., None])[..., 0]
        return Results(by_token(results.output), lse, max_logit)

    def _split_heads(self, array: Same, axis: int, kv_heads: int) -> Same:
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


def choose_exchange(
    parallel: ContextParallel, operands: Operands, *, may_use_ring: bool
) -> Exchange:
    heads, kv_heads, ranks = operands.query.shape[2], operands.key.shape[2], parallel.size

    def with_copies(copies: int) -> Exchange:
        """Each copy of a key head serves a share of its query heads, on a rank of its own."""
        distinct, group = kv_heads + -kv_heads % (ranks // copies), heads // kv_heads
        padded = distinct * (group + -group % copies)
        return Exchange(order_of(parallel), ranks, padded, distinct * copies, copies)

    def with_fewest_heads() -> Exchange:
        choices = (with_copies(n) for n in range(1, ranks + 1) if ranks % n == 0)
        return min(choices, key=lambda exchange: (exchange.heads, exchange.kv_heads))

    best = with_fewest_heads()
    if may_use_ring and best.heads > heads * (1 + _MOST_SPARE_HEADS):
        ranks = math.gcd(heads, ranks)
        best = with_fewest_heads()
    # Where heads are sharded as well, each shard needs a key head.
    shards = math.gcd(_head_shards(operands.query, parallel.axis), best.heads // ranks)
    more = shards // math.gcd(shards, best.kv_heads // ranks)
    return replace(best, kv_heads=best.kv_heads * more, copies=best.copies * more)


def _head_shards(query: Any, context_axis: str) -> int:
    """Into how many shards the heads are cut. Where that is hidden, as under ``jit``, into how many
    they must be for each device to have work, because the batch is too small. It affects only time.
    """
    if not is_traced(query):
        return query.shape[2] // query.sharding.shard_shape(query.shape)[2]
    axes = meshes.automatic_axes(query)
    others = math.prod(n for axis, n in axes.items() if axis != context_axis)
    return others // math.gcd(others, len(query))


def _padded(array: Same, axis: int, size: int) -> Same:
    spare = size - array.shape[axis]
    return namespace(array).pad(array, [(0, spare * (at == axis)) for at in range(array.ndim)])


def _merge(array: jax.Array, axis: int) -> jax.Array:
    """Merge `axis` with the next one."""
    return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])
