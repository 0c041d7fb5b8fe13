"""Each document moved to the start of a row of its own, which the unpacked kernel takes.

Memory grows with the number of slots, so this serves rows of a few documents.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.jax_ext.linear import with_transpose
from te_compat._src.mask import Mask
from te_compat._src.plan import Attend
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Polyfill, only_where
from te_compat._src.xla.tiles import take


def _simplify(slots: tuple[int, int], call: KernelCall) -> KernelCall | None:
    if not call.packed or call.slots not in slots or call.split or call.has_bias or call.has_mask:
        return None
    if call.has_structure or call.band.is_shifted:
        return None
    return replace(call, layout="padded", batch=call.batch * call.slots, slots=1, has_limit=True)


def _run(call: KernelCall, attend: Attend, operands: Operands, mask: Mask) -> Results:
    spans = jax.tree.map(jnp.asarray, mask.trimmed_spans(call.sizes))
    rows = Spans._make(field.reshape(-1, 1) for field in spans)
    zeros = jnp.zeros_like(rows.q_start)
    moved = replace(mask, spans=rows._replace(q_start=zeros, kv_start=zeros))
    if call.slots == 1 and call.starts_at_zero and not call.band.bottom_right:
        return attend(operands, moved)

    qkv = (
        _rotate(jnp.repeat(array, call.slots, axis=0), start)
        for array, start in zip(
            operands.qkv, (rows.q_start, rows.kv_start, rows.kv_start), strict=True
        )
    )
    sinks = operands.sinks
    if sinks is not None and sinks.ndim > 1:
        sinks = _rotate(jnp.repeat(sinks, call.slots, axis=0), rows.q_start)
    by_slot = attend(operands.with_qkv(qkv)._replace(sinks=sinks), moved).by_token(
        lambda x: _rotate(x, -rows.q_start).reshape(call.batch, call.slots, *x.shape[1:])
    )
    # Outside its document a row's output is zero, and its log-sum-exp is minus infinity.
    lse = None if by_slot.lse is None else by_slot.lse.max(axis=1)
    results = Results(by_slot.output.sum(axis=1), lse)
    return only_where(spans.covers(call.q_length)[..., None], results)


def _from_token(rows: jax.Array, start: jax.Array) -> jax.Array:
    """Each row, starting from its token `start`."""
    index = (jnp.arange(rows.shape[1], dtype=jnp.int32) + start) % rows.shape[1]
    return take(rows, index)


# The gradient is a rotation, and no scatter.
_rotate = with_transpose(_from_token, lambda cotangent, start: _from_token(cotangent, -start))

POLYFILLS = (
    Polyfill("a row for each document", 40, partial(_simplify, (1, 2)), _run),
    Polyfill("a row for each document", 70, partial(_simplify, (3, 4)), _run),  # Halving is faster.
)
