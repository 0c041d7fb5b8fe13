"""The arguments that say where documents end: lengths, and concrete ids with holes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from te_compat._src.context_parallel.orders import Order
from te_compat._src.segments import holes
from te_compat._src.segments.arrays import (
    Array,
    as_array,
    last_before,
    materialized,
    namespace,
    on_host,
    take,
)
from te_compat._src.segments.ids import classify
from te_compat._src.segments.lengths import as_int32
from te_compat._src.segments.sources import Segments, Source
from te_compat._src.segments.spans import RowLengths, Sizes
from te_compat.errors import ArgumentError


def read_row_lengths(query: Any, key: Any, sizes: Sizes) -> RowLengths:
    """As in ``jax.nn``, a length past the row's end keeps the whole row."""

    def read(name: str, value: Any, length: int) -> Array | None:
        if value is None:
            return None
        array = as_int32(name, as_array(name, value))
        if array.shape != (sizes.batch,):
            raise ArgumentError(
                f"{name} must hold one length a row, shape ({sizes.batch},), not {array.shape}. "
                "For several documents in a row, pass to_segment_ids(lengths=...) as segments."
            )
        return namespace(array).clip(array, 0, length)

    queries = read("query_seq_lengths", query, sizes.q_length)
    if key is query and sizes.q_length == sizes.kv_length:
        return RowLengths(queries, queries)
    return RowLengths(queries, read("key_value_seq_lengths", key, sizes.kv_length))


class Filled(NamedTuple):
    source: Source | None
    dense: jax.Array | None


def fill_holes(source: Source | None, dense: jax.Array | None, order: Order | None) -> Filled:
    """Padding inside a document gets the document's id, and the dense mask hides it."""
    if not isinstance(source, Segments) or source.positions is not None:
        return Filled(source, dense)
    if not on_host(*source.sides):
        return Filled(source, dense)
    sides = classify(source.sides, source.pad_id)
    gaps = [holes.find(side) for side in sides]
    # A row with another fault stays as it is, so that the error names that fault.
    if not any(map(np.any, gaps)) or any(x.rows.any() for side in sides for x in side.faults):
        return Filled(source, dense)
    filled = tuple(
        np.where(gap, take(given, last_before(side.real)), given)
        for given, side, gap in zip(source.sides, sides, gaps, strict=True)
    )
    gaps = order.reorder_sides(gaps) if order else gaps
    # Without the barrier, XLA would fold the whole mask into a constant.
    queries, keys = (materialized(jnp.asarray(~gap)) for gap in (gaps[0], gaps[-1]))
    real = queries[:, None, :, None] & keys[:, None, None]
    return Filled(source._replace(sides=filled), real if dense is None else real & dense)
