"""A ``shard_map`` inside another one, with a gradient.

JAX lays an inner map's residuals out over the outer map's axes too, which does not compile. So the
two passes are separate maps here, and we hand the residuals from one to the other.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec

from te_compat._src.jax_ext import meshes


def nested_shard_map(
    function: Callable[[Any, Any], tuple[Any, Any]],
    arguments: tuple[Any, Any],
    in_specs: tuple[Any, Any],
    out_specs: tuple[Any, Any],
    *,
    axes: set[str],
    sharding_axes: tuple[str, ...],
) -> tuple[Any, Any]:
    """Of the two arguments and the two results, only the first has a gradient.

    The map is over `axes`, and the specs name only the `sharding_axes` among those.
    """
    mapped = partial(jax.shard_map, axis_names=axes)
    sizes = range(len(sharding_axes) + 1)
    groups = [group for size in sizes for group in itertools.combinations(sharding_axes, size)]
    residual_specs = [PartitionSpec(group or None) for group in groups]
    structure: list[Any] = []  # Known once the forward pass has been traced.

    def forward(first: Any, second: Any) -> tuple[Any, list[dict[int, Any]]]:
        result, pull_back, extras = jax.vjp(lambda x: function(x, second), first, has_aux=True)
        leaves, treedef = jax.tree.flatten(pull_back)
        structure[:] = [treedef]
        residuals: list[dict[int, Any]] = [{} for _ in groups]
        for at, leaf in enumerate(map(jax.numpy.asarray, leaves)):
            group = tuple(axis for axis in sharding_axes if axis in meshes.varying_axes(leaf))
            residuals[groups.index(group)][at] = leaf[None]
        return (result, extras), residuals

    def backward(residuals: list[dict[int, Any]], cotangent: Any) -> Any:
        leaves = {at: leaf[0] for group in residuals for at, leaf in group.items()}
        return structure[0].unflatten([leaves[at] for at in sorted(leaves)])(cotangent)[0]

    def pull_back(residuals: Any, cotangents: Any) -> tuple[Any, None]:
        specs = residual_specs, out_specs[0]
        return mapped(backward, in_specs=specs, out_specs=in_specs[0])(
            residuals, cotangents[0]
        ), None

    @jax.custom_vjp
    def call(first: Any, second: Any) -> tuple[Any, Any]:
        return mapped(function, in_specs=in_specs, out_specs=out_specs)(first, second)

    def call_forward(first: Any, second: Any) -> Any:
        specs = out_specs, residual_specs
        return mapped(forward, in_specs=in_specs, out_specs=specs)(first, second)

    call.defvjp(call_forward, pull_back)
    return call(*meshes.resharded(arguments, in_specs))
