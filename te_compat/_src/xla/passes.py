"""The forward and backward pass over blocks. `blocks` names the axes.

The backward pass recomputes each tile from the softmax's statistics.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from te_compat._src.call import Options
from te_compat._src.jax_ext import meshes, versions
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.xla import tiles
from te_compat._src.xla.blocks import Blocks, schedule
from te_compat._src.xla.tiles import Tile, finite, take_queries


class Stats(NamedTuple):
    """Each is ``biqgr``. The log-sum-exp stays in two parts, or a huge bias would swallow one."""

    peak: jax.Array
    log_total: jax.Array
    largest: jax.Array
    """The largest visible logit, without the sink. Minus infinity if there is none."""


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def attend(blocks: Blocks, options: Options) -> tuple[jax.Array, Stats]:
    """The output, ``biqgrd``, and the statistics, which have no gradient."""
    return _forward(blocks, options)[0]


@standard_flags()
def _forward(blocks: Blocks, options: Options) -> tuple[tuple[jax.Array, Stats], Any]:
    keys, wide, narrow = tiles.prepare_keys(blocks), blocks.accumulator, blocks.query.dtype
    size = blocks.value.shape[-1]

    def accumulate(state: Any, tile: Tile) -> Any:
        peak, total, output = state
        new_peak = jnp.maximum(peak, tile.logits.max(axis=-1))
        decay = jnp.exp(peak - new_peak)
        weights = jnp.exp(tile.logits - new_peak[..., None])
        if narrow != wide:  # Summing the rounded weights afterwards is faster than one kernel.
            weights = versions.barrier(weights.astype(narrow))
        gathered = _product("bngrqk,bngkd->bngrqd", weights * tile.kept, tile.value, wide)
        total = total * decay + weights.sum(axis=-1, dtype=wide)
        return new_peak, total, output * decay[..., None] + gathered

    def step(results: Any, i: jax.Array) -> tuple[Any, None]:
        zeros = _zeros(take_queries(blocks.query, i)[..., 0], wide)
        state = zeros + jnp.finfo(wide).min, zeros, jnp.repeat(zeros[..., None], size, axis=-1)
        peak, total, output = tiles.fold(blocks, keys, options, i, accumulate, state)
        largest = jnp.where(total == 0, -jnp.inf, peak)
        if blocks.sinks is not None:
            before, peak = peak, jnp.maximum(peak, blocks.sinks[..., None])
            decay = jnp.exp(before - peak)
            total = total * decay + jnp.exp(blocks.sinks[..., None] - peak)
            output *= decay[..., None]
        total = jnp.where(total == 0, 1, total)
        found = (output / total[..., None]).astype(narrow), Stats(peak, jnp.log(total), largest)
        return jax.tree.map(partial(_put_queries, i), results, found), None

    zeros = _zeros(blocks.query[..., 0], wide)
    empty = jnp.repeat(zeros.astype(narrow)[..., None], size, axis=-1), Stats(zeros, zeros, zeros)
    results, _ = lax.scan(step, empty, schedule(blocks))
    results = jax.tree.map(lambda x: checkpoint_name(x, options.checkpoint_name), results)
    return results, (blocks, *results)


@standard_flags()
def _backward(options: Options, residuals: Any, cotangents: Any) -> tuple[Blocks]:
    blocks, output, stats = residuals
    keys, wide, narrow = tiles.prepare_keys(blocks), blocks.accumulator, blocks.query.dtype
    cotangent = cotangents[0]
    overlaps = (cotangent.astype(wide) * output.astype(wide)).sum(axis=-1)
    overlaps = jnp.where(stats.largest == -jnp.inf, 0, overlaps)

    def step(gradients: Any, i: jax.Array) -> tuple[Any, None]:
        query, d_output = (finite(take_queries(x, i)) for x in (blocks.query, cotangent))
        peak, log_total, overlap = (take_queries(x, i)[..., None] for x in (*stats[:2], overlaps))

        def accumulate(state: Any, tile: Tile) -> Any:
            d_query, d_key, d_value, d_bias = state
            weights = jnp.where(tile.visible, jnp.exp(tile.logits - peak - log_total), 0)
            d_weights = _product("bngrqd,bngkd->bngrqk", d_output, tile.value, wide) * tile.kept
            d_logits = weights * (d_weights - overlap)
            if d_bias is not None:
                shared_axes = tuple(axis for axis in range(2, 6) if d_bias.shape[axis + 1] == 1)
                update = jnp.where(tile.visible, d_logits, 0).sum(shared_axes, keepdims=True)
                d_bias = d_bias.at[tiles.logits_index(d_bias, i, tile.j)].add(update)
            d_products = jnp.where(tile.visible, d_logits * tile.slope, 0).astype(narrow)
            weights = (weights * tile.kept).astype(narrow)
            if narrow != wide:  # Or XLA would compute both again inside each product.
                weights, d_products = versions.barrier((weights, d_products))
            d_query += _product("bngrqk,bngkd->bngrqd", d_products, tile.key, wide)
            update = _product("bngrqk,bngrqd->bngkd", d_products, query, wide)
            d_key = _add_keys(d_key, tile.j, update)
            update = _product("bngrqk,bngrqd->bngkd", weights, d_output, wide)
            return d_query, d_key, _add_keys(d_value, tile.j, update), d_bias

        state = _zeros(query, wide), *gradients[1:]
        d_query, *shared = tiles.fold(blocks, keys, options, i, accumulate, state)
        return (_put_queries(i, gradients[0], d_query.astype(narrow)), *shared), None

    shared = jax.tree.map(lambda x: _zeros(x, wide), (keys.key, keys.value, blocks.bias))
    zeros = _zeros(blocks.query, narrow), *shared
    (d_query, d_key, d_value, d_bias), _ = lax.scan(step, zeros, schedule(blocks))
    d_sinks = None
    if blocks.sinks is not None:
        share = jnp.exp(blocks.sinks - stats.peak - stats.log_total)
        d_sinks = -(share * overlaps).sum(axis=(0, 1, 2))
    d_key, d_value = (array.astype(narrow).swapaxes(2, 3) for array in (d_key, d_value))
    gradients = d_query, d_key, d_value, d_bias, d_sinks
    return (Blocks._make([*gradients, None, None, None, None]),)


attend.defvjp(_forward, _backward)


def _zeros(like: jax.Array, dtype: Any) -> jax.Array:
    """Inside ``shard_map``, a loop's state must vary over the shards from the start."""
    return meshes.vary_together((jnp.zeros_like(like, dtype), like))[0]


def _product(axes: str, left: jax.Array, right: jax.Array, dtype: Any) -> jax.Array:
    return jnp.einsum(axes, left.astype(right.dtype), right, preferred_element_type=dtype)


def _put_queries(i: jax.Array, array: jax.Array, update: jax.Array) -> jax.Array:
    """The inverse of `take_queries`."""

    def put(row: jax.Array, at: jax.Array, update: jax.Array) -> jax.Array:
        return row.at[at].set(update, unique_indices=True, mode="promise_in_bounds")

    return jax.vmap(put)(array, i, jnp.moveaxis(update, 4, 2))


@jax.vmap
def _add_keys(row: jax.Array, j: jax.Array, update: jax.Array) -> jax.Array:
    """Updates of one key block are summed first, so that the result has no race in it."""
    if len(j) > 1:
        same, member = j[:, None] == j, jnp.arange(len(j), dtype=jnp.int32)
        update = jnp.where(same[..., None, None, None], update, 0).sum(axis=1)
        j = jnp.where(same.argmax(axis=1) == member, j, len(row) + member)
    return row.at[j].add(update, unique_indices=True, mode="drop")
