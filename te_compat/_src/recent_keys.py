"""Cutting a long cache down to the keys that a window reaches."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from te_compat._src.call import Operands
from te_compat._src.mask import Band, Mask
from te_compat._src.segments.spans import Sizes


def count(band: Band, sizes: Sizes) -> int | None:
    """How many keys a row's queries reach together, if they are neighbours and that is at most
    half of the cache."""
    if band.left is None or band.right is None or not (band.bottom_right or band.is_shifted):
        return None
    keys = band.left + sizes.q_length + band.right
    return keys if 2 * keys <= sizes.kv_length else None


def cut(operands: Operands, mask: Mask, keys: int) -> tuple[Operands, Mask]:
    """The same call over so many keys, which start where each row needs them."""
    sizes = operands.sizes
    ranges, spans = mask.key_ranges(sizes), mask.spans_for(sizes)
    last = sizes.kv_length - keys
    start = jnp.where(ranges.first < ranges.stop, ranges.first, last).min(axis=1, keepdims=True)
    start = jnp.minimum(start, last)

    def recent(array: jax.Array | None, axis: int) -> jax.Array | None:
        if array is None or array.shape[axis] == 1:
            return array
        rows = jnp.broadcast_to(array, (sizes.batch, *array.shape[1:]))
        return jax.vmap(lambda x, at: jax.lax.dynamic_slice_in_dim(x, at[0], keys, axis - 1))(
            rows, start
        )

    first, stop = (
        jnp.clip(index - start, 0, keys)
        for index in (spans.kv_start, spans.kv_start + spans.kv_length)
    )
    key, value = recent(operands.key, 1), recent(operands.value, 1)
    assert key is not None and value is not None
    return operands._replace(key=key, value=value, bias=recent(operands.bias, 3)), replace(
        mask,
        spans=spans._replace(kv_start=first, kv_length=stop - first).only(stop > first),
        dense=recent(mask.dense, 3),
        query_offset=None if mask.query_offset is None else mask.query_offset - start,
    )
