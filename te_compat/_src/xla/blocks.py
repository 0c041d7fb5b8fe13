"""Cutting the operands into blocks, and choosing which query blocks run together.

Axes: b is the batch, i and j count query and key blocks, q and k the tokens in one, g the key
heads, r the query heads that share one, d the head size, and n the query blocks of a row that run
together.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands
from te_compat._src.mask import KeyRanges

_BLOCK = 256
# One block of queries leaves most of a GPU idle, so it takes this many heads of blocks at a time.
_HEADS_AT_ONCE = 256
_MOST_TOGETHER = 16


class Blocks(NamedTuple):
    query: jax.Array  # biqgrd
    key: jax.Array  # bjkgd
    value: jax.Array  # bjkgd
    bias: jax.Array | None  # bijgrqk, with 1 for any axis that broadcasts
    sinks: jax.Array | None  # gr
    mask: jax.Array | None  # as the bias
    seed: jax.Array | None
    ranges: KeyRanges  # biq

    @property
    def accumulator(self) -> jnp.dtype:
        """The dtype of sums and of the softmax."""
        return jnp.promote_types(self.query.dtype, jnp.float32)


def cut(operands: Operands, mask: jax.Array | None, ranges: KeyRanges) -> Blocks:
    (query, key, value), bias, sinks = operands.qkv, operands.bias, operands.sinks
    batch, q_length, heads, size = query.shape
    groups = key.shape[2]
    wide = jnp.float64 if query.dtype == jnp.float64 else jnp.float32
    # An accelerator multiplies 16-bit numbers far faster. A CPU does not.
    dtype = query.dtype if query.dtype.itemsize == 2 and not on_a_cpu() else wide
    q_blocks, kv_blocks = -(-q_length // _BLOCK), -(-key.shape[1] // _BLOCK)
    rows = batch if bias is not None or mask is not None else _independent_rows(batch)
    joined = batch // rows
    together = _together(rows, heads, joined * q_blocks)
    q_blocks += -q_blocks % (together // math.gcd(together, joined))
    # The keys of a joined row lie behind those of the rows before it.
    kv_tokens = kv_blocks * -(-key.shape[1] // kv_blocks)
    offset = (jnp.arange(batch, dtype=jnp.int32) % joined * kv_tokens)[:, None]

    def blocks_of(array: jax.Array, count: int) -> jax.Array:
        array = _split(array, 1, count)
        return array.reshape(rows, -1, *array.shape[2:])

    def like_logits(array: jax.Array) -> jax.Array:
        array = array.reshape(len(array), min(groups, array.shape[1]), -1, *array.shape[2:])
        for axis, count in (4, kv_blocks), (3, q_blocks):
            array = _split(array, axis, count if array.shape[axis] > 1 else 1)
        return array.transpose(0, 3, 5, 1, 2, 4, 6)

    return Blocks(
        query=blocks_of(query.reshape(batch, q_length, groups, -1, size), q_blocks).astype(dtype),
        key=blocks_of(key, kv_blocks).astype(dtype),
        value=blocks_of(value, kv_blocks).astype(dtype),
        bias=None if bias is None else like_logits(bias).astype(wide),
        sinks=None if sinks is None else sinks.reshape(groups, -1).astype(wide),
        mask=None if mask is None else like_logits(mask),
        seed=operands.seed,
        ranges=jax.tree.map(lambda index: blocks_of(index + offset, q_blocks), ranges),
    )


def schedule(blocks: Blocks) -> jax.Array:
    """``int32[steps, b, n]``: the query blocks of each step.

    A step takes as long as its busiest block, so blocks with like amounts of work run together.
    Each row is sorted by itself, which keeps a sharded batch sharded.
    """
    batch, count, _, groups, shared, _ = blocks.query.shape
    touched = key_blocks(blocks.ranges, blocks.key.shape[2]).visits
    order = jnp.argsort(touched, axis=1).astype(jnp.int32)
    together = math.gcd(_together(batch, groups * shared, count), count)
    return order.reshape(batch, -1, together).swapaxes(0, 1)


class Touched(NamedTuple):
    """The key blocks that each block of queries touches."""

    begin: jax.Array
    visits: jax.Array
    gap: KeyRanges | None = None
    """The key blocks among them that lie in the gap of all its queries, and are not counted."""

    def block(self, visit: jax.Array) -> jax.Array:
        index = self.begin + visit
        if self.gap is None:
            return index
        return jnp.where(index < self.gap.first, index, index + self.gap.stop - self.gap.first)


def key_blocks(ranges: KeyRanges, size: int) -> Touched:
    sees, most = ranges.stop > ranges.first, jnp.iinfo(jnp.int32).max
    end = jnp.where(sees, -(-ranges.stop // size), 0).max(axis=-1)
    begin = jnp.minimum(jnp.where(sees, ranges.first // size, most).min(axis=-1), end)
    if ranges.gap is None:
        return Touched(begin, end - begin)
    first = jnp.clip(jnp.where(sees, -(-ranges.gap.first // size), 0).max(axis=-1), begin, end)
    stop = jnp.clip(jnp.where(sees, ranges.gap.stop // size, most).min(axis=-1), first, end)
    return Touched(begin, end - begin - (stop - first), KeyRanges(first, stop))


def on_a_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _independent_rows(batch: int) -> int:
    """Rows are joined end to end, so that more blocks are sorted together. However the batch is
    sharded, no joined row spans two devices."""
    return batch if on_a_cpu() else math.gcd(batch, jax.device_count())


def _together(batch: int, heads: int, q_blocks: int) -> int:
    if on_a_cpu():
        return 1
    most = max(min(_HEADS_AT_ONCE // (batch * heads), _MOST_TOGETHER, q_blocks), 1)
    return 1 << most.bit_length() - 1


def _split(array: jax.Array, axis: int, blocks: int) -> jax.Array:
    """Cut `axis` into (blocks, tokens), padding it as little as equal blocks allow."""
    spare = -array.shape[axis] % blocks
    array = jnp.pad(array, [(0, spare * (at == axis)) for at in range(array.ndim)])
    return array.reshape(*array.shape[:axis], blocks, -1, *array.shape[axis + 1 :])
