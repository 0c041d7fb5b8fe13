"""Without a limit on the documents in a row, choosing a kernel with few slots at run time."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import lax

from te_compat._src.segments.spans import Spans

Result = TypeVar("Result")

# An unused slot costs 0.7 microseconds, and a token costs at least 2 nanoseconds for each head.
# So one slot for each 8,192 tokens x heads adds under 5%.
_TOKEN_HEADS_PER_SLOT = 8192
_FEWEST_SLOTS = 8
_SHORTEST_DOCUMENT = 16


def sizes_on_offer(slots: int, heads: int) -> list[int]:
    """Each size is a kernel to compile. So they grow fourfold, and end where documents get tiny."""
    sizes = [max(min(slots * heads // _TOKEN_HEADS_PER_SLOT, slots // 64), _FEWEST_SLOTS)]
    while sizes[-1] < slots // _SHORTEST_DOCUMENT:
        sizes.append(4 * sizes[-1])
    return [size for size in sizes if 4 * size <= slots]


def with_fewest_slots(spans: Spans, heads: int, run: Callable[[Spans], Result]) -> Result:
    """``run(spans)``, with the spans cut to the smallest size that holds all their documents."""
    slots = spans.q_length.shape[1]
    sizes = sizes_on_offer(slots, heads)
    if not sizes:
        return run(spans)

    def branch(size: int) -> Callable[[], Result]:
        return lambda: run(spans.with_slots(size))

    needed = jnp.where(spans.q_length > 0, jnp.arange(1, slots + 1)[None], 0).max()
    too_small = (needed > jnp.array(sizes)).sum()
    smallest, *others = map(branch, [*sizes, slots])
    # In a CUDA graph each branch of a switch takes time, even if it is not taken. So the usual
    # case gets a branch of its own, ahead of the switch.
    return lax.cond(too_small == 0, smallest, lambda: lax.switch(too_small - 1, others))
