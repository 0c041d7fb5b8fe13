"""Running a function on each device's share of the batch and heads, as the query is sharded.

Nothing here reads a mesh from the context or from an operand. The compiler says which device
holds which part of the query, and a mesh that says the same is worked out from that.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from te_compat._src.jax_ext import versions as _jax
from te_compat._src.te import signatures
from te_compat._src.te.bindings import Arrays

BATCH, RANKS, HEADS, KV_HEADS = "batch", "ranks", "heads", "kv_heads"

Axes = dict[str, tuple[str | None, ...]]
"""For each array's name, what its axes are. An axis labelled None is never sharded."""
OnShard = Callable[[Arrays, tuple[str, ...]], Arrays]
"""Takes a shard's arrays, and the mesh axes that the ranks of context parallelism lie along."""


class _Placement(NamedTuple):
    mesh: Mesh
    split: dict[str, tuple[str, ...]]
    """The mesh axes that each label is sharded over, major first."""

    def shardings(self, axes: Axes, names: list[str]) -> dict[str, NamedSharding]:
        return {
            name: NamedSharding(
                self.mesh,
                PartitionSpec(*(self.split.get(label or "") or None for label in axes[name])),
            )
            for name in names
        }

    def summed_over(self, labels: tuple[str | None, ...]) -> tuple[str, ...]:
        """The mesh axes along which each device holds only a part of a result's sum."""
        own = {axis for label in labels for axis in self.split.get(label or "", ())}
        return tuple(sorted({axis for axes in self.split.values() for axis in axes} - own))


def partitioned(function: OnShard, axes: Axes, arrays: Arrays) -> Arrays:
    """`function`, shard by shard. A result that lacks a sharded axis is summed."""

    # The operands go in as positional arguments: older JAX flattens anything else on the way.
    names = sorted(arrays)
    shapes = {name: array.shape for name, array in arrays.items()}
    results: list[str] = []

    def named(values: Any) -> Any:
        return dict(zip(names, values, strict=True))

    def whole(*values: jax.Array) -> Arrays:
        parts = function(named(values), ())
        results[:] = sorted(parts)
        return parts

    def infer(_mesh: Any, operands: Any, _results: Any) -> Any:
        return _place(axes, named(operands)).shardings(axes, results)

    def partition(_mesh: Any, operands: Any, _results: Any) -> Any:
        placement = _place(axes, named(operands))

        def on_shard(*values: jax.Array) -> Arrays:
            with _jax.no_abstract_mesh():  # The compiler calls this inside the caller's context.
                parts = function(named(values), placement.split.get(RANKS, ()))
            return {name: _sum(x, placement.summed_over(axes[name])) for name, x in parts.items()}

        inputs = tuple(placement.shardings(axes, names).values())
        return placement.mesh, on_shard, placement.shardings(axes, results), inputs

    call: Any = custom_partitioning(whole)
    signatures.call(
        call.def_partition,
        partition=partition,
        infer_sharding_from_operands=infer,
        decode_shardings=False,
        sharding_rule=lambda *_: _shardy_rule(axes, shapes, results),
    )
    return dict(call(*(arrays[name] for name in names)))


def _sum(part: jax.Array, over: tuple[str, ...]) -> jax.Array:
    return jax.lax.psum(part.astype(np.float32), over).astype(part.dtype) if over else part


def _shardy_rule(axes: Axes, shapes: dict[str, tuple[int, ...]], results: list[str]) -> str:
    """Ties equal labels together, so that shardings propagate through the call both ways."""
    factors = {KV_HEADS: HEADS} if shapes["key"][-2] == shapes["query"][-2] else {}

    def term(name: str) -> str:
        return " ".join(
            factors.get(label, label) if label else f"{name}_{at}"
            for at, label in enumerate(axes[name])
        )

    return f"{', '.join(map(term, sorted(shapes)))} -> {', '.join(map(term, results))}"


def _place(axes: Axes, operands: Any) -> _Placement:
    query, labels = operands["query"], axes["query"]
    if query.sharding is None:  # GSPMD asks before it knows; it asks again once it does.
        return _Placement(Mesh(np.array(jax.devices()[:1]), ("devices",)), {})
    mesh, mesh_axes = _mesh_of(query.sharding, len(labels))

    def dividing(size: int, names: tuple[str, ...]) -> tuple[str, ...]:
        while size % math.prod(mesh.shape[name] for name in names):
            names = names[:-1]
        return names

    split = {
        label: dividing(size, names)
        for label, size, names in zip(labels, query.shape, mesh_axes, strict=True)
        if label
    }
    if ranks := split.get(RANKS):
        # One rank a device, or all on each. Collectives count devices in the mesh's order.
        in_order = ranks == tuple(name for name in mesh.axis_names if name in ranks)
        if (
            not in_order
            or math.prod(mesh.shape[n] for n in ranks) < query.shape[labels.index(RANKS)]
        ):
            split[RANKS] = ()
    kv_heads = operands["key"].shape[-2]
    split[KV_HEADS] = dividing(kv_heads, split[HEADS])
    # Query heads can be cut finer than key heads only once a shard has a single key head.
    if math.prod(mesh.shape[name] for name in split[KV_HEADS]) < kv_heads:
        split[HEADS] = split[KV_HEADS]
    return _Placement(mesh, split)


def _mesh_of(sharding: Any, rank: int) -> tuple[Mesh, list[tuple[str, ...]]]:
    """A mesh with axes of prime size, and the axes that `sharding` cuts each array axis over.

    Devices keep the compiler's order. If no mesh in that order can say what `sharding` does, no
    axis is cut.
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
