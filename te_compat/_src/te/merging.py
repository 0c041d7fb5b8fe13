"""The forward and backward pass of a call that is split into parts, on one device."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.jax_ext.isolation import isolated
from te_compat._src.jax_ext.partitioning import MeshAxes, labelled
from te_compat._src.segments.arrays import Array
from te_compat._src.segments.spans import Spans, is_bad_token
from te_compat._src.te import bindings, shard, slots
from te_compat._src.te.buffers import BackwardInputs, Gradients, Inputs, Labels, Outputs
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.parts import Keys, Part, Split

_Result = TypeVar("_Result")

_QUERIES, _KEYS, _ROWS = "batch ranks _ heads _", "batch ranks _ kv_heads _", "batch _"
LABELS = Labels(
    labelled(
        Inputs,
        query=_QUERIES,
        key=_KEYS,
        value=_KEYS,
        spans=Spans._make([_ROWS] * 4),
        bad_tokens=_ROWS,
        rank="batch ranks",
    ),
    labelled(Outputs, output=_QUERIES, lse="batch ranks _ heads"),
)
_NO_KEYS = float(jnp.finfo(jnp.float32).min)
"""The log-sum-exp of a query that has met no key yet."""


def by_rank(split: Split, inputs: Inputs) -> Inputs:
    """Give the tensors an axis of ranks, as `forward` and `backward` take them."""
    shape = len(inputs.query), split.ranks
    tensors = inputs.query, inputs.key, inputs.value
    query, key, value = (x.reshape(*shape, -1, *x.shape[2:]) for x in tensors)
    rank = lax.broadcasted_iota(jnp.int32, shape, 1)
    return inputs._replace(query=query, key=key, value=value, rank=rank)


def forward(split: Split, call: KernelCall, inputs: Inputs, over: MeshAxes) -> Outputs:
    """Merge the parts' outputs, each weighted by its share of the softmax's denominator."""
    query = inputs.query
    output = jnp.zeros((*query.shape[:-1], inputs.value.shape[-1]), jnp.float32)
    lse = jnp.full(query.shape[:-1], _NO_KEYS, jnp.float32)

    def merged(part: Part, output: jax.Array, lse: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = _on_ranks(_forward_part, part.call, part.inputs)
        total = jnp.logaddexp(lse, own.lse)
        old, new = (jnp.exp(share - total)[..., None] for share in (lse, own.lse))
        return output * old + own.output.astype(jnp.float32) * new, total

    for part in split.parts(call, inputs, over):
        output, lse = _unless_empty(part, partial(merged, part, output, lse), (output, lse))
    if inputs.bad_tokens is not None:
        output = jnp.where(_is_bad(split, call, inputs)[..., None, None], jnp.nan, output)
    return Outputs(output.astype(query.dtype), lse if call.backward else None)


def backward(split: Split, call: KernelCall, arrays: BackwardInputs, over: MeshAxes) -> Gradients:
    """Given the merged output and log-sum-exp, each part yields its share of the gradients."""
    inputs = arrays.inputs
    d_query, of_parts = jnp.zeros(inputs.query.shape, jnp.float32), []

    def added(part: Part, d_query: jax.Array) -> tuple[jax.Array, Keys]:
        own = _on_ranks(shard.backward, part.call, arrays._replace(inputs=part.inputs))
        return d_query + own.query.astype(jnp.float32), Keys(own.key, own.value)

    for part in split.parts(call, inputs, over):
        zeros = Keys(jnp.zeros_like(part.inputs.key), jnp.zeros_like(part.inputs.value))
        d_query, d_keys = _unless_empty(part, partial(added, part, d_query), (d_query, zeros))
        of_parts.append(_cast(d_keys, jnp.float32))
    d_keys = split.key_gradients(call, inputs, over, of_parts)
    return _cast(Gradients(d_query, d_keys.key, d_keys.value), inputs.query.dtype)


def _unless_empty(part: Part, run: Callable[[], _Result], otherwise: _Result) -> _Result:
    if not part.is_often_empty:
        return run()
    assert part.inputs.spans is not None
    return lax.cond(part.inputs.spans.q_length.any(), run, lambda: otherwise)


@partial(jax.jit, static_argnums=(0, 1))  # Parts that are alike are traced once.
def _on_ranks(function: Any, call: KernelCall, arrays: Any) -> Any:
    """``function(call, arrays)``, with each rank as a row of the batch."""
    leading = jax.tree.leaves(arrays)[0].shape[:2]
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), arrays)
    results = isolated(bindings.neutral_context, partial(function, call), rows)
    return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), results)


def _forward_part(call: KernelCall, inputs: Inputs) -> Outputs:
    outputs = shard.forward(call, inputs)
    assert inputs.spans is not None and outputs.lse is not None
    # Before 2.2 the log-sum-exp outside the spans is rubbish.
    inside = slots.covered(inputs.spans.q_start, inputs.spans.q_length, call.q_length)
    return Outputs(outputs.output, jnp.where(inside[..., None], outputs.lse, _NO_KEYS))


def _is_bad(split: Split, call: KernelCall, inputs: Inputs) -> Array:
    """``bool[batch, ranks, tokens]``"""
    assert inputs.rank is not None and inputs.bad_tokens is not None
    batch, ranks, share = inputs.query.shape[:3]
    tokens = inputs.rank[..., None] * share + jnp.arange(share, dtype=jnp.int32)[None, None]
    positions = split.position(tokens.reshape(batch, -1), call.q_length)
    return is_bad_token(inputs.bad_tokens, positions).reshape(batch, ranks, share)


def _cast(arrays: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype), arrays)
