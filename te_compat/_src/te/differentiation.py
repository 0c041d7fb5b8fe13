"""A call that the kernel takes as it is, with the kernel's backward pass as its gradient."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.jax_ext import batching, meshes, remat
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.jax_ext.isolation import isolated
from te_compat._src.jax_ext.partitioning import OnShard
from te_compat._src.segments.spans import Spans, whole_rows
from te_compat._src.te import bindings, capabilities, refusals, shard, sinks
from te_compat._src.te.buffers import BackwardInputs, Gradients, Inputs, Outputs
from te_compat._src.te.context import passes
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.refusals import Refusal


def attend(
    call: KernelCall, backward_refusal: Refusal | None, operands: Operands, spans: Spans | None
) -> Results:
    call = replace(call, fills_rows=spans is None)
    inputs, known = meshes.vary_together(_inputs(call, operands, spans)), None
    if call.keeps_lse or call.options.dropout_rate:
        # These run the same forward pass with or without a gradient, so it can stand outside the
        # custom_vjp. There the log-sum-exp can be read, and remat can be told to keep a mask.
        known = _residuals(call, jax.lax.stop_gradient(inputs))
    output = _attend(call, backward_refusal, inputs, known).reshape(*operands.query.shape[:3], -1)
    if known is None or not call.options.returns_lse:
        return Results(output)
    return Results(output, _clean_lse(call, _lse(call, inputs, known), known.output, inputs.spans))


def _inputs(call: KernelCall, operands: Operands, spans: Spans | None) -> Inputs:
    query, key, value, bias, sinks, seed, _ = operands
    seeds = rank = None
    if bias is not None:
        heads = bias.shape[1] if call.bias_is_mask else call.heads
        bias = jnp.broadcast_to(bias, (len(bias), heads, call.q_length, call.kv_length))
    if sinks is not None:
        sinks = sinks.astype(jnp.float32)
    if call.layout != "full":
        spans = spans or whole_rows(call.batch, call.q_length, call.kv_length)
        if not call.aligned:
            spans = spans.trimmed(call.options.left, call.options.right, call.options.bottom_right)
        spans = jax.tree.map(jnp.asarray, spans.with_slots(call.kernel_slots))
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
@standard_flags()
def _attend(
    call: KernelCall, backward_refusal: Refusal | None, inputs: Inputs, known: Outputs | None
) -> jax.Array:
    return (known or _forward_pass(call, inputs)).output


@standard_flags()
def _attend_forward(
    call: KernelCall, backward_refusal: Refusal | None, inputs: Inputs, known: Outputs | None
) -> tuple[jax.Array, tuple[Inputs, Outputs]]:
    if backward_refusal:
        raise backward_refusal.error()
    outputs = known or _residuals(call, inputs)
    spans = inputs.spans and inputs.spans._replace(nan_tokens=None)
    return outputs.output, (inputs._replace(spans=spans, seeds=None), outputs)


@standard_flags()
def _attend_backward(
    call: KernelCall, _: Refusal | None, residuals: tuple[Inputs, Outputs], cotangent: jax.Array
) -> tuple[Inputs, None]:
    inputs, outputs = residuals
    # The kernel needs no sinks here, because the log-sum-exp includes them.
    arrays = BackwardInputs(inputs._replace(sinks=None), outputs, cotangent)
    gradients = _backward_pass(replace(call, backward=True, has_sinks=False), arrays)
    d_sinks = None
    if inputs.sinks is not None:
        lse = _by_token(call, outputs.lse)
        d_sinks = sinks.gradient(outputs.output, lse, inputs.sinks, cotangent)
    return Inputs(*gradients, sinks=d_sinks), None


_attend.defvjp(_attend_forward, _attend_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _lse(call: KernelCall, inputs: Inputs, known: Outputs) -> jax.Array:
    return _by_token(call, known.lse)


def _lse_forward(call: KernelCall, *primals: Any) -> tuple[jax.Array, tuple[Inputs, Outputs]]:
    inputs, known = jax.tree.map(lambda primal: primal.value, primals)
    spans = inputs.spans and inputs.spans._replace(nan_tokens=None)
    return _by_token(call, known.lse), (inputs._replace(spans=spans, seeds=None), known)


@standard_flags()
def _lse_backward(
    call: KernelCall, residuals: tuple[Inputs, Outputs], cotangent: Any
) -> tuple[Inputs, None]:
    """One more backward pass, unless the log-sum-exp is unused.

    A logit's gradient is its weight times the cotangent. The kernel computes the weight times
    ``d_output . (value - output)``, which is the same with these stand-ins.
    """
    inputs, outputs = residuals
    if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
        # JAX 0.6 wants the same tree each time that a rule runs. XLA drops these.
        floats = Inputs(inputs.query, inputs.key, inputs.value, inputs.bias, inputs.sinks)
        return jax.tree.map(jnp.zeros_like, floats), None
    first = jnp.zeros_like(outputs.output).at[..., 0].set(1)
    stand_ins = BackwardInputs(
        *meshes.vary_together(
            (
                inputs._replace(value=jnp.zeros_like(inputs.value), sinks=None),
                outputs._replace(output=first),
                (-cotangent[..., None] * first).astype(first.dtype),
            )
        )
    )
    plain = replace(call, backward=True, has_sinks=False)
    query, key, _, bias = _backward_pass(plain, stand_ins)
    d_sinks = None
    if inputs.sinks is not None:
        d_sinks = sinks.gradient_of_lse(_by_token(call, outputs.lse), inputs.sinks, cotangent)
    return Inputs(query, key, stand_ins.inputs.value, bias, d_sinks), None


_lse.defvjp(_lse_forward, _lse_backward, symbolic_zeros=True)


def _residuals(call: KernelCall, inputs: Inputs) -> Outputs:
    """The forward pass, with all that the backward pass needs of it."""
    own = inputs._replace(sinks=None) if call.merges_sinks else inputs
    outputs = _forward_pass(replace(call, backward=True), own)
    if call.merges_sinks and inputs.sinks is not None:
        output, lse = sinks.merge(outputs.output, _by_token(call, outputs.lse), inputs.sinks)
        outputs = outputs._replace(output=output, lse=_by_token(call, lse))
    # TransformerEngine mixes a counter on the host into its dropout mask. If remat ran the forward
    # pass again, it would draw another mask, and the gradients would be wrong.
    options = call.options
    return remat.mark(outputs, options.checkpoint_name, always_save=options.dropout_rate > 0)


def _by_token(call: KernelCall, lse: jax.Array | None) -> jax.Array:
    """Between the kernel's layout and ``[batch, tokens, heads]``, in either direction."""
    assert lse is not None
    return lse if call.packed else lse.swapaxes(1, 2)


def _clean_lse(
    call: KernelCall, lse: jax.Array, output: jax.Array, spans: Spans | None
) -> jax.Array:
    """Minus infinity outside the documents, and NaN where the output marks a bad row."""
    shape = call.batch, call.q_length, call.heads
    lse = lse.reshape(shape)
    if spans is None:
        return lse
    inside = spans.covers(call.q_length)
    inside = call.order.reorder(inside) if call.order else inside
    is_marked = jnp.isnan(output[..., 0]).reshape(shape)
    return jnp.where(is_marked, jnp.nan, jnp.where(inside[..., None], lse, -jnp.inf))


def _forward_pass(call: KernelCall, inputs: Inputs) -> Outputs:
    function = partial(passes.forward, call) if call.order else _alone(shard.forward, call)
    return _run(call, OnShard(function, *_labels(call, inputs)), inputs)


def _backward_pass(call: KernelCall, arrays: BackwardInputs) -> Gradients:
    function = partial(passes.backward, call) if call.order else _alone(shard.backward, call)
    inputs, outputs = _labels(call, arrays.inputs)
    labels = BackwardInputs(inputs, outputs, outputs.output), Gradients(*inputs[:4])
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
