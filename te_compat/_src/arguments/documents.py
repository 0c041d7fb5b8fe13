"""The arguments that say where documents end: lengths, and concrete ids with holes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_compat._src.context_parallel.orders import Order
from te_compat._src.jax_ext import meshes
from te_compat._src.segments import holes
from te_compat._src.segments.arrays import (
    Array,
    as_array,
    columns,
    last_before,
    materialized,
    namespace,
    on_host,
    take,
)
from te_compat._src.segments.ids import classify
from te_compat._src.segments.lengths import as_int32
from te_compat._src.segments.sources import Segments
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


def find_holes(source: Segments) -> list[Array] | None:
    """For each side, the padding inside documents. None unless concrete ids have any."""
    if source.positions is not None or not on_host(*source.sides):
        return None
    sides = classify(source.sides, source.pad_id)
    found = [holes.find(side) for side in sides]
    # A row with another fault stays as it is, so that the error names that fault.
    has_fault = any(fault.rows.any() for side in sides for fault in side.faults)
    return found if any(map(np.any, found)) and not has_fault else None


def filled(values: Array, in_hole: Array) -> Array:
    """A hole gets the value of the token before it."""
    index = np.where(in_hole, last_before(~in_hole), columns(in_hole))
    return meshes.with_auto_axes(lambda values: take(values, index), values, like=values)


def hiding_holes(
    in_holes: list[Array], q_length: int, query_offset: Array | None, order: Order | None
) -> jax.Array:
    """The dense mask that hides them, as queries and as keys."""
    sides = [~in_holes[0], ~in_holes[-1]]
    if query_offset is not None:
        index = query_offset[:, None] + np.arange(q_length, dtype=np.int32)[None]
        sides[0] = meshes.with_auto_axes(partial(take, sides[1]), index, like=0)
    sides = order.reorder_sides(sides) if order else sides
    # Without the barrier, XLA would fold the whole mask into a constant.
    queries, keys = (materialized(jnp.asarray(side)) for side in sides)
    return queries[:, None, :, None] & keys[:, None, None]
