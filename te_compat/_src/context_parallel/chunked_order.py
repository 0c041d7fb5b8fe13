"""Striped tokens dealt out again as an early and a late chunk for each rank, by an all-to-all.

Stripes cut every document over all ranks, so each step of a ring or an all-gather has work to do
and pays for a whole kernel call. Over chunks an all-gather needs two calls, and a ring skips the
steps that no document reaches. This also serves stripes of more than one token.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.context_parallel.collectives import swap_ranks
from te_compat._src.context_parallel.orders import Order
from te_compat._src.context_parallel.steps import InSteps
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill


def _simplify(call: KernelCall) -> KernelCall | None:
    order = _steps_of(call).order
    if order.kind != "striped" or not call.band.aligned:
        return None
    if call.q_length % (2 * order.ranks**2 * order.stripe):
        return None
    return replace(call, split=replace(_steps_of(call), order=Order("mirrored", order.ranks)))


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    striped = _steps_of(call).order
    mirrored = Order("mirrored", striped.ranks)
    results = attend(
        operands.with_qkv(_deal_again(x, striped, mirrored) for x in operands.qkv), mask
    )
    lse = results.lse
    lse = None if lse is None else _deal_again(lse[..., None], mirrored, striped)[..., 0]
    return Results(_deal_again(results.output, mirrored, striped), lse)


def _steps_of(call: KernelCall) -> InSteps:
    assert isinstance(call.split, InSteps)
    return call.split


def _deal_again(array: jax.Array, old: Order, new: Order) -> jax.Array:
    """Each rank deals its own tokens out in the new order, and merges what it gets in the old."""
    ranks, (batch, _, heads, size) = old.ranks, array.shape
    parts = new.reorder(array.reshape(batch, ranks, -1, heads, size), 2)
    parts = parts.reshape(batch, ranks, ranks, 1, -1, heads, 1, size)
    parts = jnp.moveaxis(swap_ranks(jnp.moveaxis(parts, 0, 2)), 2, 0)
    return old.restore(parts.reshape(batch, ranks, -1, heads, size), 2).reshape(array.shape)


def _is_faster(call: KernelCall) -> bool:
    return call.band.causal and _steps_of(call).prefers_chunks(call)


POLYFILL = Polyfill("the stripes dealt out again as chunks", 7, _simplify, _run, _is_faster)
