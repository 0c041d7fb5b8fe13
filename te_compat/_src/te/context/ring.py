"""The ring: keys and values pass from rank to rank, and their gradients travel with them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_compat._src.jax_ext.partitioning import MeshAxes
from te_compat._src.te.context import steps
from te_compat._src.te.context.steps import Keys, Visit
from te_compat._src.te.kernel_call import KernelCall


def visit_all(call: KernelCall, keys: Keys, over: MeshAxes, visit: Visit) -> Keys | None:
    """Visit each step. Any gradients are summed, and sent back to the rank that owns the keys."""
    gradients, hops = None, 0
    for step in steps.schedule(call):
        assert step.hops is not None
        keys, gradients = _pass_on(call, (keys, gradients), step.hops - hops, over)
        part, hops = visit(step, keys), step.hops
        gradients = part if gradients is None else jax.tree.map(jnp.add, gradients, part)
    return _pass_on(call, gradients, -hops, over)


def _pass_on(call: KernelCall, arrays: Any, hops: int, over: MeshAxes) -> Any:
    assert call.order is not None
    if not (over and hops):
        return jax.tree.map(lambda array: jnp.roll(array, hops, axis=1), arrays)
    ranks = call.order.ranks
    return lax.ppermute(arrays, over, [(rank, (rank + hops) % ranks) for rank in range(ranks)])
