"""Finding the caller's mesh, hiding it, and working under its explicit and manual axes."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from te_compat._src.jax_ext.versions import find
from te_compat.errors import UnsupportedError

Tree = TypeVar("Tree")

_typeof = find("jax:typeof")
_auto_axes = find("jax.sharding:auto_axes", "jax.experimental.shard:auto_axes")
_reshard = find("jax.sharding:reshard", "jax.experimental.shard:reshard")
_use_abstract_mesh = find("jax.sharding:use_abstract_mesh", "jax._src.mesh:use_abstract_mesh")
_get_abstract_mesh = find("jax.sharding:get_abstract_mesh")
_thread_resources = find("jax._src.mesh:thread_resources")


def mesh_of(array: Any) -> Any:
    """The mesh that `array` lies on, else that of ``jax.set_mesh`` or ``with mesh``, else None."""
    meshes = []
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        meshes.append(getattr(array.sharding, "mesh", None))
    elif isinstance(array, jax.Array) and _typeof is not None:
        meshes.append(_typeof(array).sharding.mesh)
    if _get_abstract_mesh is not None:
        meshes.append(_get_abstract_mesh())
    if _thread_resources is not None:
        meshes.append(_thread_resources.env.physical_mesh)
    return next((mesh for mesh in meshes if getattr(mesh, "axis_names", ())), None)


def automatic_axes(array: Any) -> dict[str, int]:
    """The sizes of the visible mesh's axes, except those that a ``shard_map`` has cut already."""
    mesh = mesh_of(array)
    sizes = {} if mesh is None else dict(mesh.shape)
    return {axis: size for axis, size in sizes.items() if not is_mapped_over(axis)}


def shows_sharded_tokens(query: Any) -> bool:
    """Under ``jit``, only explicit axes show."""
    if not isinstance(query, jax.core.Tracer):
        return bool(query.sharding.shard_shape(query.shape)[1] < query.shape[1])
    axes = explicit_axes_of(query)[1] if _typeof else ()
    return any(_typeof(query).sharding.mesh.shape[axis] > 1 for axis in axes)


def remaining_axes() -> dict[str, int]:
    """Inside a ``shard_map`` over only some of the mesh's axes, the sizes of the others."""
    mesh = _get_abstract_mesh() if _get_abstract_mesh and hasattr(jax, "shard_map") else None
    if mesh is None or not mesh.manual_axes:
        return {}
    return {axis: size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes}


def refuse_scatter_that_aborts() -> None:
    """In JAX 0.6, GSPMD ends the process at a scatter under a ``shard_map`` that leaves over only
    axes of size 1."""
    remaining = remaining_axes()
    if jax.__version_info__ >= (0, 7) or set(remaining.values()) != {1}:
        return
    if _get_abstract_mesh().size > 1 and not jax.config.jax_use_shardy_partitioner:
        raise UnsupportedError(
            feature="the gradient under a shard_map that leaves over only axes of size 1",
            needs="JAX 0.7 or later: the partitioner of older ones ends the process",
            found=f"JAX {jax.__version__}, with the axes {list(remaining)} left over",
            mend="Map over all axes, which changes no shard.",
        )


def axes_that_scan_needs_shown(arrays: Any) -> dict[str, int]:
    """In JAX 0.6, the sizes of an explicit mesh in context that all `arrays` lie on. There ``scan``
    cannot stack the residuals of a function that leaves those axes to the compiler."""
    if not ((0, 6) <= jax.__version_info__ < (0, 7) and explicit_axes()):
        return {}
    mesh = _get_abstract_mesh()
    are_on_it = all(_typeof(array).sharding.mesh == mesh for array in jax.tree.leaves(arrays))
    return dict(mesh.shape) if are_on_it else {}


def explicit_axes() -> tuple[str, ...]:
    return tuple(_get_abstract_mesh().explicit_axes)


