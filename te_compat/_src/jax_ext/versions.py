"""What differs between JAX releases, chosen by what the installed one offers."""

import contextlib
from importlib import import_module
from typing import Any

import jax
from jax.custom_batching import custom_vmap


def find(*places: str) -> Any:
    """The object at the first ``"module:name"`` that exists, or None."""
    for place in places:
        module, name = place.split(":")
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(import_module(module), name)
    return None


enable_x64 = find("jax:enable_x64", "jax.experimental:enable_x64")


@custom_vmap
def barrier(arrays: Any) -> Any:
    """``lax.optimization_barrier``, for which JAX 0.4 has no ``vmap`` rule."""
    return jax.lax.optimization_barrier(arrays)


@barrier.def_vmap
def _barrier_for_all(size: int, batched: Any, arrays: Any) -> tuple[Any, Any]:
    return barrier(arrays), batched[0]
