"""`segment_descriptor`: ids that TransformerEngine's own layers read right."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from te_compat._src import scalars
from te_compat._src.context_parallel.settings import (
    ContextParallel,
    order_of,
    read_context_parallel,
)
from te_compat._src.jax_ext import meshes
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.jax_ext.run_time_errors import raise_if
from te_compat._src.segments import debugging, tags
from te_compat._src.segments.arrays import Array, is_traced
from te_compat._src.segments.ids import read_sides
from te_compat._src.segments.numbering import Numbering, renumber
from te_compat._src.segments.types import IdsLike
from te_compat._src.te import bindings
from te_compat.errors import ArgumentError

_Pair = tuple[jax.Array, jax.Array]


class _Descriptor(NamedTuple):
    """Stands in for TransformerEngine's ``SequenceDescriptor`` where there is none."""

    seqlens: _Pair
    seq_offsets: _Pair
    segment_ids: _Pair
    segment_pos: _Pair


@standard_flags()
def segment_descriptor(
    segment_ids: IdsLike,
    segment_pos: IdsLike | None = None,
    *,
    max_segments_per_seq: int | None = None,
    pad_id: int | None = None,
    layout: Literal["thd", "bshd"] = "thd",
    context_parallel: ContextParallel | None = None,
) -> Any:  # Only this fits where TE's own annotations ask for its class.
    """``SequenceDescriptor.from_segment_ids_and_pos`` with one signature on every release.

    Documents are renumbered 1, 2, 3 along each row with 0 at padding, the only numbering that
    TransformerEngine (TE) reads right, and positions are always passed.

    This repairs the call and the ids, and no more. TE's object carries no limit and no layout, so
    give TE's layer matching ones, and ids sharded like the query. TE's own faults remain, such as
    those of its cross-attention by ids and of its ring attention. A traced bad row raises at run
    time in TE's own layers, and gives NaN in te_compat's.

    Args:
        segment_ids: ``[batch, length]`` ids, in which a document is a run of equal ids, or a
            ``(q_ids, kv_ids)`` tuple for cross-attention, matched by id.
        segment_pos: Each token's position, shaped like the ids; by default counted from 0 in each
            document. Positions never split a document. If they show that a row was reordered for
            context parallelism, equal ids stay one document and keep their order.
        max_segments_per_seq: The limit that TE's layer is given; a row with more is bad.
        pad_id: As for `fused_attention`.
        layout: ``"thd"`` for packed rows; ``"bshd"`` for one right-padded document a row.
        context_parallel: The result is in its order. Without positions the ids come in their
            original order; with positions, both come already reordered.

    Returns:
        TE's ``SequenceDescriptor``. Where none can be imported (TE 1.x, no TE or a broken one), a
        pytree with the same fields. `fused_attention` takes either.

    Raises:
        SegmentError: The ids are concrete and a row is bad.
        ArgumentError: An argument has the wrong type, shape or value.
    """
    limit = scalars.segment_limit(max_segments_per_seq)
    pad_id = scalars.pad_id(pad_id)
    packed = scalars.choice("layout", layout, "thd", "bshd") == "thd"
    parallel = read_context_parallel(context_parallel)
    if parallel and parallel.load_balanced and parallel.layout != layout:
        raise ArgumentError(
            f"layout is {layout!r}, but context_parallel has the order of {parallel.layout!r}, "
            "which TransformerEngine would misread. Give both one layout; or pass plain ids to "
            "fused_attention, which takes either order."
        )
    order = order_of(parallel) if parallel else None
    sides = read_sides("segment_ids", segment_ids)
    given = None if segment_pos is None else _read_positions(segment_pos, sides)

    def renumbered(arguments: Any) -> Numbering:
        sides, given = arguments
        if order and given:
            sides, given = tuple(order.restore_sides(sides)), tuple(order.restore_sides(given))
        found = renumber(
            sides, given, pad_id=pad_id, limit=limit, unpacked=not packed, is_restored=bool(order)
        )
        if order is None:
            return found
        ids, positions = order.reorder_sides(found.ids), order.reorder_sides(found.positions)
        return found._replace(ids=ids, positions=positions)

    debugging.report_bad_rows(renumbered, (sides, given))
    like = Numbering._make([list(sides), list(sides), meshes.Axes(sides[0], slice(1))])
    found = meshes.with_auto_axes(renumbered, (sides, given), like=like)
    ids_pair, positions_pair = _pair(found.ids, segment_ids), _pair(found.positions, segment_ids)
    tag = (jnp.zeros(0, tags.LAYOUT_DTYPES[layout]),) * 2
    if not bindings.has_descriptor():
        return _Descriptor(tag, (jnp.zeros(0), jnp.zeros(0)), ids_pair, positions_pair)
    if is_traced(found.bad_rows):
        # TransformerEngine takes the keys' positions and we do not, so only its programs check.
        checked = _checked(positions_pair[1], found.bad_rows, renumbered, (sides, given))
        positions_pair = positions_pair[0], checked
    return bindings.descriptor_from_ids(ids_pair, positions_pair, tag, packed=packed)


def _checked(
    array: jax.Array, bad: jax.Array, read: Callable[[Any], Any], arguments: Any
) -> jax.Array:
    """The same array. A program that uses it raises what ``read(arguments)`` does for a bad row."""
    leaves, structure = jax.tree.flatten(arguments)

    def complain(arrays: Sequence[Array]) -> None:
        read(jax.tree.unflatten(structure, arrays))

    def check(arrays: Any) -> jax.Array:
        array, bad, leaves = arrays
        return jnp.where(raise_if(bad, complain, leaves), 0, array)

    return meshes.with_auto_axes(check, (array, bad, leaves), like=array)


def _read_positions(segment_pos: Any, sides: tuple[Array, ...]) -> tuple[Array, ...]:
    given = read_sides("segment_pos", segment_pos)
    found, wanted = ([pair[0].shape, pair[-1].shape] for pair in (given, sides))
    if found != wanted:
        raise ArgumentError(
            f"segment_pos must have the shape of segment_ids: {wanted[0]} for queries and "
            f"{wanted[1]} for keys, not {found[0]} and {found[1]}."
        )
    if len(given) > len(sides):
        raise ArgumentError(
            "segment_pos is a (q, kv) tuple, but segment_ids is one array. Pass both as tuples "
            "for cross-attention, or both as arrays."
        )
    return (given[0], given[-1])[: len(sides)]


def _pair(sides: list[Array], originals: Any) -> _Pair:
    """JAX arrays for both sides. Ids that were renumbered on the host get their sharding back."""
    originals = originals if isinstance(originals, tuple) else (originals,)
    placed = [
        jax.device_put(side, original.sharding) if _is_sharded(original) else jnp.asarray(side)
        for side, original in zip(sides, originals, strict=True)
    ]
    return placed[0], placed[-1]


def _is_sharded(array: Any) -> bool:
    is_concrete = isinstance(array, jax.Array) and not is_traced(array)
    return is_concrete and len(array.sharding.device_set) > 1
