"""`ContextParallel`: how a row is sharded over devices. Imports JAX only for JAX input."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from te_compat._src import scalars
from te_compat._src.context_parallel.orders import Order
from te_compat.errors import ArgumentError, ArgumentTypeError

_Array = TypeVar("_Array")


@dataclass(frozen=True)
class ContextParallel:
    """Attention over rows whose tokens are sharded along a mesh axis.

    Attributes:
        axis: The name of that mesh axis.
        size: Its size. With 1 there is no context parallelism.
        strategy: ``"all_to_all"`` gives each device the whole row for some of the heads, and
            takes every option of `fused_attention`. ``"ring"`` hands keys and values from device
            to device, and ``"all_gather"`` gives every device all of them.
        load_balanced: Tokens are reordered, so that causal attention costs all devices alike.
        layout: Whose load-balanced order that is, in TransformerEngine's terms: ``"thd"`` deals
            the tokens out one by one, and ``"bshd"`` gives each device an early and a late chunk.
            `fused_attention` takes packed and unpacked input in either.
        stripe_size: How many neighbouring tokens ``"thd"`` deals out at a time.
    """

    axis: str
    size: int
    _: KW_ONLY
    strategy: Literal["ring", "all_gather", "all_to_all"] = "all_to_all"
    load_balanced: bool = True
    layout: Literal["thd", "bshd"] = "thd"
    stripe_size: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str) or not self.axis:
            raise ArgumentTypeError(f"axis must be the name of one mesh axis, not {self.axis!r}.")
        object.__setattr__(self, "size", scalars.integer("size", self.size, least=1))
        object.__setattr__(self, "load_balanced", scalars.flag("load_balanced", self.load_balanced))
        scalars.choice("strategy", self.strategy, "ring", "all_gather", "all_to_all")
        scalars.choice("layout", self.layout, "thd", "bshd")
        stripe = scalars.integer("stripe_size", self.stripe_size, least=1)
        object.__setattr__(self, "stripe_size", stripe)
        if stripe > 1 and not (self.load_balanced and self.layout == "thd"):
            raise ArgumentError(
                'Only the order of load_balanced=True and layout="thd" has stripes. Leave '
                "stripe_size out."
            )

    def reorder(self, x: _Array, *, seq_dim: int = 1) -> _Array:
        """A NumPy or JAX array with its tokens in the order that attention takes and returns."""
        return _permuted(order_of(self).reorder, x, seq_dim)

    def restore(self, x: _Array, *, seq_dim: int = 1) -> _Array:
        """The inverse of `reorder`."""
        return _permuted(order_of(self).restore, x, seq_dim)


ContextParallel.__module__ = "te_compat.context_parallel"  # The name that pickles store.


def order_of(parallel: ContextParallel) -> Order:
    if not parallel.load_balanced or parallel.size == 1:
        return Order("contiguous", parallel.size)
    kind: Literal["striped", "mirrored"] = "striped" if parallel.layout == "thd" else "mirrored"
    return Order(kind, parallel.size, parallel.stripe_size)


def runs_in_steps(parallel: ContextParallel | None) -> bool:
    """Whether it is a ring or an all-gather."""
    return parallel is not None and parallel.strategy != "all_to_all"


def read_context_parallel(value: Any) -> ContextParallel | None:
    """The ``context_parallel`` argument of a call; None if its size is 1."""
    if value is not None and not isinstance(value, ContextParallel):
        raise ArgumentTypeError(
            f"context_parallel must be a ContextParallel(axis, size) or None, not {value!r}."
        )
    return value if value and value.size > 1 else None


def _permuted(permute: Callable[[Any, int], Any], array: Any, seq_dim: Any) -> Any:
    if isinstance(array, list):
        array = np.asarray(array)
    if not hasattr(array, "shape"):
        raise ArgumentTypeError(
            f"Only an array can be reordered, not a {type(array).__name__}. Map over a tree with "
            "jax.tree.map."
        )
    axis, rank = scalars.integer("seq_dim", seq_dim), len(array.shape)
    if not -rank <= axis < rank:
        raise ArgumentError(
            f"An array of shape {array.shape} has no axis {axis}. Pass the axis of its tokens as "
            "seq_dim."
        )
    if isinstance(array, np.ndarray):
        return permute(array, axis % rank)
    from te_compat._src.jax_ext import flags, meshes

    with flags.standard_flags():
        return meshes.with_auto_axes(lambda x: permute(x, axis % rank), array, like=array)