def explicit_axes_of(array: Any) -> list[tuple[str, ...]]:
    """For each axis of `array`, the explicit mesh axes that shard it."""
    spec = _typeof(array).sharding.spec
    return [(names,) if isinstance(names, str) else names or () for names in spec]


def resharded(tree: Tree, specs: Any) -> Tree:
    """`tree`, sharded over the explicit axes as `specs` says. That may be a prefix of the tree."""

    def explicit_part(names: Any) -> Any:
        names = (names,) if isinstance(names, str) else names or ()
        return tuple(name for name in names if name in explicit_axes()) or None

    def reshard(spec: PartitionSpec, arrays: Any) -> Any:
        spec = PartitionSpec(*map(explicit_part, spec))
        return jax.tree.map(lambda array: _reshard(jax.numpy.asarray(array), spec), arrays)

    return jax.tree.map(reshard, specs, tree) if explicit_axes() else tree


def sharded_like(array: jax.Array, model: jax.Array) -> jax.Array:
    return resharded(array, _typeof(model).sharding.spec)


def is_mapped_over(axis: str) -> bool:
    """Whether a ``shard_map`` or the like has already cut arrays along this axis."""
    try:
        jax.lax.psum(1, axis)
    except NameError:
        return False
    return True


def no_abstract_mesh() -> contextlib.AbstractContextManager[Any]:
    """Hide the mesh of ``jax.set_mesh`` or ``shard_map`` from this thread."""
    if _use_abstract_mesh is None:
        return contextlib.nullcontext()
    return _use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def varying_axes(array: Any) -> frozenset[str]:
    """Inside ``shard_map``, the axes along which `array` differs between shards."""
    aval = _typeof(array)
    return frozenset(aval.mat.varying if hasattr(aval, "mat") else getattr(aval, "vma", ()))


def vary_together(tree: Tree) -> Tree:
    """Inside ``shard_map``, make all arrays vary over the same axes.

    A ``custom_vjp`` needs this of its arguments, and transposing the cast sums the gradient
    of a shared bias or of sinks over the shards.
    """
    if _typeof is None:
        return tree

    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(tree)))

    def cast(array: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(array)))
        if not missing:
            return array
        if hasattr(jax.lax, "pcast"):
            return jax.lax.pcast(array, missing, to="varying")
        return jax.lax.pvary(array, missing)  # type: ignore[attr-defined]

    return jax.tree.map(cast, tree)


@dataclass(frozen=True)
class Axes:
    """For `with_auto_axes`: a result that is sharded like these axes of `array`."""

    array: Any
    axes: slice


def with_auto_axes(function: Callable[[Tree], Any], tree: Tree, *, like: Any) -> Any:
    """``function(tree)``, leaving explicit mesh axes to the compiler while it runs.

    `like` has an array or an `Axes` for each result, whose sharding that result takes. Leaves of
    `tree` that are not JAX arrays reach `function` untouched.
    """
    if _auto_axes is None or _typeof is None:
        return function(tree)
    leaves, structure = jax.tree.flatten(tree)
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    meshes = [_typeof(array).sharding.mesh for array in arrays.values()]
    if arrays and _get_abstract_mesh is not None:  # Arrays on no mesh follow the one in context.
        meshes.append(_get_abstract_mesh())
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(tree)

    def rebuilt(arrays: dict[int, Any]) -> Any:
        return function(jax.tree.unflatten(structure, (dict(enumerate(leaves)) | arrays).values()))

    def sharding(model: Any) -> NamedSharding:
        array, axes = (model.array, model.axes) if isinstance(model, Axes) else (model, slice(None))
        spec = tuple(_typeof(array).sharding.spec) if isinstance(array, jax.Array) else ()
        return NamedSharding(mesh, PartitionSpec(*spec[axes]))

    shardings = jax.tree.map(sharding, like)
    return _auto_axes(rebuilt, axes=mesh.explicit_axes, out_sharding=shardings)(arrays)
