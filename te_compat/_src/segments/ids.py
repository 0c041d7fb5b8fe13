"""Reading segment ids: which arrays are accepted, and which tokens are padding."""

from typing import Any, NamedTuple

import numpy as np

from te_compat._src.segments.arrays import Array, as_array, namespace, on_host
from te_compat._src.segments.bad_rows import RowFault
from te_compat.errors import ArgumentError, ArgumentTypeError

QUERY_SIDE, KEY_SIDE = " on the query side", " on the key side"

_LARGEST_EXACT_FLOAT32 = 2**24
_INT32 = np.iinfo(np.int32)


class Ids(NamedTuple):
    """The ids of one side of the attention."""

    values: Array
    real: Array
    """False at padding."""
    faults: list[RowFault]
    side: str
    """Names the side in messages; empty for self-attention."""
    doubts_zero: bool
    """Nobody said that 0 is padding, so it may be the id of a document."""


def read_rows(name: str, value: Any) -> Array:
    """`value` as a ``[batch, length]`` array in a dtype that can hold ids."""
    array = as_array(name, value)
    if array.dtype.kind not in "biu" and array.dtype not in (np.float32, np.float64):
        is_array = hasattr(value, "dtype") or isinstance(value, list)
        found = f"dtype {array.dtype}" if is_array else type(value).__name__
        raise ArgumentTypeError(
            f"{name} must be an array of integers, bools or float32 whole numbers, not {found}. "
            "Make it int32 where it is created: a narrow float merges neighbouring values."
        )
    if array.ndim != 2 or 0 in array.shape:
        raise ArgumentError(
            f"{name} must have shape [batch, length] with no empty axis, not {array.shape}. "
            "Give a single row as ids[None], and cross-attention as a tuple (q_ids, kv_ids)."
        )
    return array


def read_sides(name: str, value: Any) -> tuple[Array, ...]:
    """One array for self-attention, or the two of a ``(q, kv)`` tuple."""
    if not isinstance(value, tuple):
        return (read_rows(name, value),)
    if len(value) != 2:
        raise ArgumentError(
            f"A tuple as {name} means cross-attention and needs 2 items, (q, kv), not "
            f"{len(value)}. Give rows as a list or an array."
        )
    q, kv = (read_rows(f"{name}[{index}]", side) for index, side in enumerate(value))
    if len(q) != len(kv):
        raise ArgumentError(
            f"The two sides of {name} must have the same batch, not {len(q)} and {len(kv)} rows."
        )
    return q, kv


def classify(sides: tuple[Array, ...], pad_id: int | None, *, for_jit: bool = False) -> list[Ids]:
    """Find the padding of each side. With `for_jit`, ids that JAX would truncate are a fault."""
    for_jit = for_jit or not on_host(*sides)
    names = [""] if len(sides) == 1 else [QUERY_SIDE, KEY_SIDE]
    return [
        _classify(values, pad_id, name, for_jit) for values, name in zip(sides, names, strict=True)
    ]


def _classify(values: Array, given_pad_id: int | None, side: str, for_jit: bool) -> Ids:
    xp, pad_id = namespace(values), given_pad_id or 0
    doubts_zero = given_pad_id is None and values.dtype.kind != "b"
    faults = []
    if values.dtype.kind == "b":
        values = values.astype(np.int32)
    elif values.dtype.kind == "f":
        whole = (xp.abs(values) <= _LARGEST_EXACT_FLOAT32) & (values == xp.floor(values))
        faults.append(
            _odd_values(
                values,
                ~whole,
                f"is not a whole number that float32 holds exactly{side}",
                "Create the ids as int32.",
            )
        )
        values = xp.where(whole, values, _INT32.max // 2).astype(np.int32)
    elif for_jit and on_host(values) and not np.can_cast(values.dtype, np.int32):
        faults.append(
            _odd_values(
                values,
                values.astype(np.int32) != values,
                f"is outside int32{side}, and JAX truncates such ids at a jit boundary",
                "Number the documents of each row 1, 2, 3 and so on.",
            )
        )

    padding = negative = values < 0
    # A pad_id that the dtype cannot hold matches nothing; JAX would wrap it around.
    if 0 <= pad_id <= np.iinfo(values.dtype).max:
        padding = negative | (values == values.dtype.type(pad_id))
    ambiguous = negative.any(axis=1) & (values == 0).any(axis=1) & (pad_id == 0)
    faults.append(
        RowFault(
            ambiguous,
            lambda _: f"both 0 and negative ids{side}, so 0 may be padding or a document",
            "Pass pad_id=-1 if documents are numbered from 0; else pad with one value.",
        )
    )
    return Ids(values, ~padding, faults, side, doubts_zero)


def _odd_values(values: Array, odd: Array, cause: str, suggestion: str) -> RowFault:
    return RowFault(
        odd.any(axis=1), lambda row: f"id {values[row][odd[row]][0]} {cause}", suggestion
    )


def sort_keys(*sides: Ids) -> list[Array]:
    """The ids of all sides in one dtype that keeps real ids distinct and in order."""
    arrays = [side.values for side in sides]
    wide = on_host(*arrays) or any(a.dtype.itemsize == 8 and not on_host(a) for a in arrays)
    return [array.astype(np.uint64 if wide else np.uint32) for array in arrays]
