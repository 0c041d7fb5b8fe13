"""A descriptor under a ``bshd`` layout, of which TransformerEngine reads only one length a row."""

from typing import Any, NamedTuple

import numpy as np

from te_compat._src.context_parallel.orders import Order
from te_compat._src.segments.arrays import Array, namespace
from te_compat._src.segments.lengths import Lengths
from te_compat._src.segments.sources import Source


class Rows(NamedTuple):
    """Each is ``[batch]``."""

    q_length: Array
    kv_length: Array
    irregular: Array
    """The row is not one document with right padding, so the two lengths do not describe it."""


def rows(source: Source, order: Order | None) -> Rows:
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
