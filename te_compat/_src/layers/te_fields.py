"""The options and arrays of TransformerEngine's flax layer, in the terms of `fused_attention`."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from te_compat._src import scalars
from te_compat._src.context_parallel.settings import ContextParallel, order_of
from te_compat._src.jax_ext import meshes
from te_compat._src.segments.arrays import Array, as_array, namespace
from te_compat._src.segments.ids import read_sides
from te_compat._src.segments.sources import is_descriptor
from te_compat._src.segments.spans import Sizes
from te_compat.errors import ArgumentError, ArgumentTypeError

_MASK_TYPES = {
    "no_mask": (False, "top_left"),
    "padding": (False, "top_left"),
    **dict.fromkeys(("causal", "padding_causal", "causal_padding"), (True, "top_left")),
    **dict.fromkeys(
        (
            "causal_bottom_right",
            "bottom_right_causal",
            "padding_causal_bottom_right",
            "causal_padding_bottom_right",
            "bottom_right_causal_padding",
            "bottom_right_padding_causal",
        ),
        (True, "bottom_right"),
    ),
}
_LAYOUTS = ("bshd_bshd_bshd", "bshd_bs2hd", "bs3hd", "thd_thd_thd", "thd_t2hd", "t3hd")


def word(name: str, value: Any, *allowed: str) -> str:
    """One of `allowed`, from a string in any case or from a member of one of TE's enums."""
    if not isinstance(value, str) and hasattr(value, "name"):
        value = value.name.removesuffix("_SOFTMAX")
        value = value if value == "NO_MASK" else value.removesuffix("_MASK")
    return scalars.choice(name, value.lower() if isinstance(value, str) else value, *allowed)


class MaskOptions(NamedTuple):
    is_causal: bool
    alignment: str
    window: tuple[int | None, int | None]
    has_padding: bool
    """TE's kernel reads a mask or a descriptor only with such a type."""


def mask_options(attn_mask_type: Any, window_size: Any) -> MaskOptions:
    name = word("attn_mask_type", attn_mask_type, *_MASK_TYPES)
    causal, alignment = _MASK_TYPES[name]
    window_size = (-1, -1) if window_size is None else window_size
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise ArgumentError(
            f"window_size must be None or (left, right), with -1 for no bound, not {window_size!r}."
        )
    bounds = (scalars.integer("window_size", bound, least=-1) for bound in window_size)
    left, right = (None if bound < 0 else bound for bound in bounds)
    return MaskOptions(causal, alignment, (left, 0 if causal else right), "padding" in name)


def softmax_type(value: Any) -> str:
    return word("softmax_type", value, "vanilla", "off_by_one", "learnable")


def descriptor_or_mask(sequence_descriptor: Any, mask: Any) -> Any:
    if mask is not None and sequence_descriptor is not None:
        raise ArgumentError("mask is the old name of sequence_descriptor. Pass one of them.")
    return sequence_descriptor if mask is None else mask


def check_lone_query(mask: MaskOptions, q_length: int, kv_length: int) -> None:
    if q_length == 1 < kv_length and mask.alignment == "top_left" and mask.window != (None, None):
        raise ArgumentError(
            f"One query over {kv_length} keys may stand at the first key or at the last, and "
            "causality or a window depends on which. To decode, pass attn_mask_type="
            '"padding_causal_bottom_right". For the first key, call fused_attention with '
            'causal_alignment="top_left".'
        )


def is_dense_mask(segments: Any) -> bool:
    return hasattr(segments, "shape") and (segments.ndim != 2 or segments.dtype == bool)


def fit(query: Any, key: Any, segments: Any, parallel: ContextParallel | None) -> bool:
    """Whether the query and key have the sizes that the segments and the ranks ask for."""
    (batch, q_length), kv_length = query.shape[:2], key.shape[1]
    if parallel and not order_of(parallel).fits(q_length):
        return False
    if is_dense_mask(segments):
        found, wanted = segments.shape[:1] + segments.shape[-2:], (batch, q_length, kv_length)
        return segments.ndim < 4 or all(n in (1, m) for n, m in zip(found, wanted, strict=True))
    if is_descriptor(segments):
        if not np.size(segments.segment_ids[0]):
            return np.shape(segments.seqlens[0])[:1] == (batch,)
        segments = tuple(segments.segment_ids)
    if segments is None:
        return True
    sides = read_sides("sequence_descriptor", segments)
    return (sides[0].shape, sides[-1].shape) == ((batch, q_length), (batch, kv_length))


def layout(qkv_layout: Any) -> str:
    return word("qkv_layout", qkv_layout, *_LAYOUTS)


