"""The forward and backward pass of a call that is split into parts, on one device."""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.jax_ext import versions
from te_compat._src.jax_ext.isolation import isolated
from te_compat._src.jax_ext.partitioning import MeshAxes, labelled
from te_compat._src.segments.arrays import Array
from te_compat._src.segments.spans import Spans, is_bad_token
from te_compat._src.te import bindings, shard, slots
from te_compat._src.te.buffers import BackwardInputs, Gradients, Inputs, Labels, Outputs
from te_compat._src.te.kernel_call import KernelCall
from te_compat._src.te.parts import Keys, Part, Split

_Result = TypeVar("_Result")

_NO_KEYS = float(jnp.finfo(jnp.float32).min)
"""The log-sum-exp of a query that has met no key yet."""
_AT_ONCE = 6
"""XLA sums all parts in one pass over their results. Without a bound, memory would grow with their
number. A ring needs none, as its parts are only as large as a rank's share."""


class _Share(NamedTuple):
    """The results over some of the keys."""

    output: jax.Array
    lse: jax.Array


def labels(inputs: Inputs) -> Labels:
    queries, keys, rows = "batch ranks _ heads _", "batch ranks _ kv_heads _", "batch _"
    return Labels(
        labelled(
            Inputs,
            query=queries,
            key=keys,
            value=keys,
            spans=Spans._make([rows] * 4),
            bad_tokens=rows,
            seeds="batch heads _",
            rank="batch ranks",
            spans_of_parts=jax.tree.map(lambda _: rows, inputs.spans_of_parts),
        ),
        labelled(Outputs, output=queries, lse="batch ranks _ heads", rng_state="batch heads _"),
    )


def by_rank(split: Split, inputs: Inputs) -> Inputs:
    """Give the tensors an axis of ranks, as `forward` and `backward` take them."""
    shape = len(inputs.query), split.ranks
    tensors = inputs.query, inputs.key, inputs.value
    query, key, value = (x.reshape(*shape, -1, *x.shape[2:]) for x in tensors)
    rank, sinks = lax.broadcasted_iota(jnp.int32, shape, 1), inputs.sinks
    if sinks is not None and sinks.ndim > 1:
        sinks = sinks.reshape(len(sinks), split.ranks, -1, sinks.shape[2])
    return inputs._replace(query=query, key=key, value=value, sinks=sinks, rank=rank)


def forward(split: Split, call: KernelCall, inputs: Inputs, over: MeshAxes) -> Outputs:
    """Merge the parts' outputs, each weighted by its share of the softmax's denominator."""
    query, states = inputs.query, []

    def share_of(part: Part) -> _Share:
        own = _on_ranks(_forward_part, part.call, _own_inputs(part))
        if call.options.dropout_rate:
            states.append(own.rng_state[0, 0, 0])
        if view := part.queries:
            return _Share(view.put_back(own.output, 0), view.put_back(own.lse, _NO_KEYS))
        return _Share(own.output, own.lse)

    def with_part(part: Part, so_far: _Share) -> _Share:
        output, lse = _merged([so_far, share_of(part)])
        return _Share(output.astype(so_far.output.dtype), lse)

    def finished(shares: list[_Share]) -> _Share:
        output, lse = _merged(shares)
        if inputs.bad_tokens is not None:
            output = jnp.where(_is_bad(split, call, inputs)[..., None, None], jnp.nan, output)
        return _Share(output.astype(query.dtype), lse)

    zeros = jnp.zeros((*query.shape[:-1], inputs.value.shape[-1]), jnp.float32)
    nothing = _Share(zeros, jnp.full(query.shape[:-1], _NO_KEYS, jnp.float32))
    shares = [nothing] * (split.ranks > 1)
    for at, part in enumerate(_parts(split, call, inputs, over)):
        if _must_wait(split, at):
            shares, inputs = versions.barrier(([_merged(shares)], inputs))
        part = _on_tensors_of(inputs, part) if part.keys else part
        if part.is_rare or split.ranks > 1:
            so_far = finished(shares) if part.is_rare else shares[0]
            shares = [_unless_empty(part, partial(with_part, part), so_far)]
        else:
            shares.append(share_of(part))
    output, lse = shares[0] if part.is_rare else finished(shares)
    outputs = Outputs(output, lse if call.backward else None)
    if not states:
        return outputs
    words = jnp.concatenate(states)
    return outputs._replace(
        rng_state=jnp.broadcast_to(words, (len(query), query.shape[3], len(words)))
    )


def backward(split: Split, call: KernelCall, arrays: BackwardInputs, over: MeshAxes) -> Gradients:
    """Given the merged output and log-sum-exp, each part yields its share of the gradients."""
    inputs = arrays.inputs
    d_query = jnp.zeros(inputs.query.shape, jnp.float32)
    of_parts: list[Keys] = []
    parts = _parts(split, call, inputs, over)

    def added(part: Part, state: Any, so_far: tuple[jax.Array, Keys]) -> tuple[jax.Array, Keys]:
        output, lse, cotangent = arrays.outputs.output, arrays.outputs.lse, arrays.cotangent
        if lse is not None and (view := part.queries):  # The output is zero at padding already.
            output, lse, cotangent = view.arrange(output), view.take(lse), view.take(cotangent)
        given = BackwardInputs(_own_inputs(part), Outputs(output, lse, state), cotangent)
        own = _on_ranks(_backward_part, part.call, given)
        of_query, of_keys = own.query, Keys(own.key, own.value)
        if part.queries:
            of_query = part.queries.put_back(of_query, 0)
        if view := part.keys:
            of_keys = jax.tree.map(lambda array: view.put_back(array, 0), of_keys)
        if part.is_rare:
            of_keys = jax.tree.map(jnp.add, so_far[1], of_keys)
        return so_far[0] + of_query.astype(so_far[0].dtype), of_keys

    states = _states(parts, arrays.outputs.rng_state)
    for at, (part, state) in enumerate(zip(parts, states, strict=True)):
        if _must_wait(split, at):
            of_parts = [split.key_gradients(call, inputs, over, of_parts)]
            d_query, of_parts, arrays = versions.barrier((d_query, of_parts, arrays))
        part = _on_tensors_of(arrays.inputs, part) if part.keys else part
        d_keys = Keys(jnp.zeros_like(part.inputs.key), jnp.zeros_like(part.inputs.value))
        if part.is_rare:
            so_far = d_query, split.key_gradients(call, inputs, over, of_parts)
            (d_query, d_keys), of_parts = _cast(so_far, inputs.query.dtype), []
        d_query, d_keys = _unless_empty(part, partial(added, part, state), (d_query, d_keys))
        of_parts.append(_cast(d_keys, jnp.float32))
    d_keys = split.key_gradients(call, inputs, over, of_parts)
    return _cast(Gradients(d_query, d_keys.key, d_keys.value), inputs.query.dtype)


