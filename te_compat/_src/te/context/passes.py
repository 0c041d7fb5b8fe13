"""The forward and backward pass of ring and all-gather attention, on one device.

Tensors are ``[batch, ranks, tokens, heads, size]``. Usually a device holds one rank, and `over`
names the mesh axes along which the ranks lie. If a device holds all ranks, `over` is empty.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.jax_ext.isolation import isolated
from te_compat._src.jax_ext.partitioning import MeshAxes
from te_compat._src.segments.spans import Spans
from te_compat._src.te import bindings, shard, slots
from te_compat._src.te.buffers import BackwardInputs, Gradients, Inputs, Outputs
from te_compat._src.te.context import all_gather, ring, steps
from te_compat._src.te.context.steps import Keys, Step, Visit
from te_compat._src.te.kernel_call import KernelCall

_Result = TypeVar("_Result")

_QUERIES, _KEYS = "batch ranks _ heads _", "batch ranks _ kv_heads _"
LABELS = (
    Inputs._make(
        [_QUERIES, _KEYS, _KEYS, None, None, Spans(*["batch _"] * 5), None, "batch ranks"]
    ),
    Outputs._make([_QUERIES, "batch ranks _ heads", None]),
)
_NO_KEYS = float(jnp.finfo(jnp.float32).min)
"""The log-sum-exp of a query that has met no key yet."""


def forward(call: KernelCall, inputs: Inputs, over: MeshAxes) -> Outputs:
    """Merge the steps' outputs, each weighted by its share of the softmax's denominator."""
    query = inputs.query
    output = jnp.zeros((*query.shape[:-1], inputs.value.shape[-1]), jnp.float32)
    lse = jnp.full(query.shape[:-1], _NO_KEYS, jnp.float32)

    def visit(step: Step, keys: Keys) -> None:
        nonlocal output, lse
        step_inputs = _step_inputs(call, step, inputs, keys)

        def merged() -> tuple[jax.Array, jax.Array]:
            part = _on_ranks(_forward_step, step.call, step_inputs)
            total = jnp.logaddexp(lse, part.lse)
            old, new = (jnp.exp(share - total)[..., None] for share in (lse, part.lse))
            return output * old + part.output.astype(jnp.float32) * new, total

        output, lse = _unless_empty(call, step, step_inputs, merged, (output, lse))

    _visit_all(call, inputs, over, visit)
    if inputs.spans is not None and inputs.spans.nan_tokens is not None:
        output = jnp.where(_is_nan_token(call, inputs)[..., None, None], jnp.nan, output)
    return Outputs(output.astype(query.dtype), lse if call.backward else None)


def backward(call: KernelCall, arrays: BackwardInputs, over: MeshAxes) -> Gradients:
    """Given the merged output and log-sum-exp, each step yields its share of the gradients."""
    inputs = arrays.inputs
    d_query = jnp.zeros(inputs.query.shape, jnp.float32)

    def visit(step: Step, keys: Keys) -> Keys:
        nonlocal d_query
        step_arrays = arrays._replace(inputs=_step_inputs(call, step, inputs, keys))

        def added() -> tuple[jax.Array, Keys]:
            part = _on_ranks(shard.backward, step.call, step_arrays)
            return d_query + part.query.astype(jnp.float32), Keys(part.key, part.value)

        unchanged = d_query, jax.tree.map(jnp.zeros_like, keys)
        d_query, d_keys = _unless_empty(call, step, step_arrays.inputs, added, unchanged)
        return _cast(d_keys, jnp.float32)

    d_keys = _visit_all(call, inputs, over, visit)
    assert d_keys is not None
    return _cast(Gradients(d_query, d_keys.key, d_keys.value), inputs.query.dtype)


def _visit_all(call: KernelCall, inputs: Inputs, over: MeshAxes, visit: Visit) -> Keys | None:
    keys = Keys(inputs.key, inputs.value)
    if call.gathers:
        assert inputs.rank is not None
        return all_gather.visit_all(call, inputs.rank, keys, over, visit)
    return ring.visit_all(call, keys, over, visit)


def _unless_empty(
    call: KernelCall, step: Step, inputs: Inputs, run: Callable[[], _Result], otherwise: _Result
) -> _Result:
    """In a ring over chunks, short documents leave most steps with nothing to do."""
    assert call.order is not None and inputs.spans is not None
    if not step.hops or call.order.kind == "striped" or not steps.skips_empty_steps(call):
        return run()
    return lax.cond(inputs.spans.q_length.any(), run, lambda: otherwise)


def _step_inputs(call: KernelCall, step: Step, inputs: Inputs, keys: Keys) -> Inputs:
    assert inputs.spans is not None and inputs.rank is not None
    start = inputs.spans.q_start[:, None]
    end = start + inputs.spans.q_length[:, None]
    spans = steps.spans_of(call, step, *jnp.broadcast_arrays(inputs.rank[..., None], start, end))
    return Inputs(inputs.query, keys.key, keys.value, spans=spans)


@partial(jax.jit, static_argnums=(0, 1))  # Steps that are alike are traced once.
def _on_ranks(function: Any, call: KernelCall, arrays: Any) -> Any:
    """``function(call, arrays)``, with each rank as a row of the batch."""
    split = jax.tree.leaves(arrays)[0].shape[:2]
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), arrays)
    results = isolated(bindings.neutral_context, partial(function, call), rows)
    return jax.tree.map(lambda x: x.reshape(*split, *x.shape[1:]), results)


def _forward_step(call: KernelCall, inputs: Inputs) -> Outputs:
    output, lse, _ = shard.forward(call, inputs)
    assert inputs.spans is not None and lse is not None
    # Before 2.2 the log-sum-exp outside the spans is rubbish.
    inside = slots.covered(inputs.spans.q_start, inputs.spans.q_length, call.q_length)
    return Outputs(output, jnp.where(inside[..., None], lse, _NO_KEYS))


def _is_nan_token(call: KernelCall, inputs: Inputs) -> jax.Array:
    assert call.order and inputs.spans and inputs.rank is not None
    assert inputs.spans.nan_tokens is not None
    rank, tokens = inputs.rank[..., None], inputs.spans.nan_tokens[:, None]
    local = jnp.arange(inputs.query.shape[2], dtype=jnp.int32)[None, None]
    ends = call.order.tokens_before(rank, tokens, call.q_length)
    return (ends[..., :1] <= local) & (local < ends[..., 1:])


def _cast(arrays: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype), arrays)
