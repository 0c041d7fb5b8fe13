"""What reaches `attention_fn` as ``mask``: one of flax's masks, or the segments."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from te_compat._src.arguments.documents import read_row_lengths
from te_compat._src.arguments.options import read_window
from te_compat._src.segments.arrays import as_array, is_traced
from te_compat._src.segments.sources import is_descriptor
from te_compat._src.segments.spans import Sizes
from te_compat.errors import ArgumentError


class Reading(NamedTuple):
    segments: Any = None
    keeps: jax.Array | None = None
    """Bools that broadcast to ``[batch..., heads, q_length, kv_length]``."""
    is_bad: jax.Array | None = None
    """``[batch..., 1, 1, 1]``: the rows of a traced mask that turn out to hold segment ids."""


def read(mask: Any, query: Any, key: Any) -> Reading:
    if mask is None or is_descriptor(mask) or isinstance(mask, tuple):
        return Reading(segments=mask)
    mask = mask if isinstance(mask, jax.Array) else as_array("mask", mask)
    if mask.dtype == bool:
        return Reading(keeps=jnp.asarray(mask))
    *batch, q_length, heads, _ = query.shape
    logits = *batch, heads, q_length, key.shape[-3]
    has_query_axis = mask.ndim > 1 and mask.shape[-2] > 1
    if mask.shape == (*batch, q_length):
        if has_query_axis and _broadcasts(mask.shape, logits):
            raise _ambiguous(mask, query)
        return Reading(segments=mask)
    if has_query_axis or mask.ndim == 0:
        return Reading(keeps=jnp.asarray(mask != 0))
    # With one value for each key, only zeros and ones are sure to be a mask.
    if not is_traced(mask):
        if not np.isin(np.asarray(mask), (0, 1)).all():
            raise _ambiguous(mask, query)
        return Reading(keeps=jnp.asarray(mask != 0))
    if mask.ndim < query.ndim:
        raise _ambiguous(mask, query)
    return Reading(None, mask != 0, ((mask != 0) & (mask != 1)).any((-3, -1), keepdims=True))


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return all(n in (1, full) for n, full in zip(shape[::-1], to[::-1], strict=False))


def _ambiguous(mask: Any, query: Any) -> ArgumentError:
    return ArgumentError(
        f"mask is {mask.dtype}{list(mask.shape)}, which could be segment ids or a mask in which "
        f"nonzero keeps. For ids, pass segment_descriptor(ids) with ids of shape "
        f"{query.shape[:-2]}. For a mask, pass mask != 0."
    )


def for_decoding(keeps: jax.Array, sizes: Sizes, options: dict[str, Any]) -> dict[str, Any]:
    """The options for one query under the 4-axis mask `keeps`. While a layer decodes, its mask is
    the causal one, so the query stands at its last key."""
    left, _ = read_window(options.get("local_window_size"))
    if left is None:
        return options | {"local_window_size": None}
    keys = jnp.arange(sizes.kv_length, dtype=jnp.int32)[None, None, None]
    ends = jnp.broadcast_to(jnp.where(keeps, keys + 1, 0).max(axis=(1, 2, 3)), (sizes.batch,))
    given = read_row_lengths(None, options.get("key_value_seq_lengths"), sizes).key
    return options | {
        "local_window_size": (left, 0),
        "causal_alignment": "bottom_right",
        "key_value_seq_lengths": ends if given is None else jnp.minimum(ends, given),
    }
