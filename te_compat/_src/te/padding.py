"""Keeping a row's padding out of the unpacked kernel's results, and zeros in its place.

That kernel reads the padding, and a weight of zero does not keep NaN out. Zeroing every operand and
result adds up to half of the kernel's time. So the kernel runs on them as they are, and runs again
only if its results show the need.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from te_compat._src.jax_ext import versions
from te_compat._src.segments.arrays import Array
from te_compat._src.segments.spans import Spans
from te_compat._src.te.buffers import Gradients, Inputs, Outputs
from te_compat._src.te.detect import detect
from te_compat._src.te.kernel_call import KernelCall

_Tensors = TypeVar("_Tensors", Inputs, Gradients)
_Result = TypeVar("_Result")
_NEAR = 16
"""So many tokens on each side of a row's end are looked at, as dropout can spare a single one."""


def forward(call: KernelCall, kernel: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
    spans = inputs.spans
    if spans is None or not _has_padding(call):
        return kernel(inputs)

    def zeroed(outputs: Outputs) -> Outputs:
        return outputs._replace(output=_zero_padding(outputs.output, spans.q_length))

    if _shows_at_the_ends(call):
        outputs = kernel(inputs)
        is_spoiled = _is_spoiled(outputs.output, spans.q_length)
    else:
        outputs = zeroed(kernel(inputs))
        is_spoiled = jnp.isnan(outputs.output).any()
    return _again_if(is_spoiled, lambda: zeroed(kernel(_with_zero_padding(inputs, spans))), outputs)


def backward(
    call: KernelCall,
    kernel: Callable[[Inputs, jax.Array], Gradients],
    inputs: Inputs,
    cotangent: jax.Array,
) -> Gradients:
    spans = inputs.spans
    if spans is None or not _has_padding(call):
        return kernel(inputs, cotangent)

    def with_zeros() -> Gradients:
        clean = _with_zero_padding(inputs, spans), _zero_padding(cotangent, spans.q_length)
        return _with_zero_padding(kernel(*clean), spans)

    if not _shows_at_the_ends(call):
        return with_zeros()
    found = kernel(inputs, cotangent)
    is_spoiled = _is_spoiled(found.query, spans.q_length)
    is_spoiled |= _is_spoiled(found.key, spans.kv_length)
    is_spoiled |= _is_spoiled(found.value, spans.kv_length)
    return _again_if(is_spoiled, with_zeros, found)


def _has_padding(call: KernelCall) -> bool:
    return call.layout == "padded" and not call.has_clean_padding


def _shows_at_the_ends(call: KernelCall) -> bool:
    """Whether padding that spoils any token also spoils one at an end of its row.

    No query reaches further into the keys' padding than the last one. Padded queries reach the
    first key, or with a window in self-attention the last. Only cuDNN has been seen to keep finite
    padding out, and to write zeros there.
    """
    is_plain = not (call.has_bias or call.split) and (call.band.aligned or call.band.left is None)
    return is_plain and detect().backend == "nvidia"


def _is_spoiled(array: jax.Array, lengths: Array) -> jax.Array:
    """Whether a real token near an end is not finite, or padding there is not zero."""
    rows, size = array.shape[:2]
    at = jnp.arange(size)[None]
    if size > 2 * _NEAR + 2:
        near = (lengths + jnp.arange(-_NEAR, _NEAR)[None]).clip(0, size - 1)
        at = jnp.pad(near, ((0, 0), (1, 1)), constant_values=(0, size - 1))
        array = array.at[jnp.arange(rows)[:, None], at].get(mode="promise_in_bounds")
    return jnp.where((at < lengths)[..., None, None], ~jnp.isfinite(array), array != 0).any()


def _again_if(is_spoiled: jax.Array, again: Callable[[], _Result], first: _Result) -> _Result:
    def redo(first: _Result) -> _Result:
        return jax.tree.map(_overwritten, first, again())

    return jax.lax.cond(is_spoiled, redo, lambda first: first, first)


def _overwritten(old: jax.Array, new: jax.Array) -> jax.Array:
    """`new`, in the buffer of `old`. Otherwise XLA copies `old` in the branch that keeps it.

    It would see through a single update of the whole array.
    """
    if old.shape[1] == 1:
        return new
    start = versions.barrier(jnp.int32(0))
    old = jax.lax.dynamic_update_slice_in_dim(old, new[:, :1], start, axis=1)
    return jax.lax.dynamic_update_slice_in_dim(old, new[:, 1:], start + 1, axis=1)


def _with_zero_padding(tensors: _Tensors, spans: Spans) -> _Tensors:
    return tensors._replace(
        query=_zero_padding(tensors.query, spans.q_length),
        key=_zero_padding(tensors.key, spans.kv_length),
        value=_zero_padding(tensors.value, spans.kv_length),
    )


def _zero_padding(array: jax.Array, lengths: Array) -> jax.Array:
    return jnp.where((jnp.arange(array.shape[1])[None] < lengths)[..., None, None], array, 0)
