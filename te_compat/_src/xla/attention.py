"""The ``"xla"`` implementation: block-wise attention in plain JAX, with linear memory.

Documents, causality and windows all come to one thing: each query sees a contiguous range of
keys. A block of queries visits only the key blocks that its ranges touch, and the backward pass
recomputes each block from the log of the softmax's denominator.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap

from te_compat._src.call import Operands, Options
from te_compat._src.jax_ext import meshes
from te_compat._src.segments.orders import Order
from te_compat._src.segments.spans import Spans, whole_rows

_BLOCK = 256


class _Blocks(NamedTuple):
    """Operands cut into blocks. Axes: i and j count query and key blocks, q and k the tokens in
    one, b is the batch, g the key heads, r the query heads that share one, d the head size."""

    query: jax.Array  # ibgrqd
    key: jax.Array  # bjgkd
    value: jax.Array  # bjgkd
    bias: jax.Array | None  # ibjgrqk, with 1 for any axis that broadcasts
    sinks: jax.Array | None  # gr
    seed: jax.Array | None
    first: jax.Array  # ibq: the first key that a query sees
    stop: jax.Array  # ibq: one past the last


@partial(jax.jit, static_argnames=("options", "order"))
def attend(
    operands: Operands, spans: Spans | None, options: Options, order: Order | None
) -> jax.Array:
    if order:  # Context parallelism gives the same result here, and saves no memory.
        query, key, value = map(order.restore, operands[:3])
        operands = operands._replace(query=query, key=key, value=value)
        return order.reorder(attend(operands, spans, options, None))
    batch, q_length, heads, _ = operands.query.shape
    if spans is None:
        spans = jax.tree.map(jnp.asarray, whole_rows(batch, q_length, operands.key.shape[1]))
    first, stop = spans.key_ranges(q_length, options.left, options.right, options.bottom_right)
    blocks = meshes.vary_together(_cut(operands, first, stop))
    output = _attend_blocks(blocks, options).transpose(1, 0, 4, 2, 3, 5)
    output = output.reshape(batch, -1, heads, output.shape[-1])[:, :q_length]
    if spans.nan_tokens is not None:
        marked = (jnp.arange(q_length)[None, :, None] == spans.nan_tokens[:, None]).any(axis=2)
        output = jnp.where(marked[..., None, None], jnp.nan, output)
    return output.astype(operands.query.dtype)


def _split(array: jax.Array, axis: int) -> jax.Array:
    """Cut `axis` into (blocks, tokens), padding it as little as equal blocks allow."""
    length = array.shape[axis]
    blocks = -(-length // _BLOCK)
    array = jnp.pad(array, [(0, -length % blocks * (at == axis)) for at in range(array.ndim)])
    return array.reshape(*array.shape[:axis], blocks, -1, *array.shape[axis + 1 :])


def _cut(operands: Operands, first: jax.Array, stop: jax.Array) -> _Blocks:
    query, key, value, bias, sinks, seed = operands
    dtype = jnp.float64 if query.dtype == jnp.float64 else jnp.float32
    groups = key.shape[2]
    query = _split(query.reshape(*query.shape[:2], groups, -1, query.shape[3]), 1)
    key, value = (_split(x, 1).transpose(0, 1, 3, 2, 4).astype(dtype) for x in (key, value))
    if bias is not None:
        bias = bias.reshape(len(bias), min(groups, bias.shape[1]), -1, *bias.shape[2:])
        bias = _split(_split(bias, 4), 3).transpose(3, 0, 5, 1, 2, 4, 6).astype(dtype)
    if sinks is not None:
        sinks = sinks.reshape(groups, -1).astype(dtype)
    first, stop = (_split(x, 1).transpose(1, 0, 2) for x in (first, stop))
    query = query.transpose(1, 0, 3, 4, 2, 5).astype(dtype)
    return _Blocks(query, key, value, bias, sinks, seed, first, stop)


@custom_vmap
def _longest(counts: jax.Array) -> jax.Array:
    return counts.max()


@_longest.def_vmap
def _longest_of_all(size: int, batched: Any, counts: jax.Array) -> tuple[jax.Array, bool]:
    # With a trip count for each example, vmap would copy the loop's whole state at every step.
    return _longest(counts), False


def _finite(array: jax.Array) -> jax.Array:
    """For products in which a masked weight of 0 must not meet another document's NaN."""
    return jnp.where(jnp.isfinite(array), array, 0)


