"""The forward and backward pass on one device's share of the batch and heads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from te_compat._src.jax_ext import lowering
from te_compat._src.jax_ext.partitioning import labelled
from te_compat._src.segments.arrays import Array
from te_compat._src.segments.spans import Spans, is_bad_token
from te_compat._src.te import bindings, capabilities, padding, pieces, slots
from te_compat._src.te.buffers import BackwardInputs, Gradients, Inputs, Labels, Outputs
from te_compat._src.te.detect import detect
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.known_faults import OVERFLOWS
from te_compat.errors import UnsupportedError

_Result = TypeVar("_Result")
_SMALL_OUTPUT = 2**24
"""Up to this many elements, a scatter that drops every index is quicker than a condition."""


def labels(call: KernelCall, inputs: Inputs) -> Labels:
    keys, by_row, states = "batch _ kv_heads _", "batch _", "batch heads _"
    rows, heads = (1, 1) if inputs.bias is None else inputs.bias.shape[:2]
    bias = f"{'batch' if rows > 1 else '_'} {'heads' if heads == call.heads else '_'} _ _"
    lse = "batch _ heads" if call.packed else "batch heads _"
    return Labels(
        labelled(
            Inputs,
            query="batch _ heads _",
            key=keys,
            value=keys,
            bias=bias,
            sinks="heads",
            spans=Spans._make([by_row] * 4),
            bad_tokens=by_row,
            blind="batch _ heads",
            seeds=states,
        ),
        labelled(Outputs, output="batch _ heads _", lse=lse, rng_state=states),
    )


def forward(call: KernelCall, inputs: Inputs) -> Outputs:
    inputs = _guard_offsets(call, _with_both_sides(inputs))
    batch, _, heads, _ = inputs.query.shape
    kernel = _forward_in_pieces(call, inputs)
    found = padding.forward(call, partial(_run, call, kernel), inputs)
    output = found.output if inputs.blind is None else _write_zeros(found.output, inputs.blind)
    if inputs.bad_tokens is not None:
        output = _write_nan(output, inputs.bad_tokens)
    if not (call.backward or call.keeps_lse):
        return Outputs(output)
    assert found.lse is not None and found.rng_state is not None
    # These are the true layouts, whatever shape a release declares.
    lse = found.lse.reshape((batch, -1, heads) if call.packed else (batch, heads, -1))
    # CK's builds differ in how they lay out the packed log-sum-exp, so it is tied to the shard too.
    unknown = call.packed and detect().backend == "rocm"
    if call.options.dropout_rate or _is_by_slot(call, found.lse) or unknown:
        words = jnp.append(found.rng_state[:, 0], _shard_tag(inputs))
        return Outputs(output, lse, jnp.broadcast_to(words, (batch, heads, len(words))))
    return Outputs(output, lse)


def backward(call: KernelCall, arrays: BackwardInputs) -> Gradients:
    inputs, outputs = _with_both_sides(arrays.inputs), arrays.outputs
    assert outputs.lse is not None
    declared = jax.eval_shape(_forward_in_pieces(call, inputs), inputs)
    lse = outputs.lse.reshape(declared.lse.shape)
    states = bindings.unused_words(declared.rng_state.shape)
    if outputs.rng_state is not None:
        # A dropout mask, or a log-sum-exp by slot, holds only for the shard that made it. If the
        # compiler shards the two passes differently, the gradients are NaN rather than wrong.
        words = outputs.rng_state[0, 0]
        states = jnp.broadcast_to(words[:-1].reshape(len(states), 1, -1), states.shape)
        lse = jnp.where(words[-1] == _shard_tag(inputs), lse, jnp.nan)

    def kernel(inputs: Inputs, cotangent: jax.Array) -> Gradients:
        def in_pieces(inputs: Inputs) -> Gradients:
            arrays = BackwardInputs(inputs, Outputs(outputs.output, lse, states), cotangent)
            return pieces.backward(call, partial(_backward_kernel, call), arrays)

        return _run(call, in_pieces, inputs)

    gradients = padding.backward(call, kernel, inputs, arrays.cotangent)
    if inputs.spans is not None and call.packed and detect().backend == "rocm":
        # Some builds never write the gradients of the keys before a row's first document.
        used = slots.covered(inputs.spans.kv_start, inputs.spans.kv_length, call.kv_length)
        key, value = (
            jnp.where(used[..., None, None], x, 0) for x in (gradients.key, gradients.value)
        )
        gradients = gradients._replace(key=key, value=value)
    return gradients


def _forward_in_pieces(call: KernelCall, inputs: Inputs) -> Callable[[Inputs], Outputs]:
    """The function takes `inputs`, or the same with fewer slots."""
    count = len(pieces.cut(call, inputs))
    return partial(pieces.forward, call, partial(_forward_kernel, call), count)


def _forward_kernel(call: KernelCall, inputs: Inputs) -> Outputs:
    if not call.moves_rows_to_heads(inputs.bias):
        return bindings.forward(call, inputs)
    outputs, batch = bindings.forward(call, _as_one_row(inputs)), len(inputs.query)
    assert outputs.lse is not None
    return outputs._replace(
        output=_heads_to_rows(outputs.output, batch),
        lse=outputs.lse.reshape(batch, -1, *outputs.lse.shape[2:]),
    )


def _backward_kernel(call: KernelCall, arrays: BackwardInputs) -> Gradients:
    inputs, outputs, batch = arrays.inputs, arrays.outputs, len(arrays.cotangent)
    assert outputs.lse is not None
    if not call.moves_rows_to_heads(inputs.bias):
        return bindings.backward(call, arrays)
    lse = outputs.lse.reshape(1, -1, *outputs.lse.shape[2:])
    outputs = outputs._replace(output=_rows_to_heads(outputs.output), lse=lse)
    one_row = BackwardInputs(_as_one_row(inputs), outputs, _rows_to_heads(arrays.cotangent))
    gradients = bindings.backward(call, one_row)
    assert gradients.bias is not None
    return Gradients(
        query=_heads_to_rows(gradients.query, batch),
        key=_heads_to_rows(gradients.key, batch),
        value=_heads_to_rows(gradients.value, batch),
        bias=gradients.bias.reshape(batch, -1, *gradients.bias.shape[2:]),
    )


def _with_both_sides(inputs: Inputs) -> Inputs:
    spans = inputs.spans
    if spans is None or spans.kv_length is not None:
        return inputs
    return inputs._replace(spans=spans._replace(kv_start=spans.q_start, kv_length=spans.q_length))


def _run(call: KernelCall, kernel: Callable[[Inputs], _Result], inputs: Inputs) -> _Result:
    if call.has_limit or not call.packed or inputs.spans is None:
        return kernel(inputs)
    if _is_by_slot(call, jax.eval_shape(_forward_in_pieces(call, inputs), inputs).lse):
        return kernel(inputs)
    heads = inputs.query.shape[2]
    return slots.with_fewest_slots(
        inputs.spans, heads, call.expects_few, lambda x: kernel(inputs._replace(spans=x))
    )


def _write_nan(output: jax.Array, bad_tokens: Array) -> jax.Array:
    """Write in place, because a select over the output costs up to 7% of the attention.

    The indices of good tokens lie past the row's end, and are dropped. They are distinct, so that
    --xla_gpu_deterministic_ops leaves the scatter alone.
    """
    batch, length = output.shape[:2]

    def write(output: jax.Array) -> jax.Array:
        tokens = jnp.arange(length, dtype=jnp.int32)[None]
        tokens += jnp.where(is_bad_token(bad_tokens, tokens), 0, length)
        at = jnp.arange(batch)[:, None], tokens
        return output.at[at].set(jnp.nan, mode="drop", unique_indices=True)

    if output.size <= _SMALL_OUTPUT:
        return write(output)
    return jax.lax.cond(bad_tokens.any(), write, lambda output: output, output)


def _write_zeros(output: jax.Array, blind: jax.Array) -> jax.Array:
    """In place, as `_write_nan` writes."""

    def write(output: jax.Array) -> jax.Array:
        row, token, head = jnp.indices(blind.shape, jnp.int32)
        token += jnp.where(blind, 0, blind.shape[1])
        return output.at[row, token, head].set(0, mode="drop", unique_indices=True)

    return jax.lax.cond(blind.any(), write, lambda output: output, output)


def _guard_offsets(call: KernelCall, inputs: Inputs) -> Inputs:
    """The plan guessed a shard's size. If this one is too large and is lowered, raise."""
    (batch, _, heads, _), kv_heads = inputs.query.shape, inputs.key.shape[2]
    own = replace(call, batch=batch, heads=heads, kv_heads=kv_heads, devices=1)
    faults = [x for x in OVERFLOWS if x.affects(own) and x.is_in(capabilities.machine())]
    if not faults or inputs.spans is None:
        return inputs

    def refuse(_: Any) -> None:
        raise UnsupportedError(faults[0].feature, faults[0].effect, str(own), faults[0].suggestion)

    q_length = lowering.with_hook(inputs.spans.q_length, refuse)
    return inputs._replace(spans=inputs.spans._replace(q_length=q_length))


