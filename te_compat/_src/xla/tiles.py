"""Visiting the tiles of logits that some query blocks touch. `blocks` names the axes.

Documents, causality and windows all come to one thing: each query sees a range of keys, in which
only branches leave a gap. A block of queries visits only the key blocks that its ranges touch.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.call import Options
from te_compat._src.jax_ext import control_flow
from te_compat._src.xla.blocks import Blocks, key_blocks, on_a_cpu

State = TypeVar("State")


class Keys(NamedTuple):
    """Keys and values in the layout of the products, and `contained`."""

    key: jax.Array  # bjgkd
    value: jax.Array  # bjgkd


class Tile(NamedTuple):
    """Each of the query blocks against one block of keys."""

    j: jax.Array  # bn
    key: jax.Array  # bngkd
    value: jax.Array  # bngkd
    visible: jax.Array  # broadcasts to bngrqk
    logits: jax.Array  # bngrqk, without the bias; meaningless where not visible
    bias: jax.Array | None  # broadcasts to bngrqk
    slope: jax.Array | float  # The derivative of the logits by the products of query and key.
    kept: jax.Array | float  # Dropout's factor.


def take(array: jax.Array, index: jax.Array) -> jax.Array:
    """``array[row, index[row]]`` for each row. With vmap, a sharded batch stays sharded."""
    return jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(array, index)


def take_queries(array: jax.Array, i: jax.Array) -> jax.Array:
    """From ``biqgr...`` to ``bngrq...``."""
    return jnp.moveaxis(take(array, i), 2, 4)


def finite(array: jax.Array) -> jax.Array:
    """For products in which a masked weight of 0 must not meet another document's NaN."""
    return jnp.where(jnp.isfinite(array), array, 0)


def contained(key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """If a token's key or value is not finite, its key becomes NaN and its value finite. So it
    spoils the queries that see it, and no others."""
    sound = jnp.isfinite(key).all(axis=-1) & jnp.isfinite(value).all(axis=-1)
    return jnp.where(sound[..., None], key, jnp.nan), finite(value)


def prepare_keys(blocks: Blocks) -> Keys:
    return Keys(*contained(blocks.key.swapaxes(2, 3), blocks.value.swapaxes(2, 3)))


def logits_index(array: jax.Array, i: jax.Array, j: jax.Array) -> tuple[jax.Array, ...]:
    """Where the tiles lie in a bias or a mask."""
    index = jnp.arange(len(i), dtype=jnp.int32)[:, None], i, j
    return tuple(jnp.minimum(at, n - 1) for at, n in zip(index, array.shape, strict=False))


def fold(
    blocks: Blocks,
    keys: Keys,
    options: Options,
    i: jax.Array,
    step: Callable[[State, Tile], State],
    state: State,
) -> State:
    """Fold ``step(state, tile)`` over the key blocks that the query blocks `i` touch."""
    query = take_queries(blocks.query, i)
    ranges = jax.tree.map(lambda index: take(index, i), blocks.ranges)
    _, count, size, _, _ = blocks.key.shape
    touched = key_blocks(ranges, size)

    def visit(offset: jax.Array, state: State) -> State:
        # A block that has run out of keys goes on to some that it cannot see.
        block = touched.block(offset)
        column = block[..., None, None] * size + jnp.arange(size, dtype=jnp.int32)
        visible = ranges.holds(column)[:, :, None, None]
        j = jnp.minimum(block, count - 1)
        key, value = (take(array, j) for array in keys)
        products = jnp.einsum(
            "bngrqd,bngkd->bngrqk", query, key, preferred_element_type=blocks.accumulator
        )
        logits = products * options.scale
        slope: jax.Array | float = options.scale
        if options.soft_cap is not None:
            squashed = jnp.tanh(logits / options.soft_cap)
            logits, slope = options.soft_cap * squashed, options.scale * (1 - squashed**2)
        bias = None if blocks.bias is None else blocks.bias[logits_index(blocks.bias, i, j)]
        if blocks.mask is not None:
            visible &= blocks.mask[logits_index(blocks.mask, i, j)]
        kept = _dropout(blocks.seed, options.dropout_rate, i * count + j, logits)
        return step(state, Tile(j, key, value, visible, logits, bias, slope, kept))

    rounds = control_flow.max_over_examples(touched.visits)
    if on_a_cpu():
        return lax.fori_loop(jnp.int32(0), rounds, visit, state)
    # On a GPU each round waits for the host. A first tile outside the loop saves one such wait, and
    # the passes that would write and read a state of zeros.
    return lax.fori_loop(jnp.int32(1), rounds, visit, visit(jnp.int32(0), state))


def _dropout(
    seed: jax.Array | None, rate: float, tiles: jax.Array, logits: jax.Array
) -> jax.Array | float:
    if seed is None:
        return 1.0
    root = jax.random.wrap_key_data(seed, impl="threefry2x32")

    def draw(row: jax.Array, tile: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(root, row), tile)
        return jax.random.uniform(key, logits.shape[2:], jnp.float32) >= rate

    kept = jax.vmap(jax.vmap(draw, (None, 0)))(jnp.arange(len(tiles)), tiles)
    return kept.astype(logits.dtype) / (1 - rate)