def is_packed(layout: str) -> bool:
    return layout.startswith("t")


def stacked(layout: str) -> int:
    """How many of query, key and value share the last array."""
    return 3 if "3" in layout else 2 if "2" in layout else 0


def unpack(layout: str, query: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
    """Three arrays, from a layout that may stack some of them on the axis before the heads."""

    def parts(name: str, array: Any, count: int) -> list[Any]:
        if np.ndim(array) != 5 or array.shape[2] != count:
            raise ArgumentError(
                f"With qkv_layout={layout!r}, {name} must be [batch, length, {count}, heads, "
                f"head_dim], not {np.shape(array)}."
            )
        return list(jnp.unstack(array, axis=2))

    if stacked(layout) == 3:
        query, key, value = parts("query", query, 3)
    elif stacked(layout):
        key, value = parts("key", key, 2)
    if any(np.ndim(array) != 4 for array in (query, key, value)):
        raise ArgumentError(
            f"With qkv_layout={layout!r}, query, key and value must be [batch, length, heads, "
            f"head_dim], not {np.shape(query)}, {np.shape(key)} and {np.shape(value)}."
        )
    return query, key, value


def bias_type(value: Any) -> str:
    return word("attn_bias_type", value, "no_bias", "pre_scale_bias", "post_scale_bias")


def post_scale_bias(attn_bias_type: Any, bias: Any, scale: float) -> Any:
    if attn_bias_type is None:
        return bias
    kind = bias_type(attn_bias_type)
    if (kind == "no_bias") != (bias is None):
        raise ArgumentError(
            f"attn_bias_type is {kind!r}, but the call has {'no' if bias is None else 'a'} bias. "
            "Leave attn_bias_type out, and it follows the call."
        )
    return bias * scale if kind == "pre_scale_bias" else bias


def allowed_by(mask: Any, sizes: Sizes, heads: int) -> Array:
    """``bool[batch, heads or 1, q, kv]`` from a dense mask, in which nonzero hides a key."""
    mask = as_array("mask", mask)
    if mask.dtype.kind not in "biu":
        raise ArgumentTypeError(
            f"A dense mask must be bool or integer, with true where a key is hidden, not "
            f"{mask.dtype}. For one of flax's masks, in which 1 keeps, pass mask == 0. Pass an "
            "additive mask as bias."
        )
    # Further axes after the batch, as in [batch, 1, 1, q, kv], all count as the heads.
    shape = (*mask.shape[:1], math.prod(mask.shape[1:-2]), *mask.shape[-2:])
    full = sizes.batch, heads, sizes.q_length, sizes.kv_length
    if mask.ndim < 4 or any(n not in (1, m) for n, m in zip(shape, full, strict=True)):
        raise ArgumentError(
            f"A dense mask must broadcast to [batch, heads, q_length, kv_length] = {full}, and "
            f"have all four axes, but has shape {mask.shape}. Pass segment ids as integers of "
            "shape [batch, length]."
        )
    return namespace(mask).broadcast_to(
        mask.reshape(shape) == 0, (sizes.batch, shape[1], *full[2:])
    )


def strategy(value: Any) -> Literal["ring", "all_gather", "all_to_all"]:
    names = "default", "all_gather", "allgather", "ring", "all_to_all"
    name = word("context_parallel_strategy", value, *names)
    return "ring" if name == "ring" else "all_to_all" if name == "all_to_all" else "all_gather"


def context_parallel(
    axis: str | None, strategy_name: Any, load_balanced: Any, layout: str, query: Any, is_init: bool
) -> ContextParallel | None:
    """From TE's three fields. The size is that of the mesh's axis, which ``init`` may lack."""
    name = strategy(strategy_name)
    mesh = meshes.mesh_of(query)
    if axis and mesh is not None:
        if axis not in mesh.shape:
            raise ArgumentError(
                f"context_parallel_axis is {axis!r}, but the mesh is {dict(mesh.shape)}. Name one "
                "of its axes."
            )
        return ContextParallel(
            axis,
            mesh.shape[axis],
            strategy=name,
            load_balanced=load_balanced,
            layout="thd" if is_packed(layout) else "bshd",
        )
    if load_balanced and jax.device_count() > 1 and not is_init:
        # The order of the tokens depends on the size, and TE's guard is never asked.
        raise ArgumentError(
            "context_parallel_causal_load_balanced says that the tokens are reordered, but for how "
            f"many devices is unknown: {'JAX shows no mesh' if axis else 'no axis is named'}. Name "
            "context_parallel_axis and call the layer under jax.set_mesh; or pass context_parallel "
            "in place of these fields; or, without context parallelism, set this one to False."
        )
    return None
