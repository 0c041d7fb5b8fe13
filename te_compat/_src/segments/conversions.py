"""`to_segment_ids`: ids from the other ways in which data loaders describe packing."""

import sys
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from te_compat._src import scalars
from te_compat._src.segments.arrays import (
    Array,
    as_array,
    columns,
    cummax,
    cumsum,
    last_before,
    namespace,
    on_host,
    previous,
    put,
    take,
)
from te_compat._src.segments.bad_rows import RowFault, find_bad_rows
from te_compat._src.segments.lengths import as_int32
from te_compat.errors import ArgumentError

if TYPE_CHECKING:
    import jax


@overload
def to_segment_ids(
    *,
    positions: "jax.Array | None" = None,
    lengths: "jax.Array | None" = None,
    cu_seqlens: "jax.Array | None" = None,
    length: int | None = None,
) -> "jax.Array": ...
@overload
def to_segment_ids(
    *,
    positions: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    length: int | None = None,
) -> NDArray[np.int32]: ...
def to_segment_ids(
    *,
    positions: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    length: int | None = None,
) -> Array:
    """Segment ids from exactly one of `positions`, `lengths` and `cu_seqlens`.

    With ``length=6``, the positions ``0 1 2 0 1 -1``, the lengths ``3 2 0`` and the cu_seqlens
    ``0 3 5`` all give ``1 1 1 2 2 0``. If the result has left padding and several documents, pass
    it on with ``pad_id=0``.

    Args:
        positions: ``[batch, length]``. They go up by one along a document, and return to the row's
            lowest position where the next starts. A row's first document may start anywhere.
            Negative positions are padding; padding at position 0 becomes documents of one token.
        lengths: ``[batch, documents]``. A length of 0 or less is an unused slot.
        cu_seqlens: ``[documents + 1]`` for one row, or ``[batch, documents + 1]``: 0, and then
            where each document ends. Fill a row up with its last value, 0 or -1.
        length: The length of a row. Needed with `lengths` and `cu_seqlens`.

    Returns:
        ``int32[batch, length]``, a JAX array if the input is one. Ids count from 1, and 0 is
        padding. An unused slot keeps its number, so two sides with the same slots match. A traced
        row that does not fit becomes a bad row, for which `fused_attention` gives NaN.

    Raises:
        SegmentError: The input is concrete, and a row does not follow these rules or does not fit.
        ArgumentError: An argument has the wrong type, shape or value.
    """
    given = {"positions": positions, "lengths": lengths, "cu_seqlens": cu_seqlens}
    names = [name for name, value in given.items() if value is not None]
    if len(names) != 1:
        raise ArgumentError(
            f"Pass exactly one of positions, lengths and cu_seqlens, not {names or 'none'}."
        )
    name, value = names[0], given[names[0]]
    length = None if length is None else scalars.integer("length", length, least=1)
    jax = sys.modules.get("jax")
    if jax is None or not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return _convert(name, value, length)
    from te_compat._src.jax_ext import flags, meshes
    from te_compat._src.segments import debugging

    def convert(value: Any) -> Any:
        return jax.numpy.asarray(_convert(name, value, length))

    with flags.standard_flags():
        rank = len(getattr(value, "shape", ()))
        if rank == 2:
            debugging.report_bad_rows(lambda rows: _convert(name, rows, length), value)
        like = meshes.Axes(value, slice(rank if name == "positions" else rank - 1))
        return meshes.with_auto_axes(convert, value, like=like)


