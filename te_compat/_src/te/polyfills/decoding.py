"""A few queries over a long cache, as a call that keeps the whole GPU busy and reads each key once.

The query heads that share a key head become tokens of that head. The keys that all of a row's
queries see are cut into pieces, and each piece is a slot of the packed kernel with its own copy of
the queries. The few keys at either end, which only some queries see, are left to plain JAX. All
are merged by their log-sum-exp.

Axes: b is the batch, p counts the pieces, q the queries, k the keys, g the key heads, r the query
heads that share one, and d is the head size.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src import recent_keys
from te_compat._src.call import Operands, Results
from te_compat._src.jax_ext import control_flow, meshes
from te_compat._src.mask import Band, KeyRanges, Mask
from te_compat._src.plan import Attend
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import TILE, Polyfill
from te_compat._src.xla import attention as xla
from te_compat._src.xla.tiles import take

SHORTEST_PIECE = 256
_AT_ONCE = 128
"""A GPU works on about so many pieces times key heads at a time."""
_TURNS = 4
"""Rows differ in length. With so many turns, their pieces even out."""


class _Shares(NamedTuple):
    """Results over some of the keys each."""

    output: jax.Array  # bpqrgd
    lse: jax.Array  # bpqrg


def _pieces(call: KernelCall) -> int:
    keys = recent_keys.count(call.band, call.sizes) or call.kv_length
    turns = min(call.batch, _TURNS)
    wanted = math.ceil(turns * _AT_ONCE * call.devices / (call.batch * call.kv_heads))
    return max(min(wanted, keys // SHORTEST_PIECE), 2)


def _is_irregular(call: KernelCall) -> bool:
    """Whether it shows only at run time that the queries see one stretch of keys."""
    return call.has_mask or call.has_structure


def _simplify(call: KernelCall) -> KernelCall | None:
    if not call.sizes.is_decoding or call.kv_length <= SHORTEST_PIECE:
        return None
    if call.split or call.has_bias or call.options.dropout_rate:
        return None
    # Without causality, the queries of a later document may see any number of keys.
    is_regular = call.q_length == 1 or (
        call.has_neighbouring_queries and (call.slots == 1 or call.band.causal)
    )
    if not (is_regular or _is_irregular(call)):
        return None
    return replace(
        call.with_options(returns_lse=True),
        band=Band(),
        layout="packed",
        has_limit=True,
        slots=_pieces(call),
        q_length=_pieces(call) * call.q_length * call.heads // call.kv_heads,
        heads=call.kv_heads,
        has_mask=False,
        has_sinks=False,
        block_slots=0,
        branch_slots=0,
        has_neighbouring_queries=False,
    )


def _is_faster(call: KernelCall) -> bool:
    """The unpacked kernel has its own fast way for one query that sees the start of its row."""
    is_plain = call.layout != "packed" and not call.band.has_window
    if call.layout == "full" and not call.band.causal:
        return _is_irregular(call)
    return _is_irregular(call) or not (is_plain and call.q_length == 1)


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    if not _is_irregular(call):
        ranges = mask.key_ranges(call.sizes)
        return _in_pieces(call, attend, operands, mask, ranges, _common_keys(ranges, ranges.stop))
    pairs = mask.visibility(call.sizes).pairs
    pairs = jnp.broadcast_to(pairs, (call.batch, *pairs.shape[1:]))
    keys = jnp.arange(call.kv_length, dtype=jnp.int32)[None, None, None]
    ranges = KeyRanges.around(pairs)
    first = ranges.first
    is_hole = ~pairs & (keys >= first[:, None, :, None])
    common = _common_keys(ranges, jnp.where(is_hole, keys, call.kv_length).min(axis=(1, 3)))
    is_beyond = (first < common.first - _edge(call)) | (ranges.stop > common.stop + _edge(call))
    operands, mask = meshes.vary_together((operands, mask))
    # Outside the condition, the layers of a model can share the work on the slots.
    results = _in_pieces(call, attend, operands, mask, ranges, common)
    return jax.lax.cond(
        control_flow.max_over_examples(is_beyond & (first < ranges.stop)),
        lambda _: xla.attend(call.options, operands, mask),
        lambda results: results,
        results,
    )


def _edge(call: KernelCall) -> int:
    """How many keys at either end are left to plain JAX."""
    return call.q_length if call.q_length > 1 else 0


def _common_keys(ranges: KeyRanges, unbroken_until: jax.Array) -> KeyRanges:
    """``[batch, 1]``: a stretch that each query sees whole, if it sees any key before its end."""
    sees = ranges.first < ranges.stop
    if sees.shape[1] == 1:
        return KeyRanges(ranges.first, jnp.where(sees, unbroken_until, ranges.first))
    last = ranges.stop.max(axis=1, keepdims=True)
    stop = jnp.where(sees, unbroken_until, last).min(axis=1, keepdims=True)
    first = jnp.where(sees & (ranges.first < stop), ranges.first, -1).max(axis=1, keepdims=True)
    return KeyRanges(jnp.where(first < 0, stop, first), stop)


def _in_pieces(
    call: KernelCall,
    attend: Attend,
    operands: Operands,
    mask: Mask,
    ranges: KeyRanges,
    common: KeyRanges,
) -> Results:
    query = _folded(call, operands.query)
    sees = (ranges.first < ranges.stop)[..., None, None]
    if _edge(call):  # Padding may hold NaN, which would reach the keys' gradients.
        query = jnp.where(sees[..., None], query, 0)
    operands = operands._replace(query=query)
    shares = _on_the_kernel(call, attend, operands, common)
    if _edge(call):
        takes_part = sees & (ranges.first < common.stop)[..., None, None]
        shares = shares._replace(lse=jnp.where(takes_part[:, None], shares.lse, -jnp.inf))
        both = shares, _at_the_edges(call, operands, mask, common)
        shares = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *both)
    sinks = operands.sinks
    if sinks is not None:
        sinks = _folded(call, sinks.astype(jnp.float32)[None, None])[None]
    weights, lse = _softmax(shares.lse, 1, sinks)
    output = (shares.output * weights[..., None]).sum(axis=1)
    output = jnp.where(lse[..., None] == -jnp.inf, 0, output).astype(call.dtype)
    results = Results(output, lse if call.options.returns_lse else None)
    return results.by_token(lambda x: x.swapaxes(2, 3).reshape(*x.shape[:2], -1, *x.shape[4:]))


def _folded(call: KernelCall, array: jax.Array) -> jax.Array:
    """From ``[batch, tokens, heads, ...]`` to ``bqrg...``."""
    return array.reshape(*array.shape[:2], call.kv_heads, -1, *array.shape[3:]).swapaxes(2, 3)


def _on_the_kernel(
    call: KernelCall, attend: Attend, operands: Operands, keys: KeyRanges
) -> _Shares:
    pieces, (batch, q_length, group, kv_heads, _) = _pieces(call), operands.query.shape
    piece = jnp.arange(pieces, dtype=jnp.int32)[None]
    size = -((keys.first - keys.stop) // (pieces * TILE)) * TILE
    start = keys.first + piece * size
    length = jnp.minimum(size, keys.stop - start)
    tokens = jnp.full_like(start, q_length * group)
    spans = Spans(piece * tokens, tokens, start, length).only(length > 0)

    query = jnp.repeat(operands.query[:, None], pieces, axis=1)
    query = query.reshape(batch, -1, kv_heads, call.qk_dim)
    results = attend(Operands(query, operands.key, operands.value), Mask(Band(), spans))
    shape = batch, pieces, q_length, group, kv_heads
    assert results.lse is not None
    return _Shares(
        results.output.reshape(*shape, -1).astype(jnp.float32), results.lse.reshape(shape)
    )


def _at_the_edges(call: KernelCall, operands: Operands, mask: Mask, common: KeyRanges) -> _Shares:
    steps = jnp.arange(_edge(call), dtype=jnp.int32)[None]
    index = common.stop + steps
    if call.band.left is not None or _is_irregular(call):
        index = jnp.concatenate([common.first - 1 - steps, index], axis=1)
    visible = mask.key_ranges(call.sizes).holds(index[:, None])[:, :, None, None]
    index = jnp.clip(index, 0, call.kv_length - 1)
    if mask.dense is not None:
        dense = jnp.broadcast_to(mask.dense, (call.batch, *mask.dense.shape[1:3], call.kv_length))
        kept = jnp.take_along_axis(dense, index[:, None, None], axis=3).swapaxes(1, 2)
        visible &= _folded(call, kept) if kept.shape[2] > 1 else kept[:, :, None]
    used = visible.any(axis=(1, 2, 3))[..., None, None]
    key, value = (jnp.where(used, take(x, index), 0) for x in (operands.key, operands.value))
    products = jnp.einsum(
        "bqrgd,bkgd->bqrgk", operands.query, key, preferred_element_type=jnp.float32
    )
    weights, lse = _softmax(jnp.where(visible, products * call.options.scale, -jnp.inf), 4, None)
    output = jnp.einsum("bqrgk,bkgd->bqrgd", weights, value.astype(jnp.float32))
    return _Shares(output[:, None], lse[:, None])


def _softmax(logits: jax.Array, axis: int, sinks: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The weights and the log-sum-exp. If all logits are minus infinity, so is that."""
    largest = jax.lax.stop_gradient(logits).max(axis, keepdims=True)
    is_blind = largest == -jnp.inf
    peak = largest if sinks is None else jnp.maximum(largest, jax.lax.stop_gradient(sinks))
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    weights = jnp.exp(logits - peak)
    total = weights.sum(axis, keepdims=True) + (0 if sinks is None else jnp.exp(sinks - peak))
    total = jnp.where(is_blind, 1, total)
    return weights / total, jnp.where(is_blind, -jnp.inf, peak + jnp.log(total)).squeeze(axis)


POLYFILL = Polyfill(
    "the cache cut into pieces",
    2.5,
    _simplify,
    _run,
    _is_faster,
    suits=lambda kernel: kernel.packed,
)
