"""Context parallelism as a list of ordinary packed calls of the kernel.

In each step a rank's queries meet some of the keys. Every pair that the mask allows meets in
exactly one step.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from te_compat._src.segments.orders import Order
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import Problem


@dataclass(frozen=True)
class Step:
    problem: Problem
    """The kernel's call, on one rank."""
    hops: int | None
    """The keys are those of the rank so many places back; or None, the whole row in order."""
    chunk: int | None = None
    """With the whole row's keys, the one chunk of the rank's queries that meets them."""


def plan(problem: Problem) -> list[Step]:
    assert problem.order is not None
    order, options = problem.order, problem.options
    share = problem.q_length // order.ranks

    def call(kv_length: int = share, aligned: bool = False, **mask: Any) -> Problem:
        return replace(
            problem,
            options=replace(options, **mask),
            order=None,
            keeps_stats=True,
            aligned=aligned,
            q_length=share,
            kv_length=kv_length,
        )

    if problem.causal and order.kind == "striped":
        # The keys from `hops` places back lie that far behind a query, plus a multiple of `ranks`.
        left = options.left
        return [
            Step(
                call(aligned=True, left=None if left is None else (left - hops) // order.ranks),
                hops,
            )
            for hops in range(order.ranks if left is None else min(order.ranks, left + 1))
        ]
    if problem.gathers and problem.causal:
        chunks = share // order.chunk_size(problem.q_length)
        return [Step(call(problem.kv_length, bottom_right=True), None, at) for at in range(chunks)]
    if problem.gathers:
        return [Step(call(problem.kv_length), None)]
    others = [Step(call(right=None), hops) for hops in range(1, order.ranks)]
    return [Step(call(aligned=True), 0), *others]


def spans(problem: Problem, step: Step, rank: jax.Array, start: jax.Array, end: jax.Array) -> Spans:
    """The step's spans for `rank`, given the documents' extents in the original row."""
    order, length = problem.order, problem.q_length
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
        if problem.causal and order.kind == "striped":
            # Starting at the first query that sees the first key puts both on the diagonal.
            kv_start = order.tokens_before(source, start, length)
            q_start = kv_start + (source > rank)
            tokens = order.tokens_before(rank, end, length) - q_start
            fields = q_start, tokens, kv_start, tokens
        elif problem.causal and step.hops:
            # Chunks of different ranks do not overlap, so what is left needs no mask.
            first = jnp.maximum(start, order.chunk_starts(source, length)[0])
            last = jnp.minimum(end, _end_of(order, rank, length))
            fields = *extent(rank, first, end), *extent(source, start, last)
        else:
            fields = *extent(rank, start, end), *extent(source, start, end)
    return Spans(*fields).only(end > start)


def _end_of(order: Order, rank: jax.Array, length: int) -> jax.Array:
    return order.chunk_starts(rank, length)[-1] + order.chunk_size(length)
