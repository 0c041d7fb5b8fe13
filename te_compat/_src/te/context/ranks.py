"""The forward and backward pass of context parallelism, on one device.

Tensors are ``[batch, ranks, tokens, heads, size]``. A device holds one rank, and `over` names the
mesh axes that the ranks lie along; or it holds them all, and `over` is empty.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.jax_ext.isolation import isolated
from te_compat._src.jax_ext.partitioning import BATCH, HEADS, KV_HEADS, RANKS, Axes
from te_compat._src.segments.spans import Spans
from te_compat._src.te import shard
from te_compat._src.te.bindings import Arrays
from te_compat._src.te.context import steps
from te_compat._src.te.context.steps import Step
from te_compat._src.te.kernel_call import Problem

Over = tuple[str, ...]

AXES: Axes = {
    **dict.fromkeys(("query", "output", "d_output"), (BATCH, RANKS, None, HEADS, None)),
    **dict.fromkeys(("key", "value"), (BATCH, RANKS, None, KV_HEADS, None)),
    **dict.fromkeys(("q_start", "q_length", "marks"), (BATCH, None)),
    "rank": (BATCH, RANKS),
    "stats": (BATCH, RANKS, None, HEADS),
}
_NO_KEYS = jnp.finfo(jnp.float32).min


def forward(problem: Problem, arrays: Arrays, over: Over) -> Arrays:
    query = arrays["query"]
    output = jnp.zeros((*query.shape[:-1], arrays["value"].shape[-1]), jnp.float32)
    stats = jnp.full(query.shape[:-1], _NO_KEYS, jnp.float32)

    def visit(step: Step, keys: Arrays) -> Arrays:
        nonlocal output, stats
        spans = _spans(problem, step, arrays)
        part = _on_ranks(_forward_step, step.problem, keys | {"query": query}, spans)
        before, stats = stats, jnp.logaddexp(stats, part["stats"])
        output = (
            output * jnp.exp(before - stats)[..., None]
            + part["output"].astype(jnp.float32) * jnp.exp(part["stats"] - stats)[..., None]
        )
        return {}

    _meet(problem, arrays, over, visit)
    if "marks" in arrays:
        output = jnp.where(_marked(problem, arrays)[..., None, None], jnp.nan, output)
    results = {"output": output.astype(query.dtype)}
    return results | {"stats": stats} if problem.backward else results


def backward(problem: Problem, arrays: Arrays, over: Over) -> Arrays:
    """Given the merged output and statistics, each step yields its exact share of the gradients."""
    queries = {name: arrays[name] for name in ("query", "output", "d_output", "stats")}
    d_query = jnp.zeros(arrays["query"].shape, jnp.float32)

    def visit(step: Step, keys: Arrays) -> Arrays:
        nonlocal d_query
        spans = _spans(problem, step, arrays)
        part = _cast(_on_ranks(shard.backward, step.problem, keys | queries, spans), jnp.float32)
        d_query += part.pop("query")
        return part

    gradients = _meet(problem, arrays, over, visit)
    return _cast(gradients | {"query": d_query}, arrays["query"].dtype)


def _forward_step(problem: Problem, arrays: Arrays) -> Arrays:
    part = shard.forward(problem, arrays)
    # Before 2.2 the statistics outside the spans are rubbish. Rows are indexed by hand, because
    # JAX 0.4 crashes on a mapped scatter inside a partitioned call.
    start, length = arrays["q_start"], arrays["q_length"]
    row, ends = jnp.arange(len(start))[:, None], jnp.zeros(part["stats"].shape[:2], jnp.int32)
    ends = ends.at[row, start].max(start + length, mode="drop")
    inside = lax.cummax(ends, axis=1) > jnp.arange(problem.q_length)[None]
    stats = jnp.where(inside[..., None], part["stats"], _NO_KEYS)
    return {"output": part["output"], "stats": stats}


@partial(jax.jit, static_argnums=(0, 1))  # Steps that are alike are traced once.
def _on_ranks(function: Any, problem: Problem, arrays: Arrays, spans: Spans) -> Arrays:
    """``function(problem, arrays)``, with each rank as a row of the batch."""
    arrays = arrays | dict(zip(shard.SPANS, spans[:4], strict=True))
    rows = {name: x.reshape(-1, *x.shape[2:]) for name, x in arrays.items()}
    results = isolated(partial(function, problem), rows)
    return {name: x.reshape(*spans.q_start.shape[:2], *x.shape[1:]) for name, x in results.items()}


def _spans(problem: Problem, step: Step, arrays: Arrays) -> Spans:
    start = arrays["q_start"][:, None]
    end = start + arrays["q_length"][:, None]
    return steps.spans(problem, step, *jnp.broadcast_arrays(arrays["rank"][..., None], start, end))


def _marked(problem: Problem, arrays: Arrays) -> jax.Array:
    assert problem.order is not None
    rank, marks = arrays["rank"][..., None, None], arrays["marks"][:, None, None]
    token = jnp.arange(arrays["query"].shape[2], dtype=jnp.int32)[None, None, :, None]
    at, after = (problem.order.tokens_before(rank, x, problem.q_length) for x in (marks, marks + 1))
    return ((at <= token) & (token < after)).any(axis=3)


def _cast(arrays: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype), arrays)


def _meet(
    problem: Problem, arrays: Arrays, over: Over, visit: Callable[[Step, Arrays], Arrays]
) -> Arrays:
    """Call ``visit(step, keys)`` for each step. The gradients that it returns, if any, are summed
    and brought back to the rank that owns those keys."""
    keys = {name: arrays[name] for name in ("key", "value")}
    if problem.gathers:
        return _meet_gathered(problem, arrays["rank"], keys, over, visit)
    gradients: Arrays = {}
    hops = 0
    for step in steps.plan(problem):
        assert step.hops is not None
        keys, gradients = _pass_on(problem, (keys, gradients), step.hops - hops, over)
        part, hops = visit(step, keys), step.hops
        gradients = {name: gradients.get(name, 0) + array for name, array in part.items()}
    return _pass_on(problem, gradients, -hops, over)


def _pass_on(problem: Problem, arrays: Any, hops: int, over: Over) -> Any:
    assert problem.order is not None
    if not (over and hops):
        return jax.tree.map(lambda array: jnp.roll(array, hops, axis=1), arrays)
    ranks = problem.order.ranks
    return lax.ppermute(arrays, over, [(rank, (rank + hops) % ranks) for rank in range(ranks)])


def _meet_gathered(
    problem: Problem,
    rank: jax.Array,
    keys: Arrays,
    over: Over,
    visit: Callable[[Step, Arrays], Arrays],
) -> Arrays:
    order, plan = problem.order, steps.plan(problem)
    assert order is not None

    def for_each_step(whole: Arrays) -> list[Arrays]:
        if plan[0].hops is None:
            rows = {n: order.restore(x.reshape(len(x), -1, *x.shape[3:])) for n, x in whole.items()}
            rows = {name: x[:, None].repeat(rank.shape[1], axis=1) for name, x in rows.items()}
            return [rows] * len(plan)
        # One gather for all steps, so that its transpose is one scatter.
        sources = (rank[0] - jnp.arange(len(plan), dtype=jnp.int32)[:, None]) % order.ranks
        turned = {name: array[:, sources] for name, array in whole.items()}
        return [{name: x[:, at] for name, x in turned.items()} for at in range(len(plan))]

    whole = lax.all_gather(keys, over, axis=1, tiled=True) if over else keys
    parts = list(map(visit, plan, for_each_step(whole)))
    if not parts[0]:
        return {}
    (gradients,) = jax.vjp(for_each_step, _cast(whole, jnp.float32))[1](parts)
    return lax.psum_scatter(gradients, over, scatter_dimension=1, tiled=True) if over else gradients
