"""A call that the kernel takes as it is, with the kernel's backward pass as its gradient."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from te_compat._src.call import Operands
from te_compat._src.jax_ext import batching, meshes, remat
from te_compat._src.jax_ext.isolation import isolated
from te_compat._src.jax_ext.partitioning import OnShard
from te_compat._src.segments.spans import Spans
from te_compat._src.te import bindings, capabilities, refusals, shard
from te_compat._src.te.buffers import BackwardInputs, Gradients, Inputs, Outputs
from te_compat._src.te.context import passes
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.refusals import Refusal


def attend(
    call: KernelCall, backward_refusal: Refusal | None, operands: Operands, spans: Spans | None
) -> jax.Array:
    inputs = meshes.vary_together(_inputs(call, operands, spans))
    output = _attend(call, backward_refusal, inputs)
    return output.reshape(*operands.query.shape[:3], -1)


def _inputs(call: KernelCall, operands: Operands, spans: Spans | None) -> Inputs:
    query, key, value, bias, sinks, seed = operands
    seeds = rank = None
    if bias is not None:
        bias = jnp.broadcast_to(bias, (len(bias), call.heads, call.q_length, call.kv_length))
    if sinks is not None:
        sinks = sinks.astype(jnp.float32)
    if spans is not None:
        if not call.aligned:
            spans = spans.trimmed(call.options.left, call.options.right, call.options.bottom_right)
        spans = spans.with_slots(call.slots)
        if call.aligned:  # With one array for both sides, XLA prepares them only once.
            spans = spans._replace(kv_start=None, kv_length=None)
    if seed is not None:
        root = jax.random.wrap_key_data(seed, impl="threefry2x32")
        seeds = jax.random.bits(root, (call.batch, call.heads, 2), jnp.uint32)
    if call.order is not None:
        split = call.batch, call.order.ranks
        query, key, value = (x.reshape(*split, -1, *x.shape[2:]) for x in (query, key, value))
        rank = jax.lax.broadcasted_iota(jnp.int32, split, 1)
    return Inputs(query, key, value, bias, sinks, spans, seeds, rank)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(call: KernelCall, backward_refusal: Refusal | None, inputs: Inputs) -> jax.Array:
    return _forward_pass(call, inputs).output


def _attend_forward(
    call: KernelCall, backward_refusal: Refusal | None, inputs: Inputs
) -> tuple[jax.Array, tuple[Inputs, Outputs]]:
    if backward_refusal:
        raise backward_refusal.error()
    outputs = _forward_pass(replace(call, backward=True), inputs)
    outputs = jax.tree.map(lambda x: checkpoint_name(x, call.options.checkpoint_name), outputs)
    if call.options.dropout_rate:
        # TransformerEngine mixes a counter on the host into its dropout mask. If remat ran the
        # forward pass again, it would draw another mask, and the gradients would be wrong.
        outputs = jax.tree.map(remat.saved, outputs)
    spans = inputs.spans and inputs.spans._replace(nan_tokens=None)
    return outputs.output, (inputs._replace(spans=spans, seeds=None), outputs)


def _attend_backward(
    call: KernelCall, _: Refusal | None, residuals: tuple[Inputs, Outputs], cotangent: jax.Array
) -> tuple[Inputs]:
    arrays = BackwardInputs(*residuals, cotangent)
    return (Inputs(*_backward_pass(replace(call, backward=True), arrays)),)


_attend.defvjp(_attend_forward, _attend_backward)


def _forward_pass(call: KernelCall, inputs: Inputs) -> Outputs:
    function = partial(passes.forward, call) if call.order else _alone(shard.forward, call)
    return _run(call, OnShard(function, *_labels(call, inputs)), inputs)


def _backward_pass(call: KernelCall, arrays: BackwardInputs) -> Gradients:
    function = partial(passes.backward, call) if call.order else _alone(shard.backward, call)
    inputs, outputs = _labels(call, arrays.inputs)
    labels = BackwardInputs(inputs, outputs, outputs.output), Gradients(*inputs[:5])
    return _run(call, OnShard(function, *labels), arrays)


def _labels(call: KernelCall, inputs: Inputs) -> tuple[Any, Any]:
    return passes.LABELS if call.order else shard.labels(call, inputs)


def _alone(function: Any, call: KernelCall) -> Any:
    """A pass in which the shards need nothing from each other."""
    return lambda arrays, _: isolated(bindings.neutral_context, partial(function, call), arrays)


def _run(call: KernelCall, on_shard: OnShard[Any, Any], arrays: Any) -> Any:
    shares_arrays = call.has_bias or call.has_sinks or call.options.dropout_rate
    with refusals.explaining(call):
        tied_to_shard = call.packed and not call.order and not capabilities.has_lse_by_token(call)
        independent = not (shares_arrays or tied_to_shard)
        return batching.run(on_shard, arrays, rows_are_independent=independent)