def _convert(name: str, value: Any, length: int | None) -> Array:
    array = as_int32(name, as_array(name, value))
    if name == "cu_seqlens" and array.ndim == 1:
        array = array[None]
    if name == "positions" and array.ndim == 3:
        raise ArgumentError(
            f"positions must be [batch, length], not {array.shape}. Positions with several axes, "
            "as in M-RoPE, repeat and jump inside an image, so no axis shows the documents. Pass "
            "each token's index in its document, or the documents' lengths."
        )
    if array.ndim != 2 or not len(array) or array.shape[1] < 1 + (name == "cu_seqlens"):
        raise ArgumentError(
            f"{name} must have one row for each row of the batch, and none empty, not the shape "
            f"{array.shape}. Give a single row as {name}[None]."
            + " For one document in each row, write lengths[:, None]."
            * (name == "lengths")
        )
    if name == "positions":
        if length not in (None, array.shape[1]):
            raise ArgumentError(
                f"length is {length}, but positions has {array.shape[1]} columns. Leave length out."
            )
        return _from_positions(array)
    if length is None:
        raise ArgumentError(f"{name} does not show how long a row is. Pass that as length.")
    return (_from_lengths if name == "lengths" else _from_offsets)(array, length)


def _from_positions(positions: Array) -> Array:
    xp, real = namespace(positions), positions >= 0
    before = last_before(real)
    step = positions - take(positions, before)
    lowest = xp.where(real, positions, np.iinfo(np.int32).max).min(axis=1, keepdims=True)
    # Loaders fill padding with 0 or 1. Any other position that repeats is that of an image.
    restarts = (positions == lowest) & ((step != 0) | (lowest <= 1))
    opens = real & ((before < 0) | restarts)
    # Padding inside a document may be counted or not.
    odd = real & ~opens & (step != 1) & (step != columns(positions) - before)

    def cause(row: int) -> str:
        at = odd[row].argmax()
        return (
            f"the position {positions[row, at]} follows {positions[row, before[row, at]]} at token "
            f"{at}, so it may start a document, go on with one, or be padding"
        )

    way_out = (
        "Make the positions of padding negative, and count every document from the same number. "
        "If positions jump or repeat inside a document, as in M-RoPE, pass lengths instead."
    )
    bad = find_bad_rows([RowFault(odd.any(axis=1), cause, way_out)])
    return _spoiled(xp.where(real, cumsum(opens), 0), bad)


def _from_lengths(lengths: Array, length: int) -> Array:
    # Clipped, and cummax, so that no sum can overflow its way back into the row.
    ends = cummax(cumsum(namespace(lengths).clip(lengths, 0, length + 1)))
    return _from_extents(previous(ends), ends, length, [])


def _from_offsets(offsets: Array, length: int) -> Array:
    highest = cummax(offsets)
    # Filling is 0 or less, and only more of it may follow.
    is_filling = cummax(offsets[:, ::-1])[:, ::-1] <= 0
    backwards = RowFault(
        ((offsets < highest) & ~is_filling).any(axis=1) | (offsets[:, 0] < 0),
        lambda _: "its cu_seqlens are negative or decrease",
        "Give the running sum of the lengths, starting with 0; or pass the lengths as lengths.",
    )
    late = RowFault(
        offsets[:, 0] > 0,
        lambda row: (
            f"its cu_seqlens start with {offsets[row, 0]}, so the tokens before that may be a "
            "document or padding"
        ),
        "Put a 0 in front for a document. For left padding, pass positions with -1 there.",
    )
    return _from_extents(highest[:, :-1], highest[:, 1:], length, [backwards, late])


def _from_extents(starts: Array, ends: Array, length: int, faults: list[RowFault]) -> Array:
    xp = namespace(starts, ends)
    too_long = RowFault(
        ends[:, -1] > length,
        lambda _: f"its documents take more than the {length} tokens of a row",
        "Pass the rows' true length, and count each row's tokens from its own start.",
    )
    bad = find_bad_rows([*faults, too_long])
    ids = cummax(put(length, starts, columns(starts) + 1, where=(ends > starts) & ~bad[:, None]))
    return _spoiled(xp.where(columns(ids) < ends[:, -1:], ids, 0), bad)


def _spoiled(ids: Array, bad: Array) -> Array:
    """A row of zeros with a -1 inside is bad to whatever reads ids, with any limit or pad_id."""
    if on_host(bad):
        return ids
    return namespace(ids, bad).where(bad[:, None], -(columns(ids) == 1).astype(np.int32), ids)
