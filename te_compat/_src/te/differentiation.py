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
from te_compat._src.jax_ext.partitioning import OnShard, labelled
from te_compat._src.mask import Mask
from te_compat._src.plan import Refusal
from te_compat._src.segments.spans import Spans
from te_compat._src.te import bindings, capabilities, merging, refusals, shard, sinks
from te_compat._src.te.buffers import BackwardInputs, Gradients, Inputs, Labels, Outputs
from te_compat._src.te.kernel_call import KernelCall


def attend(
    call: KernelCall, backward_refusal: Refusal | None, operands: Operands, mask: Mask
) -> Results:
    call = replace(call, has_clean_padding=mask.spans is None)
    inputs, known = meshes.vary_together(_inputs(call, operands, mask)), None
    if call.keeps_lse or call.options.dropout_rate:
        # These run the same forward pass with or without a gradient, so it can stand outside the
        # custom_vjp. There the log-sum-exp can be read, and remat can be told to keep a mask.
        known = _residuals(call, jax.lax.stop_gradient(inputs))
    output = _attend(call, backward_refusal, inputs, known).reshape(*operands.query.shape[:3], -1)
    if known is None or not call.options.returns_lse:
        return Results(output)
    return Results(output, _clean_lse(call, _lse(call, inputs, known), inputs.spans))


def _inputs(call: KernelCall, operands: Operands, mask: Mask) -> Inputs:
    bias, sinks, spans, seeds = operands.bias, operands.sinks, None, None
    if bias is not None:
        heads = bias.shape[1] if call.bias_is_mask else call.heads
        bias = jnp.broadcast_to(bias, (len(bias), heads, call.q_length, call.kv_length))
    if sinks is not None:
        sinks = sinks.astype(jnp.float32)
    if call.layout != "full":
        spans = jax.tree.map(
            jnp.asarray, mask.trimmed_spans(call.sizes).with_slots(call.kernel_slots)
        )
        if call.band.aligned:  # With one array for both sides, XLA prepares them only once.
            spans = spans._replace(kv_start=None, kv_length=None)
    if operands.seed is not None:
        root = jax.random.wrap_key_data(operands.seed, impl="threefry2x32")
        seeds = jax.random.bits(root, (call.batch, call.heads, 2), jnp.uint32)
    inputs = Inputs(
        *operands.qkv, bias=bias, sinks=sinks, spans=spans, bad_tokens=mask.bad_tokens, seeds=seeds
    )
    if call.split is None:
        return inputs
    of_parts = jax.tree.map(jnp.asarray, call.split.spans(call, mask))
    return merging.by_rank(call.split, inputs._replace(spans_of_parts=of_parts))


def _for_backward(inputs: Inputs) -> Inputs:
    return inputs._replace(bad_tokens=None, seeds=None)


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
    return outputs.output, (_for_backward(inputs), outputs)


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
    return Inputs(**gradients._asdict(), sinks=d_sinks), None


_attend.defvjp(_attend_forward, _attend_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _lse(call: KernelCall, inputs: Inputs, known: Outputs) -> jax.Array:
    return _by_token(call, known.lse)


def _lse_forward(call: KernelCall, *primals: Any) -> tuple[jax.Array, tuple[Inputs, Outputs]]:
    inputs, known = jax.tree.map(lambda primal: primal.value, primals)
    return _by_token(call, known.lse), (_for_backward(inputs), known)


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
    gradients = _backward_pass(plain, stand_ins)._replace(value=stand_ins.inputs.value)
    d_sinks = None
    if inputs.sinks is not None:
        d_sinks = sinks.gradient_of_lse(_by_token(call, outputs.lse), inputs.sinks, cotangent)
    return Inputs(**gradients._asdict(), sinks=d_sinks), None


_lse.defvjp(_lse_forward, _lse_backward, symbolic_zeros=True)


def _residuals(call: KernelCall, inputs: Inputs) -> Outputs:
    """The forward pass, with all that the backward pass needs of it."""
    own = inputs._replace(sinks=None) if call.merges_sinks else inputs
    if call.only_blinds and not call.split and inputs.sinks is not None:
        # Merging takes a pass over the output. A shard can write the few zeros in place.
        own = own._replace(blind=jnp.broadcast_to(inputs.sinks > -jnp.inf, own.query.shape[:3]))
    outputs = _forward_pass(replace(call, backward=True), own)
    if call.merges_sinks and inputs.sinks is not None:
        output, lse = sinks.merge(outputs.output, _by_token(call, outputs.lse), inputs.sinks)
        output = output if own.blind is None else outputs.output
        outputs = outputs._replace(output=output, lse=_by_token(call, lse))
    # TransformerEngine mixes a counter on the host into its dropout mask. If remat ran the forward
    # pass again, it would draw another mask, and the gradients would be wrong.
    options = call.options
    return remat.mark(outputs, options.checkpoint_name, always_save=options.dropout_rate > 0)


def _by_token(call: KernelCall, lse: jax.Array | None) -> jax.Array:
    """Between the kernel's layout and ``[batch, tokens, heads]``, in either direction."""
    assert lse is not None
    return lse if call.packed else lse.swapaxes(1, 2)


def _clean_lse(call: KernelCall, lse: jax.Array, spans: Spans | None) -> jax.Array:
    """Minus infinity outside the documents."""
    lse = lse.reshape(call.batch, call.q_length, call.heads)
    if spans is None:
        return lse
    inside = spans.covers(call.q_length)
    if call.split:
        tokens = jnp.arange(call.q_length, dtype=jnp.int32)
        inside = inside[:, call.split.position(tokens, call.q_length)]
    return jnp.where(inside[..., None], lse, -jnp.inf)


def _forward_pass(call: KernelCall, inputs: Inputs) -> Outputs:
    split, labels = call.split, _labels(call, inputs)
    function = partial(merging.forward, split, call) if split else _alone(shard.forward, call)
    return _run(call, OnShard(function, labels.inputs, labels.outputs), inputs)


def _backward_pass(call: KernelCall, arrays: BackwardInputs) -> Gradients:
    split, labels = call.split, _labels(call, arrays.inputs)
    function = partial(merging.backward, split, call) if split else _alone(shard.backward, call)
    taken = BackwardInputs(labels.inputs, labels.outputs, cotangent=labels.outputs.output)
    given = labelled(
        Gradients, **{name: getattr(labels.inputs, name) for name in Gradients._fields}
    )
    return _run(call, OnShard(function, taken, given), arrays)


def _labels(call: KernelCall, inputs: Inputs) -> Labels:
    return merging.labels(inputs) if call.split else shard.labels(call, inputs)


def _alone(function: Any, call: KernelCall) -> Any:
    """A pass in which the shards need nothing from each other."""
    return lambda arrays, _: isolated(bindings.neutral_context, partial(function, call), arrays)


def _run(call: KernelCall, on_shard: OnShard[Any, Any], arrays: Any) -> Any:
    shares_arrays = call.has_bias or call.has_sinks or call.options.dropout_rate
    with refusals.explaining(call):
        tied_to_shard = call.packed and not call.split and not capabilities.has_lse_by_token(call)
        independent = not (shares_arrays or tied_to_shard)
        return batching.run(on_shard, arrays, rows_are_independent=independent)
