"""The arrays that the two passes take and return, from `differentiation` down to `bindings`."""

from typing import Any, NamedTuple

import jax

from te_compat._src.segments.arrays import Array
from te_compat._src.segments.spans import Spans


class Inputs(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None = None
    """``[batch or 1, heads, q_length, kv_length]``, in the query's dtype. A mask may have
    one head."""
    sinks: jax.Array | None = None
    spans: Spans | None = None
    """None if the layout is full. In self-attention the keys' fields are None."""
    bad_tokens: Array | None = None
    """As in `Mask`. The forward pass writes NaN there."""
    blind: jax.Array | None = None
    """``bool[batch, q_length, heads]``: queries whose output and gradients must be zero."""
    seeds: jax.Array | None = None
    """With dropout, ``uint32[batch, heads, 2]``. Each shard uses its first seed, so that the
    shards draw different masks."""
    rank: jax.Array | None = None
    """If the call is split, ``int32[batch, ranks]``: the number of each rank."""
    spans_of_parts: dict[str, Spans] | None = None
    """What the split has asked for."""


class Outputs(NamedTuple):
    output: jax.Array
    lse: jax.Array | None = None
    """The log-sum-exp of each query's logits, in the kernel's layout."""
    rng_state: jax.Array | None = None
    """Present if the backward pass must run on the same shards as the forward pass."""


class BackwardInputs(NamedTuple):
    inputs: Inputs
    outputs: Outputs
    cotangent: jax.Array


class Gradients(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None = None


class Labels(NamedTuple):
    """What the axes of each array are, for partitioning."""

    inputs: Any
    """`Inputs`, with a string in place of each array."""
    outputs: Any
