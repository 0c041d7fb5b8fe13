"""The sinks of TransformerEngine's layer, and the parameter that holds learnable ones."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from te_compat._src.layers import te_fields

# Where TE's layer keeps learnable sinks. It depends on whether it ran fused; so does a checkpoint.
_FUSED, _UNFUSED = "_FusedDotProductAttention_0", "_UnfusedDotProductAttention_0"


class _Sinks(nn.Module):
    @nn.compact
    def __call__(self, heads: int) -> jax.Array:
        return self.param("softmax_offset", _boxed_zeros, (1, heads, 1, 1)).reshape(heads)


def _boxed_zeros(key: jax.Array, shape: tuple[int, ...]) -> Any:
    zeros = nn.with_logical_partitioning(nn.initializers.zeros, (None, "nvte_head", None, None))
    box = zeros(key, shape, jnp.float32)
    # The NNX bridge passes this on. Without it, it demands a mesh and a rule for TE's axis name.
    vars(box)["eager_sharding"] = False
    return box


def sinks(
    layer: nn.Module, softmax_type: Any, heads: int, is_fused: Callable[[], bool] = lambda: True
) -> jax.Array | None:
    """Inside a compact method of `layer`. `is_fused` says where a new parameter goes."""
    kind = te_fields.softmax_type(softmax_type)
    if kind != "learnable":
        return jnp.zeros(heads, jnp.float32) if kind == "off_by_one" else None
    stored = next((name for name in (_UNFUSED, _FUSED) if layer.has_variable("params", name)), None)
    return _Sinks(name=stored or (_FUSED if is_fused() else _UNFUSED))(heads)
