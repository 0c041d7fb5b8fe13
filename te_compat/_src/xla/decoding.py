"""The forward pass of a few queries over all keys at once, which reads the cache where it lies.

`blocks` names the axes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands, Options, Results
from te_compat._src.jax_ext import control_flow
from te_compat._src.mask import Mask
from te_compat._src.xla import blocks, tiles

_MOST_ROWS_SIDE_BY_SIDE = 128
"""With more queries times heads, the products of zeros take longer than reading the cache."""


class _Sums(NamedTuple):
    """Each is ``[batch, heads, q_length, value_dim or 1]``."""

    weighted: jax.Array
    """The weights, or their products with the values."""
    total: jax.Array
    lse: jax.Array
    largest: jax.Array


def attend(options: Options, operands: Operands, mask: Mask) -> Results:
    """Looking through a long cache for NaN takes longer than attending to it, so that waits until
    NaN shows."""
    visible = mask.visibility(operands.sizes).pairs

    def results(sums: _Sums) -> Results:
        lse, largest = (x[..., 0].astype(jnp.float32) for x in (sums.lse, sums.largest))
        return Results(
            (sums.weighted / sums.total).swapaxes(1, 2).astype(operands.query.dtype),
            lse.swapaxes(1, 2) if options.returns_lse else None,
            largest.max(axis=(0, 2)) if options.returns_max_logit else None,
        )

    def with_care(_: _Sums) -> Results:
        key, value = tiles.contained(operands.key, operands.value)
        return results(_sums(options, operands._replace(key=key, value=value), visible, False))

    sums = _sums(options, operands, visible, _takes_heads_side_by_side(operands))
    shows_nan = control_flow.max_over_examples(~jnp.isfinite(sums.weighted))
    return jax.lax.cond(shows_nan, with_care, results, sums)


def _takes_heads_side_by_side(operands: Operands) -> bool:
    """With several rows and key heads, XLA transposes the cache before a product, which triples the
    time. One wide head needs no transposing. But if heads were sharded, it would need a sum over
    the devices."""
    batch, q_length, heads, _ = operands.query.shape
    is_small = q_length * heads <= _MOST_ROWS_SIDE_BY_SIDE and operands.query.dtype.itemsize == 2
    return is_small and batch > 1 and not blocks.on_a_cpu() and jax.device_count() == 1


def _sums(options: Options, operands: Operands, visible: jax.Array, side_by_side: bool) -> _Sums:
    (batch, q_length, heads, _), groups = operands.query.shape, operands.key.shape[2]
    wide = jnp.promote_types(operands.query.dtype, jnp.float32)
    query, key, value = (x.astype(wide) if blocks.on_a_cpu() else x for x in operands.qkv)
    if side_by_side:
        # Each query head has zeros for the entries of the other key heads.
        own = (jnp.arange(heads) // (heads // groups))[:, None] == jnp.arange(groups)[None]
        query = jnp.where(own[None, None, :, :, None], query[..., None, :], 0)
        key, value = (x.reshape(*x.shape[:2], 1, -1) for x in (key, value))
    # With r and q as one axis, the logits need no transposing.
    query = query.swapaxes(1, 2).reshape(batch, key.shape[2], -1, key.shape[3])
    products = jnp.einsum("bgrd,bkgd->bgrk", query, key, preferred_element_type=wide)
    sums = _softmax(options, operands, products.reshape(batch, heads, q_length, -1), visible)
    weights = sums.weighted.astype(value.dtype).reshape(products.shape)
    output = jnp.einsum("bgrk,bkgd->bgrd", weights, value, preferred_element_type=wide)
    if side_by_side:
        output = output.reshape(batch, heads, q_length, groups, -1)
        output = jnp.where(own[None, :, None, :, None], output, 0).sum(axis=3)
    return sums._replace(weighted=output.reshape(batch, heads, q_length, -1))


def _softmax(
    options: Options, operands: Operands, products: jax.Array, visible: jax.Array
) -> _Sums:
    logits, lowest = products * options.scale, jnp.finfo(products.dtype).min
    if options.soft_cap is not None:
        logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
    sinks = (
        None if operands.sinks is None else operands.sinks.astype(logits.dtype).reshape(1, -1, 1, 1)
    )
    shift: jax.Array | float = 0.0
    if operands.bias is not None:  # A huge bias would swallow the logits.
        bias = jnp.where(visible, operands.bias.astype(logits.dtype), -jnp.inf)
        shift = bias.max(axis=3, keepdims=True, initial=lowest)
        shift = shift if sinks is None else jnp.maximum(shift, sinks)
        logits += bias - shift
    logits = jnp.where(visible, logits, -jnp.inf)
    largest = logits.max(axis=3, keepdims=True)
    peak = jnp.maximum(largest, lowest if sinks is None else jnp.maximum(sinks - shift, lowest))
    weights = jnp.exp(logits - peak)
    total = weights.sum(axis=3, keepdims=True)
    if sinks is not None:
        total += jnp.exp(sinks - shift - peak)
    lse = jnp.where(largest == -jnp.inf, -jnp.inf, peak + jnp.log(total) + shift)
    return _Sums(weights, jnp.where(total == 0, 1, total), lse, largest + shift)
