"""The ``"te"`` implementation: choose a layout, check it, and differentiate the kernel."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from te_compat._src.call import Operands, Options
from te_compat._src.jax_ext import batching
from te_compat._src.jax_ext import versions as _jax
from te_compat._src.jax_ext.isolation import isolated
from te_compat._src.jax_ext.remat import saved
from te_compat._src.segments.arrays import on_host
from te_compat._src.segments.orders import Order
from te_compat._src.segments.spans import Spans, whole_rows
from te_compat._src.te import refusals as support
from te_compat._src.te import shard
from te_compat._src.te.bindings import Arrays
from te_compat._src.te.context import ranks
from te_compat._src.te.kernel_call import Problem
from te_compat._src.te.known_faults import UNMASKED_DROPOUT

# With one slot, statistics laid out by slot have the same shape as those laid out by token.
_FEWEST_SLOTS = 2


def attend(
    operands: Operands,
    spans: Spans | None,
    options: Options,
    *,
    aligned: bool,
    right_padded: bool,
    limit: int | None,
    order: Order | None,
    gathers: bool,
) -> jax.Array:
    support.require_installation()
    batch, q_length, heads, qk_dim = operands.query.shape
    _, kv_length, kv_heads, v_dim = operands.value.shape
    # Under these masks a query may see no key, and the kernel wants no more queries than keys.
    uneven = not aligned and (
        options.bottom_right or options.left is not None or bool(options.right)
    )
    layout: Literal["packed", "padded", "full"]
    if order is not None:
        layout = "packed"
    elif spans is not None:
        layout = "padded" if right_padded and not uneven else "packed"
    elif uneven and q_length > kv_length:
        layout = "packed"
    elif options.right != 0 and (options.left, options.right) != (None, None):
        layout = "padded"  # Before 2.16 a two-sided window needs a padding mask.
    else:
        layout = "full"
    spans = spans or whole_rows(batch, q_length, kv_length)

    problem = Problem(
        options=options,
        layout=layout,
        aligned=aligned,
        limited=limit is not None or on_host(spans.q_length),
        backward=False,
        dtype=operands.query.dtype,
        batch=batch,
        slots=max(spans.q_length.shape[1], _FEWEST_SLOTS) if layout == "packed" else 1,
        q_length=q_length,
        kv_length=max(kv_length, q_length) if uneven else kv_length,
        heads=heads,
        kv_heads=kv_heads,
        qk_dim=qk_dim,
        v_dim=v_dim,
        has_bias=operands.bias is not None,
        has_sinks=operands.sinks is not None,
        order=order,
        gathers=gathers,
    )
    if not problem.has_bias and support.suffers(replace(problem, backward=True), UNMASKED_DROPOUT):
        problem = replace(problem, layout="padded")
    return _attend(operands, None if problem.layout == "full" else spans, problem)


@partial(jax.jit, static_argnames="problem")
def _attend(operands: Operands, spans: Spans | None, problem: Problem) -> jax.Array:
    query, key, value, bias, sinks, seed = operands
    if problem.options.scale == 0:  # The kernel divides by it for the gradient of a bias.
        query, problem = query * 0, replace(problem, options=replace(problem.options, scale=1.0))
    if spare := problem.kv_length - key.shape[1]:
        key, value = (jnp.pad(x, ((0, 0), (0, spare), (0, 0), (0, 0))) for x in (key, value))

    varied = {"query": query, "key": key, "value": value}
    if bias is not None:
        shape = len(bias), problem.heads, problem.q_length, problem.kv_length
        varied["bias"] = jnp.broadcast_to(_cast_bias(bias, query.dtype), shape)
    if sinks is not None:
        varied["sinks"] = sinks.astype(jnp.float32)
    fixed = {} if spans is None else _span_arrays(spans, problem)
    if seed is not None:
        # A seed for each row and head; a shard takes its first, so shards draw different masks.
        root = jax.random.wrap_key_data(seed, impl="threefry2x32")
        fixed["seed"] = jax.random.bits(root, (problem.batch, problem.heads, 2), jnp.uint32)
    if problem.order is not None:
        split = problem.batch, problem.order.ranks
        varied = {name: x.reshape(*split, -1, *x.shape[2:]) for name, x in varied.items()}
        fixed["rank"] = jax.lax.broadcasted_iota(jnp.int32, split, 1)
    output = _differentiable(problem, *_jax.vary_together((varied, fixed)))
    return output.reshape(*query.shape[:3], -1)


def _cast_bias(bias: jax.Array, dtype: Any) -> jax.Array:
    """A large negative bias is a mask; it must not overflow to -inf in float16."""
    if bias.dtype == dtype:
        return bias
    largest = float(jnp.finfo(dtype).max)
    bias = bias.astype(jnp.float32)
    return jnp.where(jnp.isinf(bias), bias, jnp.clip(bias, -largest, largest)).astype(dtype)


def _span_arrays(spans: Spans, problem: Problem) -> Arrays:
    options = problem.options
    if not problem.aligned:
        spans = spans.trimmed(options.left, options.right, options.bottom_right)
    spare = problem.slots - spans.q_length.shape[1]
    arrays = {
        name: jnp.pad(getattr(spans, name), ((0, 0), (0, spare)))
        for name in shard.SPANS[: 2 if problem.aligned else 4]
    }
    return arrays if spans.marks is None else arrays | {"marks": spans.marks}


def _run(problem: Problem, arrays: Arrays, *, backward: bool) -> Arrays:
    with support.explaining(problem):
        if problem.order is not None:
            on_ranks = partial(ranks.backward if backward else ranks.forward, problem)
            return batching.run(on_ranks, ranks.AXES, arrays)
        on_shard = partial(shard.backward if backward else shard.forward, problem)
        return batching.run(lambda x, _: isolated(on_shard, x), shard.axes(problem, arrays), arrays)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(problem: Problem, varied: Arrays, fixed: Arrays) -> jax.Array:
    support.require(problem)
    return _run(problem, varied | fixed, backward=False)["output"]


def _forward(problem: Problem, varied: Arrays, fixed: Arrays) -> tuple[jax.Array, Arrays]:
    problem = replace(problem, backward=True)
    support.require(problem)
    results = _run(problem, varied | fixed, backward=False)
    results = {n: checkpoint_name(x, problem.options.checkpoint_name) for n, x in results.items()}
    if problem.options.dropout_rate:
        results = {name: saved(array) for name, array in results.items()}
    spans = {name: array for name, array in fixed.items() if name in (*shard.SPANS, "rank")}
    return results["output"], varied | spans | results


def _backward(problem: Problem, kept: Arrays, d_output: jax.Array) -> tuple[Arrays, None]:
    arrays = kept | {"d_output": d_output}
    return _run(replace(problem, backward=True), arrays, backward=True), None


_differentiable.defvjp(_forward, _backward)
