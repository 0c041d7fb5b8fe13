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

_ADDED_AT_ONCE = 8
"""The work of `_add_keys` grows with the square of this."""


class Stats(NamedTuple):
    """Each is ``biqgr``. The log-sum-exp stays in parts, or a huge one would swallow the rest.
    Only `log_total` has a gradient, which is that of the sum."""

    shift: jax.Array | None
    """The largest visible bias, or the sink. It is subtracted before a bias meets the logits."""
    peak: jax.Array
    log_total: jax.Array
    largest: jax.Array
    """The largest visible logit, without the sink. Minus infinity if there is none."""


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def attend(blocks: Blocks, options: Options) -> tuple[jax.Array, Stats]:
    """The output, ``biqgrd``, and the statistics."""
    return _forward(blocks, options)


def _forward_and_save(blocks: Blocks, options: Options) -> tuple[tuple[jax.Array, Stats], Any]:
    # Remat does not look inside `attend`. In JAX 0.6, a scan that it splits forgets its mesh.
    results = attend(blocks, options)
    results = jax.tree.map(lambda x: checkpoint_name(x, options.checkpoint_name), results)
    return results, (blocks, *results)


@standard_flags()
def _forward(blocks: Blocks, options: Options) -> tuple[jax.Array, Stats]:
    keys, wide, narrow = tiles.prepare_keys(blocks), blocks.accumulator, blocks.query.dtype
    size, lowest = blocks.value.shape[-1], jnp.finfo(wide).min

    def accumulate(state: Any, tile: Tile) -> Any:
        (shift, peak, total, output), logits = state, tile.logits
        if tile.bias is not None:
            bias = jnp.where(tile.visible, tile.bias, -jnp.inf)
            before, shift = shift, jnp.maximum(shift, bias.max(axis=-1))
            peak = jnp.maximum(peak + (before - shift), lowest)
            logits += bias - shift[..., None]
        logits = jnp.where(tile.visible, logits, -jnp.inf)
        new_peak = jnp.maximum(peak, logits.max(axis=-1))
        decay = jnp.exp(peak - new_peak)
        weights = jnp.exp(logits - new_peak[..., None])
        total = total * decay + weights.sum(axis=-1)
        weights = _stored(weights * tile.kept, narrow)
        gathered = _compact(_product("bngrqk,bngkd->bngrqd", weights, tile.value, wide), narrow)
        return shift, new_peak, total, output * decay[..., None] + gathered

    def step(results: Any, i: jax.Array) -> tuple[Any, None]:
        zeros = _zeros(take_queries(blocks.query, i)[..., 0], wide)
        sinks, shift = None if blocks.sinks is None else blocks.sinks[..., None], None
        if blocks.bias is not None:
            shift = zeros + (lowest if sinks is None else jnp.maximum(sinks, lowest))
        state = shift, zeros + lowest, zeros, jnp.repeat(zeros[..., None], size, axis=-1)
        shift, peak, total, output = tiles.fold(blocks, keys, options, i, accumulate, state)
        largest = jnp.where(total == 0, -jnp.inf, peak if shift is None else peak + shift)
        if sinks is not None:
            sinks = _less(sinks, shift)
            before, peak = peak, jnp.maximum(peak, sinks)
            decay = jnp.exp(before - peak)
            total = total * decay + jnp.exp(sinks - peak)
            output *= decay[..., None]
        total = jnp.where(total == 0, 1, total)
        output /= total[..., None]
        found = output.astype(narrow), Stats(shift, peak, jnp.log(total), largest)
        return jax.tree.map(partial(_put_queries, i), results, found), None

    zeros = _zeros(blocks.query[..., 0], wide)
    stats = Stats(None if blocks.bias is None else zeros, zeros, zeros, zeros)
    empty = jnp.repeat(zeros.astype(narrow)[..., None], size, axis=-1), stats
    return lax.scan(step, empty, schedule(blocks))[0]


