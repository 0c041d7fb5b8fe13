"""Context parallelism as a list of ordinary packed calls of the kernel.

In each step a rank's queries meet some of the keys. Every pair that the mask allows meets in
exactly one step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.segments.orders import Order
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall

_LONG_SHARE = 16_384


@dataclass(frozen=True)
class Step:
    call: KernelCall
    """The kernel's call, on one rank."""
    hops: int | None
    """The step takes the keys of the rank this many places back. None means the whole row."""
    chunk: int | None = None
    """With the whole row's keys, the one chunk of the rank's queries that meets them."""


class Keys(NamedTuple):
    """Keys and values, or their gradients."""

    key: jax.Array
    value: jax.Array


Visit = Callable[[Step, Keys], Keys | None]
"""Runs one step on these keys. In the backward pass it returns their gradients."""


def lack(call: KernelCall) -> str | None:
    """What in `call` the steps cannot compute."""
    assert call.order is not None
    is_striped = call.order.kind == "striped"
    lacks = {
        "bias": call.has_bias,
        "a dense mask": call.has_mask,
        "dropout": call.options.dropout_rate,
        "cross-attention": not call.aligned,
        "a window that reaches past the diagonal": call.window and not call.causal,
        "a window over chunks of the row": call.window and not (call.gathers or is_striped),
        f"stripes of {call.order.stripe} tokens": call.causal and call.order.stripe > 1,
    }
    return " and ".join(name for name, is_lacking in lacks.items() if is_lacking) or None


def skips_empty_steps(call: KernelCall) -> bool:
    """Whether a ring over chunks checks each step for work. The check costs as much as it saves
    unless a rank's share is long."""
    assert call.order is not None
    return call.order.ranks >= 4 and call.q_length // call.order.ranks >= _LONG_SHARE


def schedule(call: KernelCall) -> list[Step]:
    assert call.order is not None
    order, options = call.order, call.options
    share = call.q_length // order.ranks

    def on_rank(kv_length: int = share, aligned: bool = False, **mask: Any) -> KernelCall:
        return replace(
            call,
            options=replace(options, returns_lse=True, **mask),
            order=None,
            merges_sinks=False,
            devices=max(call.devices // order.ranks, 1),
            aligned=aligned,
            q_length=share,
            kv_length=kv_length,
        )

    if call.causal and order.kind == "striped":
        # The keys from `hops` places back lie that far behind a query, plus a multiple of `ranks`.
        left = options.left
        return [
            Step(
                on_rank(aligned=True, left=None if left is None else (left - hops) // order.ranks),
                hops,
            )
            for hops in range(order.ranks if left is None else min(order.ranks, left + 1))
        ]
    if call.gathers and call.causal:
        # A rank's early chunk lies in the first half of the row, and sees no key beyond it. With
        # two ranks that half would be as long as the queries, which release 2.1 misaligns.
        half = call.kv_length // 2 if order.ranks > 2 else call.kv_length
        keys = [half] * (order.kind == "mirrored") + [call.kv_length]
        return [Step(on_rank(n, bottom_right=True), None, at) for at, n in enumerate(keys)]
    if call.gathers:
        return [Step(on_rank(call.kv_length), None)]
    others = [Step(on_rank(right=None), hops) for hops in range(1, order.ranks)]
    return [Step(on_rank(aligned=True), 0), *others]


def spans_of(
    call: KernelCall, step: Step, rank: jax.Array, start: jax.Array, end: jax.Array
) -> Spans:
    """The step's spans for `rank`, given the documents' extents in the original row."""
    order, length = call.order, call.q_length
    assert order is not None

    def extent(rank: jax.Array, start: jax.Array, end: jax.Array) -> tuple[jax.Array, jax.Array]:
        first = order.tokens_before(rank, start, length)
        return first, order.tokens_before(rank, end, length) - first

    if step.hops is None:
        first = start
        if step.chunk is not None:
            # The chunk's last query and the last key up to it make the bottom-right corner.
            chunk = order.chunk_starts(rank, length)[step.chunk]
            first = jnp.maximum(start, chunk)
            end = jnp.minimum(end, chunk + order.chunk_size(length))
        fields = *extent(rank, first, end), start, end - start
    else:
        source = (rank - step.hops) % order.ranks
        if call.causal and order.kind == "striped":
            # Starting at the first query that sees the first key puts both on the diagonal.
            kv_start = order.tokens_before(source, start, length)
            q_start = kv_start + (source > rank)
            tokens = order.tokens_before(rank, end, length) - q_start
            fields = q_start, tokens, kv_start, tokens
        elif call.causal and step.hops:
            # Chunks of different ranks do not overlap, so what is left needs no mask.
            first = jnp.maximum(start, order.chunk_starts(source, length)[0])
            last = jnp.minimum(end, _end_of(order, rank, length))
            fields = *extent(rank, first, end), *extent(source, start, last)
        else:
            fields = *extent(rank, start, end), *extent(source, start, end)
    return Spans(*fields).only(end > start)


def _end_of(order: Order, rank: jax.Array, length: int) -> jax.Array:
    return order.chunk_starts(rank, length)[-1] + order.chunk_size(length)
