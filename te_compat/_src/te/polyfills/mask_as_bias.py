"""Documents, windows and dense masks as a bias of 0 and minus infinity, on the unpacked kernel.

Time and memory grow with the square of the length, so this is the last resort.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.jax_ext import meshes
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Attend, Polyfill, only_where, visibility

_MOST_LOGITS = 2**31
"""On each device, unless the caller has passed an array of that shape anyway."""


def _simplify(call: KernelCall) -> KernelCall | None:
    hides_keys = call.has_mask or call.layout != "full" or call.window or call.options.bottom_right
    is_too_large = call.logits > _MOST_LOGITS * call.devices and not call.is_quadratic
    if call.order or is_too_large or not (hides_keys or call.causal):
        return None
    unpacked = replace(
        call,
        layout="full",
        slots=1,
        limited=True,
        has_mask=False,
        bias_dtype=call.bias_dtype if call.has_bias else call.dtype,
        bias_is_mask=not call.has_bias,
    )
    # In self-attention the kernel's own causal mask hides nothing more, and halves its work.
    right = 0 if call.causal and call.aligned else None
    return unpacked.with_options(left=None, right=right, bottom_right=False)


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> Results:
    visible, sees = visibility(call, spans)
    if operands.mask is not None:
        visible &= operands.mask
        sees = visible.any(axis=3)
    # In self-attention a token sees itself, which spares a pass over the mask.
    seen = sees if call.aligned and operands.mask is None else visible.any(axis=2)
    bias = jnp.zeros((), call.dtype) if operands.bias is None else operands.bias
    # A query that sees no key is shown them all, and its results are blanked afterwards.
    bias = jnp.where(visible, bias, jnp.where(sees[..., None], -jnp.inf, 0).astype(bias.dtype))
    query, key, value = (
        _zero_idle_tokens(*meshes.vary_together((array, used.any(axis=1))))
        for array, used in zip(operands[:3], (sees, seen, seen), strict=True)
    )
    unpacked = operands._replace(query=query, key=key, value=value, bias=bias, mask=None)
    return only_where(sees.swapaxes(1, 2), attend(unpacked, None), spans)


@jax.custom_jvp
def _zero_idle_tokens(array: jax.Array, used: jax.Array) -> jax.Array:
    """Padding may hold NaN, which a weight of zero would not keep out."""
    return jnp.where(used[..., None, None], array, 0)


@_zero_idle_tokens.defjvp
def _pass_gradients_through(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The kernel gives those tokens gradients of zero, so they need no second pass."""
    return _zero_idle_tokens(*primals), tangents[0]


def _is_faster(call: KernelCall) -> bool:
    """Without a limit the packed kernel picks its slots at run time. In a small batch of middling
    rows, that takes longer than the attention."""
    is_small = 256 < call.q_length <= 512 and call.logits <= 2**24
    return call.packed and not call.limited and is_small and not call.options.dropout_rate


POLYFILL = Polyfill("a dense mask as the bias", 100, _simplify, _run, _is_faster)
