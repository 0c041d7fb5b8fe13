"""Running a function on each device's shard of its operands, under any sharding.

Arrays come as pytrees. Each has a string of labels, one for each axis, such as
``"batch _ heads _"``. Axes with one label are sharded alike, as the first array has them, and an
axis labelled ``_`` is never sharded.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning

from te_compat._src.jax_ext import meshes
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.jax_ext.isolation import isolated
from te_compat._src.jax_ext.placement import (
    HEADS,
    KV_HEADS,
    RANKS,
    UNSHARDED,
    place,
    sizes_by_label,
)

In = TypeVar("In")
Out = TypeVar("Out")
MeshAxes = tuple[str, ...]


@dataclass(frozen=True)
class OnShard(Generic[In, Out]):
    function: Callable[[In, MeshAxes], Out]
    """Takes a shard's arrays, and the mesh axes along which context parallelism's ranks lie."""
    in_labels: Any
    """A pytree like the function's argument, with a string of labels for each array."""
    out_labels: Any


def labelled(kind: Callable[..., Any], **labels: Any) -> Any:
    """A named tuple of this `kind` that holds labels in place of arrays."""
    return kind(**labels)


def labels_of(arrays: Any, labels: Any) -> list[str]:
    """The labels of each leaf of `arrays`. Those of an array that is None are left out."""

    def present(array: Any, words: Any) -> Any:
        return None if array is None else words

    return jax.tree.leaves(jax.tree.map(present, arrays, labels, is_leaf=lambda x: x is None))


def partitioned(on_shard: OnShard[In, Out], arrays: In) -> Out:
    """Run the function shard by shard. A result that lacks a sharded axis is summed over it."""
    # The operands go in flat, because older JAX flattens anything else on the way.
    operands, structure = jax.tree.flatten(arrays)
    in_labels = labels_of(arrays, on_shard.in_labels)
    sizes = sizes_by_label(operands, in_labels)
    out_labels: list[str] = []  # Known once `whole` has been traced.
    out_structure: list[Any] = []

    def whole(*values: jax.Array) -> list[jax.Array]:
        results = on_shard.function(jax.tree.unflatten(structure, values), ())
        out_labels[:] = labels_of(results, on_shard.out_labels)
        out_structure[:] = [jax.tree.structure(results)]
        return jax.tree.leaves(results)

    def infer(_mesh: Any, shapes: Any, _results: Any) -> Any:
        return list(map(place(shapes, in_labels).sharding, out_labels))

    def partition(_mesh: Any, shapes: Any, _results: Any) -> Any:
        placement = place(shapes, in_labels)

        def shard(values: Sequence[jax.Array]) -> list[jax.Array]:
            parts = on_shard.function(jax.tree.unflatten(structure, values), placement.over(RANKS))
            pairs = zip(jax.tree.leaves(parts), out_labels, strict=True)
            return [_sum(part, placement.missing_from(labels)) for part, labels in pairs]

        def lowered(*values: jax.Array) -> list[jax.Array]:
            return isolated(_on_one_device, shard, values)

        outputs = list(map(placement.sharding, out_labels))
        return placement.mesh, lowered, outputs, tuple(map(placement.sharding, in_labels))

    call: Any = custom_partitioning(whole)
    shardy = {}
    if "sharding_rule" in inspect.signature(call.def_partition).parameters:
        shardy["sharding_rule"] = lambda *_: _shardy_rule(in_labels, out_labels, sizes)
    call.def_partition(
        partition=partition, infer_sharding_from_operands=infer, decode_shardings=False, **shardy
    )
    results = call(*operands)
    return out_structure[0].unflatten(results)


@contextlib.contextmanager
def _on_one_device() -> Iterator[None]:
    """The compiler asks for a shard's program inside the caller's context. Under an explicit mesh
    JAX would put sharding annotations into a sum's reducer, on which XLA aborts."""
    with meshes.no_abstract_mesh(), standard_flags():
        yield


def _sum(part: jax.Array, over: MeshAxes) -> jax.Array:
    return jax.lax.psum(part.astype(np.float32), over).astype(part.dtype) if over else part


def _shardy_rule(in_labels: Sequence[str], out_labels: Sequence[str], sizes: dict[str, int]) -> str:
    """Tie equal labels together, so that shardings propagate through the call both ways."""
    same = {KV_HEADS: HEADS} if sizes.get(KV_HEADS) == sizes.get(HEADS) else {}
    terms = [
        " ".join(
            f"free{array}_{axis}" if label == UNSHARDED else same.get(label, label)
            for axis, label in enumerate(labels.split())
        )
        for array, labels in enumerate([*in_labels, *out_labels])
    ]
    return f"{', '.join(terms[: len(in_labels)])} -> {', '.join(terms[len(in_labels) :])}"
