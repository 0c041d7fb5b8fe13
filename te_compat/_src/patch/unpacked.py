"""The one length a row that TransformerEngine reads under a ``bshd`` layout, and whether the mask
or the descriptor says more than that."""

from typing import Any, NamedTuple

import numpy as np

from te_compat._src.context_parallel.orders import Order
from te_compat._src.mask import Band
from te_compat._src.segments import tags
from te_compat._src.segments.arrays import Array, columns, namespace
from te_compat._src.segments.lengths import Lengths
from te_compat._src.segments.sources import Source
from te_compat._src.segments.spans import Sizes


class Rows(NamedTuple):
    """Each is ``[batch]``."""

    q_length: Array
    kv_length: Array
    irregular: Array
    """The row is not one document with right padding, so the two lengths do not describe it."""


def of_descriptor(source: Source, order: Order | None) -> Rows:
    """Ids may come in the `order` of the tokens or in their own, since TE only counts them."""
    if isinstance(source, Lengths):
        xp, (q, kv) = namespace(*source.lengths), source.lengths
        irregular: Any = ((q > 0) | (kv > 0))[:, 1:].any(axis=1)
        for start in source.starts or ():
            irregular = irregular | (start[:, 0] > 0)
        return Rows(xp.maximum(q[:, 0], 0), xp.maximum(kv[:, 0], 0), irregular)
    irregular = _irregular(source.sides)
    if order:
        irregular = irregular & _irregular(order.restore_sides(source.sides))
    if source.positions is not None:  # The ids of a row that is tagged as bad are all padding.
        irregular = irregular | (source.positions.astype(np.int32) == tags.BAD_ROW).any(axis=1)
    lengths = [(side > 0).sum(axis=1, dtype=np.int32) for side in source.sides]
    return Rows(lengths[0], lengths[-1], irregular)


def _irregular(sides: Any) -> Array:
    first, found = sides[0][:, :1], np.zeros(len(sides[0]), bool)
    for ids in sides:
        real = ids > 0
        other, resumes = real & (ids != first), real[:, 1:] & ~real[:, :-1]
        doubtful = (ids < 0).any(axis=1) & (ids == 0).any(axis=1)
        found = found | other.any(axis=1) | resumes.any(axis=1) | doubtful
    return found


def is_one_mask_a_row(mask: Any, sizes: Sizes) -> bool:
    """Whether its shape is that which `of_mask` reads."""
    found = mask.shape[:1] + mask.shape[-2:]
    fits = mask.ndim >= 4 and all(n in (1, full) for n, full in zip(found, sizes, strict=True))
    return fits and set(mask.shape[1:-2]) == {1}


def of_mask(mask: Any, band: Band, sizes: Sizes) -> Rows:
    """Guess the lengths from a few lines of the mask, and check them in one pass over the rest.

    What the top-left `band` hides does not count.
    """
    xp, (batch, q_length, kv_length) = namespace(mask), sizes
    mask = mask.reshape(len(mask), *mask.shape[-2:])
    shown = xp.broadcast_to(mask == 0, sizes)
    query, key = xp.arange(q_length, dtype=np.int32), xp.arange(kv_length, dtype=np.int32)

    def end(line: Array) -> Array:
        return xp.where(line, columns(line) + 1, 0).max(axis=1)

    queries = end(shown[:, :, 0] | shown[:, query, xp.minimum(query, kv_length - 1)])
    keys = end(shown[xp.arange(batch), xp.maximum(queries - 1, 0)])
    real = (query[:, None] < queries[:, None, None]) & (key < keys[:, None, None])
    differs = (shown != real) & band.holds(key - query[:, None])
    return Rows(queries, keys, differs.any(axis=(1, 2)))
