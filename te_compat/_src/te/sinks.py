"""Sinks in terms of the log-sum-exp. A sink takes a share of each query's weight.

Arrays are ``[batch, tokens..., heads]``, with a last axis for the head size where there is one.
"""

import jax
import jax.numpy as jnp

_NO_WEIGHT = 1024
"""Logits this far below the sink have no weight. Any further, and they would round it away."""


def merge(output: jax.Array, lse: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output and log-sum-exp that the kernel would have given with these sinks.

    Given those two, the plain backward kernel yields the gradients of query, key and value.
    """
    # At padding the output is zero, and the log-sum-exp may hold anything.
    kept = jnp.where(jnp.isfinite(lse), jax.nn.sigmoid(lse - sinks), 1)
    return (output * kept[..., None]).astype(output.dtype), jnp.logaddexp(lse, sinks)


def shifted(sinks: jax.Array, shift: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sinks beside logits that lack `shift`, and what their log-sum-exp then lacks."""
    shift = jnp.maximum(shift, jax.lax.stop_gradient(sinks) - _NO_WEIGHT)
    return sinks - shift, shift


def gradient(
    output: jax.Array, lse: jax.Array, sinks: jax.Array, cotangent: jax.Array
) -> jax.Array:
    """`output` and `lse` include the sinks."""
    output, cotangent = output.astype(jnp.float32), cotangent.astype(jnp.float32)
    overlap = jnp.where(output == 0, 0, output * cotangent).sum(axis=-1)
    return gradient_of_lse(lse, sinks, -overlap)


def gradient_of_lse(lse: jax.Array, sinks: jax.Array, cotangent: jax.Array) -> jax.Array:
    each = jnp.where(cotangent == 0, 0, jnp.exp(sinks - lse) * cotangent)
    shape = (1,) * (each.ndim - sinks.ndim) + sinks.shape
    return each.sum([axis for axis, size in enumerate(shape) if size == 1]).reshape(sinks.shape)
