"""``SequenceDescriptor``: one factory for ids on every release, and the class itself for 1.x."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from te_compat._src.patch.helpers import run_starts
from te_compat._src.segments.sources import DESCRIPTOR_FIELDS
from te_compat.errors import ArgumentError


def from_segment_ids_and_pos(
    cls: Any,
    segment_ids: Any,
    segment_pos: Any = None,
    is_thd: Any = False,
    is_segment_ids_reordered: Any = False,
) -> Any:
    """The ids are kept as they are: only a call knows its limit, its layout and its ranks."""
    ids = _pair("segment_ids", segment_ids)
    if segment_pos is not None:
        return cls(segment_ids=ids, segment_pos=_pair("segment_pos", segment_pos))
    if is_segment_ids_reordered:
        raise ArgumentError(
            "The positions of reordered ids cannot be worked out here. Count them along each "
            "document first, reorder them like the ids, and pass them as segment_pos."
        )

    def positions(side: Any) -> jax.Array:
        column = jnp.arange(side.shape[-1], dtype=jnp.int32)
        column = jnp.broadcast_to(column, side.shape)
        return jnp.where(side > 0, column - run_starts(side), 0) if is_thd else column

    return cls(segment_ids=ids, segment_pos=(positions(ids[0]), positions(ids[1])))


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    pair = value if isinstance(value, tuple) else (value, value)
    if len(pair) != 2 or not all(hasattr(side, "shape") for side in pair):
        raise ArgumentError(f"{name} must be an array or a (q, kv) tuple of two, not {value!r}.")
    return pair


@jax.tree_util.register_pytree_node_class
@dataclass(eq=False)
class SequenceDescriptor:
    """Each field is a (q, kv) pair, of empty arrays where it is not in use."""

    seqlens: Any = None
    seq_offsets: Any = None
    segment_ids: Any = None
    segment_pos: Any = None

    def __post_init__(self) -> None:
        for name in DESCRIPTOR_FIELDS:
            if getattr(self, name) is None:
                setattr(self, name, (jnp.zeros(0), jnp.zeros(0)))

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return tuple(getattr(self, name) for name in DESCRIPTOR_FIELDS), None

    @classmethod
    def tree_unflatten(cls, aux_data: None, children: Any) -> "SequenceDescriptor":
        return cls(*children)

    @classmethod
    def from_seqlens(cls, seqlens: Any) -> "SequenceDescriptor":
        return cls(_pair("seqlens", seqlens))

    @classmethod
    def from_seqlens_and_offsets(cls, seqlens: Any, seq_offsets: Any) -> "SequenceDescriptor":
        return cls(_pair("seqlens", seqlens), _pair("seq_offsets", seq_offsets))

    from_segment_ids_and_pos = classmethod(from_segment_ids_and_pos)
