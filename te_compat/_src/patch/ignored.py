"""A mask or a descriptor under a mask type without padding, which TransformerEngine ignores.

The caller may have meant it or not. So the call goes on only if that makes no difference to any
token that is not padding.
"""

from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np

from te_compat._src.context_parallel.orders import Order
from te_compat._src.jax_ext import control_flow, meshes
from te_compat._src.jax_ext.run_time_errors import raise_if
from te_compat._src.layers.te_fields import MaskOptions
from te_compat._src.mask import Band
from te_compat._src.patch import unpacked
from te_compat._src.segments.arrays import Array, is_traced, namespace
from te_compat._src.segments.sources import is_descriptor, read_source
from te_compat._src.segments.spans import Sizes
from te_compat.errors import ArgumentError


def checked(
    query: Any, described: Any, mask: MaskOptions, sizes: Sizes, order: Order | None
) -> Any:
    """The same query, unless `described` matters. If that is traced, the program raises."""
    is_mask = not is_descriptor(described)
    complain = partial(_complain, "mask" if is_mask else "descriptor", mask)
    arrays = described if is_mask else read_source(described, 0, sizes)

    def check(arrays: Any) -> Any:
        if not is_mask:
            return loudly(_lengths_matter(unpacked.of_descriptor(arrays, order), mask, sizes))

        def in_full() -> Any:
            return loudly(_mask_matters(arrays != 0, mask, sizes, order))

        is_usual = unpacked.is_one_mask_a_row(arrays, sizes) and mask.alignment == "top_left"
        if order or not (is_usual and is_traced(arrays)):
            return in_full()
        # One pass clears the usual mask, which has no more than causality and right padding.
        rows = unpacked.of_mask(arrays, Band(*mask.window), sizes)
        is_doubtful = _lengths_matter(rows, mask, sizes)
        return jax.lax.cond(control_flow.max_over_examples(is_doubtful), in_full, is_doubtful.any)

    def loudly(matters: Any) -> Any:
        if is_traced(matters):
            return raise_if(matters[None], complain, [])
        return complain() if matters else None

    flag = meshes.with_auto_axes(check, arrays, like=0)
    return query if flag is None else control_flow.after(*meshes.vary_together((query, flag)))


def _complain(what: str, mask: MaskOptions, *_: Any) -> NoReturn:
    causal = "causal" + "_bottom_right" * (mask.alignment == "bottom_right")
    given, reading = (causal, f"padding_{causal}") if mask.is_causal else ("no_mask", "padding")
    form = ", and a mask of [batch, 1, q, kv] with true where a key is hidden" * (what == "mask")
    raise ArgumentError(
        f'With attn_mask_type="{given}", TransformerEngine ignores the {what} of this call, but it '
        f'would change the result. To apply it, use attn_mask_type="{reading}" '
        f"(AttnMaskType.{reading.upper()}_MASK){form}. To go on without it, pass None in its place."
    )


def _lengths_matter(rows: unpacked.Rows, mask: MaskOptions, sizes: Sizes) -> Any:
    queries, keys, irregular = rows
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
