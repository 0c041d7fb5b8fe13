"""All of the mask as a bias of 0 and minus infinity, on the unpacked kernel.

Time and memory grow with the square of the length, so this is the last resort.
"""

from dataclasses import replace

import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.jax_ext.linear import overwritten
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill, only_where

_MOST_LOGITS = 2**31
"""On each device, unless the caller has passed an array of that shape anyway."""


def _simplify(call: KernelCall) -> KernelCall | None:
    hides_keys = call.has_mask or call.layout != "full" or call.window or call.band.bottom_right
    is_too_large = call.logits > _MOST_LOGITS * call.devices and not call.is_quadratic
    is_needed = hides_keys or call.band.causal or (call.has_bias and call.is_by_key)
    if call.split or is_too_large or not is_needed:
        return None
    unpacked = replace(
        call,
        layout="full",
        slots=1,
        has_limit=True,
        has_mask=False,
        is_by_key=False,
        block_slots=0,
        branch_slots=0,
        bias_dtype=call.bias_dtype if call.has_bias else call.dtype,
        bias_is_mask=not call.has_bias,
    )
    # In self-attention the kernel's own causal mask hides nothing more, and halves its work.
    right = 0 if call.band.causal and call.band.aligned and not call.block_slots else None
    return unpacked.with_band(left=None, right=right, bottom_right=False, is_shifted=False)


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    visibility = mask.visibility(call.sizes)
    visible, sees = visibility.pairs, visibility.queries
    # In self-attention a token sees itself, which spares a pass over the mask.
    seen = sees if call.band.aligned and mask.dense is None else visible.any(axis=2)
    bias = jnp.zeros((), call.dtype) if operands.bias is None else operands.bias
    # A query that sees no key is shown them all, and its results are blanked afterwards.
    bias = jnp.where(visible, bias, jnp.where(sees[..., None], -jnp.inf, 0).astype(bias.dtype))
    # Padding may hold NaN, which a weight of zero would not keep out.
    qkv = (
        overwritten(array, ~used.any(axis=1)[..., None, None], 0)
        for array, used in zip(operands.qkv, (sees, seen, seen), strict=True)
    )
    results = attend(operands.with_qkv(qkv)._replace(bias=bias), Mask(mask.band))
    return only_where(sees.swapaxes(1, 2), results)


def _is_faster(call: KernelCall) -> bool:
    """Without a limit the packed kernel picks its slots at run time. In a small batch of middling
    rows, that takes longer than the attention."""
    is_small = 256 < call.q_length <= 512 and call.logits <= 2**24
    return call.packed and not call.has_limit and is_small and not call.options.dropout_rate


POLYFILL = Polyfill("a dense mask as the bias", 100, _simplify, _run, _is_faster)
