"""Deciding which mesh axes each labelled array axis is sharded over.

Nothing here reads a mesh from the context or from an operand's type. The compiler says which
device holds which part of the first operand, and a mesh that says the same is derived from that.
"""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BATCH, RANKS, HEADS, KV_HEADS, UNSHARDED = "batch", "ranks", "heads", "kv_heads", "_"


class Placement(NamedTuple):
    mesh: Mesh
    mesh_axes: dict[str, tuple[str, ...]]
    """For each label, the mesh axes that it is sharded over, major first."""

    def over(self, label: str) -> tuple[str, ...]:
        return self.mesh_axes.get(label, ())

    def shards(self, label: str) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.over(label))

    def sharding(self, labels: str) -> NamedSharding:
        spec = (self.over(label) or None for label in labels.split())
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def missing_from(self, labels: str) -> tuple[str, ...]:
        """The mesh axes that split the work, but not an array with these labels."""
        own = {axis for label in labels.split() for axis in self.over(label)}
        return tuple(sorted({axis for axes in self.mesh_axes.values() for axis in axes} - own))


def sizes_by_label(shapes: Sequence[Any], labels: Sequence[str]) -> dict[str, int]:
    return {
        label: size
        for array, words in zip(shapes, labels, strict=True)
        for label, size in zip(words.split(), array.shape, strict=True)
    }


def place(operands: Sequence[Any], labels: Sequence[str]) -> Placement:
    """Follow the first operand's sharding, as far as it divides the axes evenly."""
    leader, words = operands[0], labels[0].split()
    if leader.sharding is None:  # GSPMD asks before it knows, and asks again once it does.
        return Placement(Mesh(np.array(jax.devices()[:1]), ("devices",)), {})
    mesh, cuts = mesh_from_sharding(leader.sharding, len(words))
    sizes = sizes_by_label(operands, labels)

    def dividing(label: str, axes: tuple[str, ...]) -> tuple[str, ...]:
        while sizes[label] % math.prod(mesh.shape[axis] for axis in axes):
            axes = axes[:-1]
        return axes

    pairs = zip(words, cuts, strict=True)
    mesh_axes = {label: dividing(label, axes) for label, axes in pairs if label != UNSHARDED}
    placement = Placement(mesh, mesh_axes)
    if sizes.get(RANKS, 1) == 1:
        for label, axes in zip(words, cuts, strict=True):
            for axis in axes * (label == UNSHARDED):
                _move_to_heads_or_batch(placement, axis, sizes)
    if ranks := placement.over(RANKS):
        # A device holds either one rank or all of them. Collectives number the devices in the
        # mesh's order, so the ranks must lie in that order too.
        in_order = ranks == tuple(axis for axis in mesh.axis_names if axis in ranks)
        if not in_order or placement.shards(RANKS) < sizes[RANKS]:
            mesh_axes[RANKS] = ()
    if KV_HEADS in sizes:
        mesh_axes[KV_HEADS] = dividing(KV_HEADS, mesh_axes[HEADS])
        # Query heads can be cut finer than key heads only once a shard has a single key head.
        if placement.shards(KV_HEADS) < sizes[KV_HEADS]:
            mesh_axes[HEADS] = mesh_axes[KV_HEADS]
    return placement


def _move_to_heads_or_batch(placement: Placement, axis: str, sizes: dict[str, int]) -> None:
    """A mesh axis that shards the tokens shares out other work, as attention needs whole rows."""
    size = placement.mesh.shape[axis]
    heads = placement.shards(HEADS) * size
    keys = sizes.get(KV_HEADS, heads)
    if sizes[HEADS] % heads == 0 and (keys % heads == 0 or placement.shards(HEADS) % keys == 0):
        placement.mesh_axes[HEADS] += (axis,)
    elif sizes[BATCH] % (placement.shards(BATCH) * size) == 0:
        placement.mesh_axes[BATCH] += (axis,)
    else:
        say_that_rows_are_gathered()


@functools.cache
def say_that_rows_are_gathered() -> None:
    logging.getLogger("te_compat").warning(
        "The query is sharded within its rows, so several devices gather and compute the same "
        "rows. To share the tokens out, pass context_parallel=ContextParallel(axis, size, "
        "load_balanced=False)."
    )


def mesh_from_sharding(sharding: Any, rank: int) -> tuple[Mesh, list[tuple[str, ...]]]:
    """A mesh whose axes have prime sizes, and for each array axis the mesh axes that shard it.

    The devices keep the compiler's order. If no mesh in that order can express `sharding`, the
    array counts as replicated.
    """
    count = len(sharding.device_set)
    parts = sharding.devices_indices_map((count,) * rank)
    devices = np.array(list(parts))
    starts = np.array([[cut.start or 0 for cut in part] for part in parts.values()])

    sizes: list[int] = []
    steps = []  # How far one step along each mesh axis moves in the array, minor axis first.
    while len(starts) > 1:
        step = starts[1] - starts[0]
        size = next((n for n in _prime_factors(len(starts)) if _repeats(starts, step, n)), None)
        if size is None or step.min() < 0 or np.count_nonzero(step) > 1:
            return Mesh(devices, ("devices",)), [()] * rank
        sizes.append(size)
        steps.append(step)
        starts = starts[::size]

    names = [f"axis{at}" for at in range(len(sizes))]
    by_step = sorted(zip(steps, names, strict=True), key=lambda item: -item[0].max())
    cuts = [tuple(name for step, name in by_step if step[axis]) for axis in range(rank)]
    return Mesh(devices.reshape(sizes[::-1]), tuple(names[::-1])), cuts


def _repeats(starts: np.ndarray, step: np.ndarray, size: int) -> bool:
    """Whether every group of `size` neighbouring devices advances by `step`."""
    return bool((np.diff(starts.reshape(-1, size, len(step)), axis=1) == step).all())


def _prime_factors(number: int) -> list[int]:
    divisors = [n for n in range(2, number + 1) if number % n == 0]
    return [n for n in divisors if all(n % smaller for smaller in divisors if smaller < n)]
