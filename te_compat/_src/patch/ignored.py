"""A mask or a descriptor under a mask type without padding, which TransformerEngine ignores.

The caller may have meant it or not. So the call goes on only if that makes no difference to any
token that is not padding.
"""

from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from te_compat._src.context_parallel.orders import Order
from te_compat._src.jax_ext import meshes
from te_compat._src.jax_ext.run_time_errors import raise_if
from te_compat._src.layers.te_fields import MaskOptions
from te_compat._src.mask import Band
from te_compat._src.patch import unpacked
from te_compat._src.segments.arrays import Array, is_traced, namespace
from te_compat._src.segments.sources import Source, is_descriptor, read_source
from te_compat._src.segments.spans import Sizes
from te_compat.errors import ArgumentError


def checked(
    query: Any, described: Any, mask: MaskOptions, sizes: Sizes, order: Order | None
) -> Any:
    """The same query, unless `described` matters. If that is traced, the program raises."""
    matters: Any = _lengths_matter if is_descriptor(described) else _mask_matters
    arrays = read_source(described, 0, sizes) if is_descriptor(described) else described
    find = partial(matters, mask=mask, sizes=sizes, order=order)
    flag = meshes.with_auto_axes(find, arrays, like=0)
    complain = partial(_complain, "descriptor" if is_descriptor(described) else "mask", mask)
    if not is_traced(flag):
        return complain() if flag else query

    def check(arrays: tuple[jax.Array, jax.Array]) -> jax.Array:
        query, flag = arrays
        return jnp.where(raise_if(flag[None], complain, []), jnp.nan, query)

    return meshes.with_auto_axes(check, (jnp.asarray(query), flag), like=query)


def _complain(what: str, mask: MaskOptions, *_: Any) -> NoReturn:
    causal = "causal" + "_bottom_right" * (mask.alignment == "bottom_right")
    given, reading = (causal, f"padding_{causal}") if mask.is_causal else ("no_mask", "padding")
    form = ", and a mask of [batch, 1, q, kv] with true where a key is hidden" * (what == "mask")
    raise ArgumentError(
        f'With attn_mask_type="{given}", TransformerEngine ignores the {what} of this call, but it '
        f'would change the result. To apply it, use attn_mask_type="{reading}" '
        f"(AttnMaskType.{reading.upper()}_MASK){form}. To go on without it, pass None in its place."
    )


def _lengths_matter(source: Source, mask: MaskOptions, sizes: Sizes, order: Order | None) -> Any:
    queries, keys, irregular = unpacked.rows(source, order)
    if mask.alignment == "bottom_right":
        differs = keys - queries != sizes.kv_length - sizes.q_length
    elif (right := mask.window[1]) is None:
        differs = keys < sizes.kv_length
    else:
        differs = (keys < sizes.kv_length) & (keys < queries + right)
    return (irregular | (differs & (queries > 0))).any()


def _mask_matters(hidden: Any, mask: MaskOptions, sizes: Sizes, order: Order | None) -> Any:
    """Nothing has ever checked such a mask, so it comes in many shapes, and may show with true."""
    xp, logits = namespace(hidden), (sizes.q_length, sizes.kv_length)
    hidden = hidden.reshape((1,) * (2 - hidden.ndim) + hidden.shape)
    if any(n not in (1, full) for n, full in zip(hidden.shape[-2:], logits, strict=True)):
        if hidden.shape[:-1] != logits:
            return hidden.any() & ~hidden.all()
        hidden = xp.moveaxis(hidden, -1, 0)  # The rows are stacked last.
    hidden = hidden.reshape(-1, 1, *hidden.shape[-2:])
    matters = _hides_a_visible_key(hidden, mask, sizes)
    if order:
        matters = matters & _hides_a_visible_key(order.restore_logits(hidden), mask, sizes)
    return matters


def _hides_a_visible_key(hidden: Any, mask: MaskOptions, sizes: Sizes) -> Array:
    xp, (_, q_length, kv_length) = namespace(hidden), sizes
    shift = (kv_length - q_length) * (mask.alignment == "bottom_right")
    key, query = (xp.arange(n, dtype=np.int32)[None, None, None] for n in (kv_length, q_length))
    visible = Band(*mask.window).holds(key - query.swapaxes(2, 3) - shift)
    is_padding = hidden.all(axis=3)
    if q_length == kv_length:
        is_padding = is_padding | hidden.all(axis=2)
    # A mask that is true for every visible key shows them with true, or it would leave no result.
    return ((hidden & visible).any(axis=3) & ~is_padding).any() & (~hidden & visible).any()