def _shard_tag(inputs: Inputs) -> jax.Array:
    """A number that tells one shape of shard from another."""
    batch, _, heads, _ = inputs.query.shape
    return jnp.uint32((batch * 4099 + heads) % 2**32)


def _is_by_slot(call: KernelCall, lse: Any) -> bool:
    """Before TransformerEngine 1.13 or cuDNN 9.6, the log-sum-exp has a whole row for each slot."""
    return call.packed and lse.shape[-1] > 1


def _as_one_row(inputs: Inputs) -> Inputs:
    assert inputs.bias is not None
    return inputs._replace(
        query=_rows_to_heads(inputs.query),
        key=_rows_to_heads(inputs.key),
        value=_rows_to_heads(inputs.value),
        bias=inputs.bias.reshape(1, -1, *inputs.bias.shape[2:]),
        sinks=None if inputs.sinks is None else jnp.tile(inputs.sinks, len(inputs.bias)),
    )


def _rows_to_heads(array: jax.Array) -> jax.Array:
    _, length, _, size = array.shape
    return array.swapaxes(0, 1).reshape(1, length, -1, size)


def _heads_to_rows(array: jax.Array, batch: int) -> jax.Array:
    _, length, _, size = array.shape
    return array.reshape(length, batch, -1, size).swapaxes(0, 1)
