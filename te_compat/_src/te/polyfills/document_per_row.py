"""Each document moved to the start of a row of its own, which the unpacked kernel takes.

Memory grows with the number of slots, so this serves rows of a few documents.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Results
from te_compat._src.jax_ext.linear import with_transpose
from te_compat._src.segments.spans import Spans, whole_rows
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.polyfills.base import Attend, Polyfill, only_where

_MOST_SLOTS = 4


def _simplify(call: KernelCall) -> KernelCall | None:
    if not call.packed or call.slots > _MOST_SLOTS or call.order or call.has_bias or call.has_mask:
        return None
    return replace(call, layout="padded", batch=call.batch * call.slots, slots=1, limited=True)


def _run(call: KernelCall, attend: Attend, operands: Operands, spans: Spans | None) -> Results:
    options = call.options
    spans = jax.tree.map(
        jnp.asarray, spans or whole_rows(call.batch, call.q_length, call.kv_length)
    )
    assert spans is not None
    if not call.aligned:
        spans = spans.trimmed(options.left, options.right, options.bottom_right)
    q_start, q_length, kv_start, kv_length = (field.reshape(-1, 1) for field in spans[:4])
    rows = Spans(jnp.zeros_like(q_start), q_length, jnp.zeros_like(q_start), kv_length)
    if call.slots == 1 and call.starts_at_zero and not options.bottom_right:
        return attend(operands, rows._replace(nan_tokens=spans.nan_tokens))

    query, key, value = (
        _rotate(jnp.repeat(array, call.slots, axis=0), start)
        for array, start in zip(operands[:3], (q_start, kv_start, kv_start), strict=True)
    )
    output, lse, _ = jax.tree.map(
        lambda x: _rotate(x, -q_start).reshape(call.batch, call.slots, *x.shape[1:]),
        attend(operands._replace(query=query, key=key, value=value), rows),
    )
    # Outside its document a row's output is zero, and its log-sum-exp is minus infinity.
    results = Results(output.sum(axis=1), None if lse is None else lse.max(axis=1))
    return only_where(spans.covers(call.q_length)[..., None], results, spans)


def _from_token(rows: jax.Array, start: jax.Array) -> jax.Array:
    """Each row, starting from its token `start`."""
    index = (jnp.arange(rows.shape[1], dtype=jnp.int32) + start) % rows.shape[1]
    return jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(rows, index)


# The gradient is a rotation, and no scatter.
_rotate = with_transpose(_from_token, lambda cotangent, start: _from_token(cotangent, -start))

POLYFILL = Polyfill("a row for each document", 40, _simplify, _run)
