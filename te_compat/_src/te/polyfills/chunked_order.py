"""Striped tokens dealt out again as an early and a late chunk for each rank, by an all-to-all.

Stripes cut every document over all ranks, so each step of a ring or an all-gather has work to do
and pays for a whole kernel call. Over chunks an all-gather needs two calls, and a ring skips the
steps that no document reaches. This also serves stripes of more than one token.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.jax_ext.collectives import swap_ranks
from te_compat._src.segments.orders import Order
from te_compat._src.segments.spans import Spans
from te_compat._src.te.context import steps
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Attend, Polyfill

_FEWEST_TOKENS = 256
"""With fewer tokens on a rank, the further exchanges are not worth their latency."""


def _simplify(call: KernelCall) -> KernelCall | None:
    order = call.order
    if order is None or order.kind != "striped" or not call.aligned:
        return None
    if call.q_length % (2 * order.ranks**2 * order.stripe):
        return None
    return replace(call, order=Order("mirrored", order.ranks))


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> Results:
    assert call.order is not None
    striped, mirrored = call.order, Order("mirrored", call.order.ranks)
    query, key, value = (_deal_again(array, striped, mirrored) for array in operands[:3])
    output, lse, _ = attend(operands._replace(query=query, key=key, value=value), spans)
    lse = None if lse is None else _deal_again(lse[..., None], mirrored, striped)[..., 0]
    return Results(_deal_again(output, mirrored, striped), lse)


def _deal_again(array: jax.Array, old: Order, new: Order) -> jax.Array:
    """Each rank deals its own tokens out in the new order, and merges what it gets in the old."""
    ranks, (batch, _, heads, size) = old.ranks, array.shape
    parts = new.reorder(array.reshape(batch, ranks, -1, heads, size), 2)
    parts = parts.reshape(batch, ranks, ranks, 1, -1, heads, 1, size)
    parts = jnp.moveaxis(swap_ranks(jnp.moveaxis(parts, 0, 2)), 2, 0)
    return old.restore(parts.reshape(batch, ranks, -1, heads, size), 2).reshape(array.shape)


def _is_faster(call: KernelCall) -> bool:
    assert call.order is not None
    ranks = call.order.ranks
    is_worth_it = call.q_length // ranks >= _FEWEST_TOKENS and ranks >= 4
    return call.causal and (is_worth_it if call.gathers else steps.skips_empty_steps(call))


POLYFILL = Polyfill("the stripes dealt out again as chunks", 7, _simplify, _run, _is_faster)
