"""The row-wise operations that NumPy and JAX spell differently. Imports JAX only for JAX input."""

import functools
import operator
import sys
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

import numpy as np
from numpy.typing import NDArray

from te_compat.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    import jax

Array: TypeAlias = Union[NDArray[Any], "jax.Array"]
"""A NumPy array if the values are known on the host, else a JAX array."""
Same = TypeVar("Same", "jax.Array", Array)
"""For a function that answers in the library of its argument."""


def on_host(*arrays: Array) -> bool:
    return all(isinstance(array, np.ndarray) for array in arrays)


def are_known_equal(a: Array, b: Array) -> bool:
    """Whether that is certain at trace time."""
    return a is b or (on_host(a, b) and np.array_equal(a, b))


def namespace(*arrays: Array) -> Any:
    return np if on_host(*arrays) else sys.modules["jax"].numpy


def is_traced(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


def as_array(name: str, value: Any) -> Array:
    """Bring `value` to the host, unless it is traced or spread over several processes."""
    if jax := sys.modules.get("jax"):
        if isinstance(value, jax.Array):
            if is_traced(value) or not (value.is_fully_addressable or value.is_fully_replicated):
                return value
        elif isinstance(value, list) and any(map(is_traced, jax.tree.leaves(value))):
            return jax.numpy.asarray(value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ArgumentError(f"{name} has rows of unequal length. Pad them to one.") from error
    except TypeError as error:
        raise ArgumentTypeError(f"{name} must be an array or a list of whole numbers.") from error


def columns(array: Array) -> Array:
    """The index of each column, as a row that broadcasts against `array`."""
    return namespace(array).arange(array.shape[1], dtype=np.int32)[None]


def materialized(array: Same) -> Same:
    """Keep XLA from fusing the computation of `array` into its consumers.

    A fused scan or search along the row is repeated by every GPU thread. That takes up to 40
    microseconds, where doing it once takes 2.
    """
    if on_host(array):
        return array
    from te_compat._src.jax_ext import versions

    return versions.barrier(array)


def cumsum(array: Array) -> Array:
    return materialized(namespace(array).cumsum(materialized(array), axis=1, dtype=np.int32))


def cummax(array: Array) -> Array:
    if on_host(array):
        return np.maximum.accumulate(array, axis=1)
    return sys.modules["jax"].lax.cummax(array, axis=1)


def previous(array: Array) -> Array:
    """Each element's left neighbour, and zero in the first column."""
    return namespace(array).pad(array[:, :-1], ((0, 0), (1, 0)))


def following(array: Array) -> Array:
    """Each element's right neighbour, and zero in the last column."""
    return namespace(array).pad(array[:, 1:], ((0, 0), (0, 1)))


def joined(*arrays: Array) -> Array:
    """The rows end to end. Along sharded tokens, JAX 0.4 doubles the values of a concatenation."""
    xp, width, start, parts = namespace(*arrays), sum(array.shape[1] for array in arrays), 0, []
    for array in arrays:
        parts.append(xp.pad(array, ((0, 0), (start, width - start - array.shape[1]))))
        start += array.shape[1]
    return functools.reduce(operator.or_, parts)


def take(array: Array, index: Array) -> Array:
    """``array[row, index[row]]`` for each row, with the index clipped to the row."""
    xp = namespace(array, index)
    return xp.take_along_axis(array, xp.clip(index, 0, array.shape[1] - 1), axis=1)


def last_before(flags: Array) -> Array:
    """For each column, the last column before it that is flagged, or -1."""
    xp = namespace(flags)
    return previous(cummax(xp.where(flags, columns(flags) + 1, 0))) - 1


def put(width: int, index: Array, values: Array, *, where: Array, fill: int = 0) -> Array:
    """Scatter `values` to `index` in new int32 rows of `width`, which are filled with `fill`.

    In a row, the indices under `where` must be distinct. An index past the row's end is dropped.
    """
    xp = namespace(index, values, where)
    index = xp.where(where, xp.minimum(index, width), width)
    values = xp.broadcast_to(values, index.shape).astype(np.int32)
    if xp is np:
        rows = np.full((len(index), width + 1), fill, np.int32)
        np.put_along_axis(rows, index.reshape(len(rows), -1), values.reshape(len(rows), -1), axis=1)
        return rows[:, :width]
    if index.shape[1:] == (1,):  # The partitioner of JAX 0.4 can fail on a scatter of one column.
        return xp.where(xp.arange(width, dtype=np.int32)[None] == index, values, np.int32(fill))

    def scatter(at: Array, row: Array) -> Array:
        # XLA splits a scatter that takes a maximum or a sum over the shards of its indices. Before
        # JAX 0.12 it then scatters the filling of an uneven shard too. So this one overwrites.
        # Even its dropped indices are distinct, or --xla_gpu_deterministic_ops would rewrite it
        # into one that writes those into the next row.
        at = xp.where(at < width, at, width + xp.arange(at.size, dtype=np.int32).reshape(at.shape))
        return xp.full(width, fill, np.int32).at[at].set(row, mode="drop", unique_indices=True)

    # Under vmap the batch stays out of the scatter's indices, so a sharded batch stays sharded.
    return sys.modules["jax"].vmap(scatter)(index, values)
