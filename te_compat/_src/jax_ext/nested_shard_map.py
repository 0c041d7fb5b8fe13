"""A ``shard_map`` inside another one, with a gradient.

JAX lays an inner map's residuals out over the outer map's axes too, which does not compile. So the
two passes are separate maps here, and we hand the residuals from one to the other. Remat would
split a map and make residuals of its own, so it sees the forward map as one operation.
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
    keep: Callable[[Any], Any],
) -> tuple[Any, Any]:
    """Of the two arguments and the two results, only the first has a gradient.

    The map is over `axes`, and the specs name only the `sharding_axes` among those. What the
    forward pass computes goes through `keep`, which can tell remat to save it.
    """
    mapped = partial(jax.shard_map, axis_names=axes)
    sizes = range(len(sharding_axes) + 1)
    groups = [group for size in sizes for group in itertools.combinations(sharding_axes, size)]
    residual_specs = [PartitionSpec(group or None) for group in groups]
    structure: list[Any] = []  # Known once the forward pass has been traced.

    def forward(first: Any, second: Any) -> tuple[Any, list[dict[int, Any]]]:
        result, pull_back, extras = jax.vjp(lambda x: function(x, second), first, has_aux=True)
        leaves, treedef = jax.tree.flatten(pull_back)
        given = {id(array): at for at, array in enumerate(jax.tree.leaves(first))}
        inputs = {at: given[id(leaf)] for at, leaf in enumerate(leaves) if id(leaf) in given}
        structure[:] = treedef, inputs
        residuals: list[dict[int, Any]] = [{} for _ in groups]
        for at, leaf in enumerate(map(jax.numpy.asarray, leaves)):
            if at not in inputs:
                group = tuple(axis for axis in sharding_axes if axis in meshes.varying_axes(leaf))
                residuals[groups.index(group)][at] = leaf[None]
        return (result, extras), residuals

    def backward(first: Any, residuals: list[dict[int, Any]], cotangent: Any) -> Any:
        treedef, inputs = structure
        leaves = {at: leaf[0] for group in residuals for at, leaf in group.items()}
        leaves |= {at: jax.tree.leaves(first)[source] for at, source in inputs.items()}
        return treedef.unflatten([leaves[at] for at in sorted(leaves)])(cotangent)[0]

    def pull_back(saved: Any, cotangents: Any) -> tuple[Any, None]:
        specs = in_specs[0], residual_specs, out_specs[0]
        return mapped(backward, in_specs=specs, out_specs=in_specs[0])(*saved, cotangents[0]), None

    @jax.custom_vjp
    def call(first: Any, second: Any) -> tuple[Any, Any]:
        return mapped(function, in_specs=in_specs, out_specs=out_specs)(first, second)

    def call_forward(first: Any, second: Any) -> Any:
        specs = out_specs, residual_specs
        whole = _as_one_operation(mapped(forward, in_specs=in_specs, out_specs=specs))
        results, residuals = keep(whole(first, second))
        return results, (first, residuals)

    call.defvjp(call_forward, pull_back)
    return call(*meshes.resharded(arguments, in_specs))


def _as_one_operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Remat does not look inside a function that has a rule for its derivative."""
    whole = jax.custom_jvp(function)
    whole.defjvp(partial(jax.jvp, function))
    return whole