def _key_blocks(first: jax.Array, stop: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """For a block of queries in each row, the first key block that it touches, and how many."""
    sees = stop > first
    end = jnp.where(sees, -(-stop // size), 0).max(axis=-1)
    begin = jnp.minimum(jnp.where(sees, first // size, jnp.iinfo(jnp.int32).max).min(axis=-1), end)
    return begin, end - begin


class _Tile(NamedTuple):
    """One block of queries against one block of keys in each row."""

    j: jax.Array  # b
    key: jax.Array  # bgkd
    value: jax.Array  # bgkd
    visible: jax.Array  # b11qk
    logits: jax.Array  # bgrqk, -inf where not visible
    kept: jax.Array | float  # bgrqk, dropout's factor


def _bias_index(bias: jax.Array, i: jax.Array, j: jax.Array) -> tuple[jax.Array, ...]:
    index = i, jnp.arange(len(j)), j
    return tuple(jnp.minimum(at, n - 1) for at, n in zip(index, bias.shape, strict=False))


def _fold_tiles(blocks: _Blocks, options: Options, i: jax.Array, step: Any, state: Any) -> Any:
    """Fold ``step(state, tile)`` over the key blocks that query block `i` touches."""
    query, first, stop = blocks.query[i], blocks.first[i], blocks.stop[i]
    _, count, _, size, _ = blocks.key.shape
    begin, touched = _key_blocks(first, stop, size)

    def visit(offset: jax.Array, state: Any) -> Any:
        # A row that has run out of blocks goes on to keys that it cannot see.
        column = (begin + offset)[:, None, None] * size + jnp.arange(size, dtype=jnp.int32)
        visible = ((first[..., None] <= column) & (column < stop[..., None]))[:, None, None]
        j = jnp.minimum(begin + offset, count - 1)
        key, value = (jax.vmap(lambda row, at: row[at])(x, j) for x in (blocks.key, blocks.value))
        logits = jnp.einsum("bgrqd,bgkd->bgrqk", query, key) * options.scale
        if blocks.bias is not None:
            logits += blocks.bias[_bias_index(blocks.bias, i, j)]
        # A value that is not finite spoils the queries that see it, and only those.
        sound = jnp.isfinite(value).all(axis=-1)[:, :, None, None]
        logits = jnp.where(visible, jnp.where(sound, logits, jnp.nan), -jnp.inf)
        kept = _dropout(blocks.seed, options.dropout_rate, i * count + j, logits)
        return step(state, _Tile(j, _finite(key), _finite(value), visible, logits, kept))

    return lax.fori_loop(jnp.int32(0), _longest(touched), visit, state)


def _dropout(
    seed: jax.Array | None, rate: float, tiles: jax.Array, logits: jax.Array
) -> jax.Array | float:
    if seed is None:
        return 1.0
    root = jax.random.wrap_key_data(seed, impl="threefry2x32")

    def draw(row: jax.Array, tile: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(root, row), tile)
        return jax.random.uniform(key, logits.shape[1:], jnp.float32) >= rate

    return jax.vmap(draw)(jnp.arange(len(tiles)), tiles).astype(logits.dtype) / (1 - rate)


def _forward(blocks: _Blocks, options: Options) -> tuple[jax.Array, Any]:
    def accumulate(state: Any, tile: _Tile) -> Any:
        peak, total, output = state
        new_peak = jnp.maximum(peak, tile.logits.max(axis=-1))
        decay = jnp.exp(peak - new_peak)
        weights = jnp.exp(tile.logits - new_peak[..., None])
        gathered = jnp.einsum("bgrqk,bgkd->bgrqd", weights * tile.kept, tile.value)
        return new_peak, total * decay + weights.sum(axis=-1), output * decay[..., None] + gathered

    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        zeros = jnp.zeros_like(blocks.query[0, ..., 0])
        peak, total = zeros + jnp.finfo(zeros.dtype).min, zeros
        if blocks.sinks is not None:
            peak = jnp.maximum(peak, blocks.sinks[None, ..., None])
            total = jnp.exp(blocks.sinks[None, ..., None] - peak)
        output = jnp.repeat(zeros[..., None], blocks.value.shape[-1], axis=-1)
        peak, total, output = _fold_tiles(blocks, options, i, accumulate, (peak, total, output))
        total = jnp.where(total == 0, 1, total)
        return output / total[..., None], jnp.stack([peak, jnp.log(total)])

    output, lse = lax.map(query_block, jnp.arange(len(blocks.query), dtype=jnp.int32))
    output, lse = (checkpoint_name(x, options.checkpoint_name) for x in (output, lse))
    return output, (blocks, output, lse)


def _backward(options: Options, residuals: Any, cotangent: jax.Array) -> tuple[_Blocks]:
    blocks, output, lse = residuals
    # The log-denominator stays in two parts: added, a huge bias would swallow the small one.
    peak, log_total = lse[:, 0, ..., None], lse[:, 1, ..., None]
    cotangent = jnp.where((blocks.stop > blocks.first)[:, :, None, None, :, None], cotangent, 0)
    overlap = (cotangent * output).sum(axis=-1, keepdims=True)
    add_rows = jax.vmap(lambda row, at, update: row.at[at].add(update, unique_indices=True))

    def query_block(shared: Any, i: jax.Array) -> Any:
        query, d_block = _finite(blocks.query[i]), _finite(cotangent[i])

        def accumulate(state: Any, tile: _Tile) -> Any:
            d_query, (d_key, d_value, d_bias) = state
            weights = jnp.where(tile.visible, jnp.exp(tile.logits - peak[i] - log_total[i]), 0)
            d_weights = jnp.einsum("bgrqd,bgkd->bgrqk", d_block, tile.value) * tile.kept
            d_logits = jnp.where(tile.visible, weights * (d_weights - overlap[i]), 0)
            if d_bias is not None:
                shared_axes = tuple(axis for axis in range(1, 5) if d_bias.shape[2 + axis] == 1)
                update = d_logits.sum(axis=shared_axes, keepdims=True)
                d_bias = d_bias.at[_bias_index(d_bias, i, tile.j)].add(update)
            d_logits *= options.scale
            d_query += jnp.einsum("bgrqk,bgkd->bgrqd", d_logits, tile.key)
            d_key = add_rows(d_key, tile.j, jnp.einsum("bgrqk,bgrqd->bgkd", d_logits, query))
            update = jnp.einsum("bgrqk,bgrqd->bgkd", weights * tile.kept, d_block)
            return d_query, (d_key, add_rows(d_value, tile.j, update), d_bias)

        state = jnp.zeros_like(query), shared
        d_query, shared = _fold_tiles(blocks, options, i, accumulate, state)
        return shared, d_query

    zeros = jax.tree.map(jnp.zeros_like, (blocks.key, blocks.value, blocks.bias))
    shared, d_query = lax.scan(query_block, zeros, jnp.arange(len(output), dtype=jnp.int32))
    d_sinks = None
    if blocks.sinks is not None:
        share = jnp.exp(blocks.sinks[None, None, ..., None, None] - peak - log_total)
        d_sinks = -(share * overlap).sum(axis=(0, 1, 4, 5))
    # The seed and the key ranges have no gradient.
    return (_Blocks._make([d_query, *shared, d_sinks, None, None, None]),)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _attend_blocks(blocks: _Blocks, options: Options) -> jax.Array:
    return _forward(blocks, options)[0]


_attend_blocks.defvjp(_forward, _backward)
