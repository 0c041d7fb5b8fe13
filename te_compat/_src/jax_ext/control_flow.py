"""Choices that hold under JAX's transformations."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.custom_batching import custom_vmap

from te_compat._src.jax_ext import lean_cond
from te_compat._src.jax_ext.flags import standard_flags
from te_compat._src.jax_ext.versions import barrier

_Result = TypeVar("_Result")


@custom_vmap
def max_over_examples(array: jax.Array) -> jax.Array:
    """``array.max()``, and under ``vmap`` the largest of all examples.

    With a trip count for each example, ``vmap`` copies a loop's whole state at every step. With a
    condition for each, it runs both branches, and inside a ``shard_map`` that fails to trace.
    """
    return array.max()


@max_over_examples.def_vmap
def _max_of_all(size: int, batched: Any, array: jax.Array) -> tuple[jax.Array, bool]:
    return max_over_examples(array), False


def either(
    flags: Any, if_any: Callable[[], _Result], if_none: Callable[[], _Result], *, has_dropout: bool
) -> _Result:
    """Flags on the host choose at trace time. For the others, both branches are compiled."""
    if not isinstance(flags, jax.Array):
        return if_any() if flags.any() else if_none()
    return lean_cond.cond(max_over_examples(flags), if_any, if_none, has_dropout)


@jax.custom_jvp
def after(array: jax.Array, flag: jax.Array) -> jax.Array:
    """The same array, in a program that must also compute `flag`. Nothing is copied."""
    return barrier((array, flag))[0]


@after.defjvp
def _tangent_after(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return after(*primals), tangents[0]


def if_differentiated(
    usual: Callable[..., _Result], instead: Callable[..., _Result]
) -> Callable[..., _Result]:
    """A function that runs `usual`, but both passes of `instead` where a gradient is asked for."""

    @standard_flags()
    def forward(*arguments: Any) -> tuple[_Result, Any]:
        return jax.vjp(instead, *arguments)

    @standard_flags()
    def backward(pull_back: Any, cotangent: _Result) -> Any:
        return pull_back(cotangent)

    function = jax.custom_vjp(standard_flags()(usual))
    function.defvjp(forward, backward)
    return function