def _merged(shares: list[_Share]) -> _Share:
    if len(shares) == 1:
        return shares[0]
    total = reduce(jnp.logaddexp, (share.lse for share in shares))
    terms = (x.output.astype(jnp.float32) * jnp.exp(x.lse - total)[..., None] for x in shares)
    return _Share(reduce(jnp.add, terms), total)


def _parts(split: Split, call: KernelCall, inputs: Inputs, over: MeshAxes) -> list[Part]:
    """With dropout, each part has a seed of its own."""
    parts, seeds = split.parts(call, inputs, over), inputs.seeds
    if seeds is None:
        return parts
    return [
        part._replace(inputs=part.inputs._replace(seeds=seeds[:, None] + jnp.uint32(at)))
        for at, part in enumerate(parts)
    ]


def _must_wait(split: Split, at: int) -> bool:
    return split.ranks == 1 and at > 0 and at % _AT_ONCE == 0


def _on_tensors_of(inputs: Inputs, part: Part) -> Part:
    """A part with views takes them of the device's own tensors."""
    own = part.inputs._replace(query=inputs.query, key=inputs.key, value=inputs.value)
    return part._replace(inputs=own)


def _own_inputs(part: Part) -> Inputs:
    inputs = part.inputs
    if part.queries:
        inputs = inputs._replace(query=part.queries.take(inputs.query))
    if part.keys:
        inputs = inputs._replace(key=part.keys.take(inputs.key), value=part.keys.take(inputs.value))
    if inputs.seeds is not None:
        inputs = inputs._replace(seeds=jnp.repeat(inputs.seeds, inputs.query.shape[1], axis=1))
    return inputs


def _states(parts: list[Part], joined: jax.Array | None) -> list[jax.Array | None]:
    """Each part's random state, as its forward pass returned it."""
    if joined is None:
        return [None] * len(parts)

    def declared(part: Part) -> Any:
        return jax.eval_shape(lambda: _on_ranks(_forward_part, part.call, _own_inputs(part)))

    shapes = [declared(part).rng_state.shape for part in parts]
    ends = list(itertools.accumulate(shape[-1] for shape in shapes))
    return list(map(jnp.broadcast_to, jnp.split(joined[0, 0], ends[:-1]), shapes))


def _unless_empty(part: Part, run: Callable[[_Result], _Result], so_far: _Result) -> _Result:
    if not (part.is_often_empty or part.is_rare) or part.call.options.dropout_rate:
        return run(so_far)
    assert part.inputs.spans is not None
    return lax.cond(part.inputs.spans.q_length.any(), run, lambda so_far: so_far, so_far)


@partial(jax.jit, static_argnums=(0, 1))  # Parts that are alike are traced once.
def _on_ranks(function: Any, call: KernelCall, arrays: Any) -> Any:
    """``function(call, arrays)``, with each rank, or each stretch of a view, as a row."""
    leading = jax.tree.leaves(arrays)[0].shape[:2]
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), arrays)
    results = isolated(bindings.neutral_context, partial(function, call), rows)
    return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), results)


def _forward_part(call: KernelCall, inputs: Inputs) -> Outputs:
    """The log-sum-exp comes by token. That of an unpacked part is cleaned by its view."""
    outputs = shard.forward(call, inputs)
    assert outputs.lse is not None
    if not call.packed:
        return outputs._replace(lse=outputs.lse.swapaxes(1, 2))
    assert inputs.spans is not None
    # Before 2.2 the log-sum-exp outside the spans is rubbish.
    inside = slots.covered(inputs.spans.q_start, inputs.spans.q_length, call.q_length)
    return outputs._replace(lse=jnp.where(inside[..., None], outputs.lse, _NO_KEYS))


def _backward_part(call: KernelCall, arrays: BackwardInputs) -> Gradients:
    outputs = arrays.outputs
    if outputs.lse is not None and not call.packed:
        outputs = outputs._replace(lse=outputs.lse.swapaxes(1, 2))
    return shard.backward(call, arrays._replace(outputs=outputs))


def _is_bad(split: Split, call: KernelCall, inputs: Inputs) -> Array:
    """``bool[batch, ranks, tokens]``"""
    assert inputs.rank is not None and inputs.bad_tokens is not None
    batch, ranks, share = inputs.query.shape[:3]
    tokens = inputs.rank[..., None] * share + jnp.arange(share, dtype=jnp.int32)[None, None]
    positions = split.position(tokens.reshape(batch, -1), call.q_length)
    return is_bad_token(inputs.bad_tokens, positions).reshape(batch, ranks, share)


def _cast(arrays: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype), arrays)
