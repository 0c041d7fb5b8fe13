"""Concrete ids with padding inside a document, as whole documents and a mask."""

import jax.numpy as jnp
import numpy as np

from te_compat._src.call import Operands
from te_compat._src.segments import holes
from te_compat._src.segments.arrays import last_before, materialized, on_host, take
from te_compat._src.segments.ids import classify
from te_compat._src.segments.orders import Order
from te_compat._src.segments.sources import Segments, Source


def fill_holes(
    source: Source | None, operands: Operands, order: Order | None
) -> tuple[Source | None, Operands]:
    """The tokens of a hole get their document's id. They see no key, and no query sees them."""
    if not isinstance(source, Segments) or source.positions is not None:
        return source, operands
    if not on_host(*source.sides):
        return source, operands
    sides = classify(source.sides, source.pad_id)
    gaps = [holes.find(side) for side in sides]
    # A row with another fault stays as it is, so that the error names that fault.
    if not any(map(np.any, gaps)) or any(x.rows.any() for side in sides for x in side.faults):
        return source, operands
    filled = tuple(
        np.where(gap, take(given, last_before(side.real)), given)
        for given, side, gap in zip(source.sides, sides, gaps, strict=True)
    )
    gaps = order.reorder_sides(gaps) if order else gaps
    # Without the barrier, XLA would fold the whole mask into a constant.
    queries, keys = (materialized(jnp.asarray(~gap)) for gap in (gaps[0], gaps[-1]))
    mask = queries[:, None, :, None] & keys[:, None, None]
    mask = mask if operands.mask is None else mask & operands.mask
    return source._replace(sides=filled), operands._replace(mask=mask)