@standard_flags()
def _backward(options: Options, residuals: Any, cotangents: Any) -> tuple[Blocks]:
    meshes.refuse_scatter_that_aborts()
    blocks, output, stats = residuals
    keys, wide, narrow = tiles.prepare_keys(blocks), blocks.accumulator, blocks.query.dtype
    cotangent = cotangents[0]
    overlaps = (cotangent.astype(wide) * output.astype(wide)).sum(axis=-1)
    if options.returns_lse:  # That adds to each logit's gradient its weight times the cotangent.
        overlaps -= cotangents[1].log_total
    overlaps = jnp.where(stats.largest == -jnp.inf, 0, overlaps)

    def statistics_of(i: jax.Array) -> list[jax.Array]:
        """XLA fuses these into a product only if they are a loop's state, with r and q as one axis.

        So each step fetches those of the next.
        """
        wanted = stats.peak, stats.log_total, overlaps, stats.shift
        taken = (take_queries(x, i) for x in wanted if x is not None)
        return [x.reshape(*x.shape[:3], -1) for x in taken]

    def step(carried: Any, steps: Any) -> tuple[Any, None]:
        (gradients, statistics), (i, following) = carried, steps
        query, d_output = (finite(take_queries(x, i)) for x in (blocks.query, cotangent))
        peak, log_total, overlap, *shift = (x.reshape(*query.shape[:-1], 1) for x in statistics)

        def accumulate(state: Any, tile: Tile) -> Any:
            d_query, d_key, d_value, d_bias = state
            logits = tile.logits if tile.bias is None else tile.logits + (tile.bias - shift[0])
            weights = jnp.exp(logits - peak - log_total)
            d_weights = _product("bngrqd,bngkd->bngrqk", d_output, tile.value, wide) * tile.kept
            # These cancel where one key takes all the weight, so only their difference is rounded.
            centred = d_weights - overlap
            # Rounding pays only where XLA can fuse it into the product.
            if blocks.seed is None:
                centred = _compact(centred, narrow)
            if options.soft_cap is None and d_bias is None:
                weights = _compact(weights, narrow)
            d_logits = weights * centred
            if d_bias is not None:
                shared_axes = tuple(axis for axis in range(2, 6) if d_bias.shape[axis + 1] == 1)
                update = jnp.where(tile.visible, d_logits, 0).sum(shared_axes, keepdims=True)
                d_bias = d_bias.at[tiles.logits_index(d_bias, i, tile.j)].add(update)
            both = weights * tile.kept, d_logits * tile.slope
            weights, d_products = _stored([jnp.where(tile.visible, x, 0) for x in both], narrow)
            d_query += _product("bngrqk,bngkd->bngrqd", d_products, finite(tile.key), wide)
            update = _product("bngrqk,bngrqd->bngkd", d_products, query, wide)
            d_key = _add_keys(d_key, tile.j, _compact(update, narrow))
            update = _product("bngrqk,bngrqd->bngkd", weights, d_output, wide)
            d_value = _add_keys(d_value, tile.j, _compact(update, narrow))
            return d_query, d_key, d_value, d_bias

        state = _zeros(query, wide), *gradients[1:]
        d_query, *shared = tiles.fold(blocks, keys, options, i, accumulate, state)
        gradients = _put_queries(i, gradients[0], d_query.astype(narrow)), *shared
        return (gradients, statistics_of(following)), None

    shared = jax.tree.map(lambda x: _zeros(x, wide), (keys.key, keys.value, blocks.bias))
    zeros, steps = (_zeros(blocks.query, narrow), *shared), schedule(blocks)
    start = zeros, statistics_of(steps[0])
    (gradients, _), _ = lax.scan(step, start, (steps, jnp.roll(steps, -1, axis=0)))
    d_query, d_key, d_value, d_bias = gradients
    d_sinks = None
    if blocks.sinks is not None:
        share = jnp.exp(_less(blocks.sinks, stats.shift) - stats.peak - stats.log_total)
        d_sinks = -(share * overlaps).sum(axis=(0, 1, 2))
    d_key, d_value = (array.astype(narrow).swapaxes(2, 3) for array in (d_key, d_value))
    nothing = Blocks._make([None] * len(blocks))
    return (nothing._replace(query=d_query, key=d_key, value=d_value, bias=d_bias, sinks=d_sinks),)


attend.defvjp(_forward_and_save, _backward)


def _less(array: jax.Array, shift: jax.Array | None) -> jax.Array:
    return array if shift is None else array - shift


def _zeros(like: jax.Array, dtype: Any) -> jax.Array:
    """Inside ``shard_map``, a loop's state must vary over the shards from the start."""
    return meshes.vary_together((jnp.zeros_like(like, dtype), like))[0]


def _stored(arrays: Any, dtype: Any) -> Any:
    """Round and write to memory once. XLA would compute them again inside each product."""
    arrays = jax.tree.map(lambda x: x.astype(dtype), arrays)
    return versions.barrier(arrays) if dtype.itemsize == 2 else arrays


def _compact(array: jax.Array, narrow: Any) -> jax.Array:
    """Pass a product through memory in bfloat16, if the operands have it. float16 may overflow."""
    return _stored(array, narrow).astype(array.dtype) if narrow == jnp.bfloat16 else array


def _product(axes: str, left: jax.Array, right: jax.Array, dtype: Any) -> jax.Array:
    return jnp.einsum(axes, left, right, preferred_element_type=dtype)


def _put_queries(i: jax.Array, array: jax.Array, update: jax.Array) -> jax.Array:
    """The inverse of `take_queries`."""

    def put(row: jax.Array, at: jax.Array, update: jax.Array) -> jax.Array:
        return row.at[at].set(update, unique_indices=True, mode="promise_in_bounds")

    return jax.vmap(put)(array, i, jnp.moveaxis(update, 4, 2))


@jax.vmap
def _add_keys(row: jax.Array, j: jax.Array, update: jax.Array) -> jax.Array:
    """Updates of one key block are summed first, so that the result has no race in it."""
    for start in range(0, len(j), _ADDED_AT_ONCE):
        at, parts = (array[start : start + _ADDED_AT_ONCE] for array in (j, update))
        same, member = at[:, None] == at, jnp.arange(len(at), dtype=jnp.int32)
        terms = (jnp.where(same[:, n, None, None, None], x[None], 0) for n, x in enumerate(parts))
        at = jnp.where(same.argmax(axis=1) == member, at, len(row) + member)
        row = row.at[at].add(sum(terms), unique_indices=True, mode="drop")
    return row
