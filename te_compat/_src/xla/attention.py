"""The ``"xla"`` implementation: block-wise attention in plain JAX, with linear memory."""

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from te_compat._src.call import Call, Operands, Options, Results
from te_compat._src.jax_ext import meshes
from te_compat._src.segments.arrays import materialized
from te_compat._src.segments.orders import Order
from te_compat._src.segments.spans import Spans, whole_rows
from te_compat._src.xla import blocks, passes

if TYPE_CHECKING:
    from te_compat._src.all_to_all import Exchange


def attend(call: Call, spans: Spans | None) -> Results:
    operands, parallel = call.operands, call.context_parallel
    if parallel is None or parallel._runs_in_steps:
        return _attend_in_order(operands, spans, call.options, call.order)
    # Imported here, because it uses JAX's internals and no other call of "xla" needs it.
    from te_compat._src import all_to_all

    exchange = all_to_all.plan(parallel, operands, may_use_ring=False)
    operands = all_to_all.shard_tokens(operands, parallel)
    return _attend_by_heads(operands, spans, call.options, exchange)


@partial(jax.jit, static_argnums=(2, 3))
def _attend_by_heads(
    operands: Operands, spans: Spans | None, options: Options, exchange: "Exchange"
) -> Results:
    return exchange.around(lambda some: attend_rows(some, spans, options), operands)


@partial(jax.jit, static_argnums=(2, 3))
def _attend_in_order(
    operands: Operands, spans: Spans | None, options: Options, order: Order | None
) -> Results:
    """With an order this gives the result of a ring or an all-gather, but saves no memory."""
    if order is None:
        return attend_rows(operands, spans, options)
    query, key, value = map(order.restore, operands[:3])
    bias, mask = map(order.restore_logits, (operands.bias, operands.mask))
    restored = operands._replace(query=query, key=key, value=value, bias=bias, mask=mask)
    output, lse, max_logit = attend_rows(restored, spans, options)
    return Results(order.reorder(output), None if lse is None else order.reorder(lse), max_logit)


def attend_rows(operands: Operands, spans: Spans | None, options: Options) -> Results:
    """Attention over whole rows in their original order."""
    batch, q_length, heads, _ = operands.query.shape
    if spans is None:
        spans = jax.tree.map(jnp.asarray, whole_rows(batch, q_length, operands.key.shape[1]))
    ranges = spans.key_ranges(q_length, options.left, options.right, options.bottom_right)
    # A precaution: XLA in JAX 0.6 can fold constant ranges wrongly into loops like ours.
    first, stop = map(materialized, _within(operands.mask, *ranges))
    is_nan = None if spans.nan_tokens is None else spans.is_nan_token(q_length)
    cut = blocks.cut(operands, first, stop, is_nan)
    output, stats = passes.attend(meshes.vary_together(cut), options)

    def rows(array: jax.Array) -> jax.Array:
        return array.reshape(batch, -1, heads, *array.shape[5:])[:, :q_length]

    shift, peak, _, largest = jax.tree.map(rows, jax.lax.stop_gradient(stats))
    lse = peak + rows(stats.log_total) + (0 if shift is None else shift)
    output, lse = rows(output), jnp.where(largest == -jnp.inf, -jnp.inf, lse)
    if is_nan is not None:
        lse = jnp.where(is_nan[..., None], jnp.nan, lse)
    return Results(
        output.astype(operands.query.dtype),
        lse.astype(jnp.float32) if options.returns_lse else None,
        largest.max(axis=(0, 1)).astype(jnp.float32) if options.returns_max_logit else None,
    )


def _within(mask: jax.Array | None, first: jax.Array, stop: jax.Array) -> list[jax.Array]:
    """Narrow each query's range of keys to those that `mask` keeps, so that blocks are skipped."""
    if mask is None or mask.shape[3] == 1:
        return [first, stop]
    keys = jnp.arange(mask.shape[3], dtype=jnp.int32)
    return [
        jnp.maximum(first, jnp.where(mask, keys, len(keys)).min(axis=(1, 3))),
        jnp.minimum(stop, jnp.where(mask, keys + 1, 0).max(axis=(1, 3))),
    ]
