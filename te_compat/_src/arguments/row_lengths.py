"""Checking ``query_seq_lengths`` and ``key_value_seq_lengths``."""

from typing import Any

from te_compat._src.segments.arrays import Array, as_array, namespace
from te_compat._src.segments.lengths import as_int32
from te_compat._src.segments.spans import RowLengths
from te_compat.errors import ArgumentError


def read_row_lengths(query: Any, key: Any, batch: int, q_length: int, kv_length: int) -> RowLengths:
    """As in ``jax.nn``, a length past the row's end keeps the whole row."""

    def read(name: str, value: Any, length: int) -> Array | None:
        if value is None:
            return None
        array = as_int32(name, as_array(name, value))
        if array.shape != (batch,):
            raise ArgumentError(
                f"{name} must hold one length a row, shape ({batch},), not {array.shape}. For "
                "several documents in a row, pass to_segment_ids(lengths=...) as segments."
            )
        return namespace(array).clip(array, 0, length)

    queries = read("query_seq_lengths", query, q_length)
    if key is query and q_length == kv_length:
        return RowLengths(queries, queries)
    return RowLengths(queries, read("key_value_seq_lengths", key, kv_length))
