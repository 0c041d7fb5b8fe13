"""One trip count or condition for all examples under ``vmap``.

With a trip count for each example, ``vmap`` copies a loop's whole state at every step. With a
condition for each, it runs both branches, and inside a ``shard_map`` that fails to trace.
"""

from typing import Any

import jax
from jax.custom_batching import custom_vmap


@custom_vmap
def max_over_examples(array: jax.Array) -> jax.Array:
    """``array.max()``, and under ``vmap`` the largest of all examples."""
    return array.max()


@max_over_examples.def_vmap
def _max_of_all(size: int, batched: Any, array: jax.Array) -> tuple[jax.Array, bool]:
    return max_over_examples(array), False
