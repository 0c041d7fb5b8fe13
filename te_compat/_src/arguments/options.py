"""Checking the options that shape the compiled program."""

from typing import Any

import jax
import jax.numpy as jnp

from te_compat._src import scalars
from te_compat._src.call import Operands, Options
from te_compat._src.mask import Band
from te_compat._src.segments.spans import Sizes
from te_compat.errors import ArgumentError, ArgumentTypeError


def read_dropout_rate(value: Any) -> float:
    rate = scalars.real("dropout_rate", value)
    if not 0 <= rate < 1:
        raise ArgumentError(f"dropout_rate must be at least 0 and less than 1, not {rate}.")
    return rate


def read_band(
    sizes: Sizes,
    is_causal: Any,
    causal_alignment: Any,
    local_window_size: Any,
    *,
    aligned: bool,
    has_offset: bool,
) -> Band:
    q_length, kv_length = sizes.q_length, sizes.kv_length
    longest = max(q_length, kv_length)
    left, right = (
        None if bound is None or bound >= longest - 1 else bound
        for bound in read_window(local_window_size)
    )
    if scalars.flag("is_causal", is_causal):
        right = 0
    banded = (left, right) != (None, None)
    if has_offset:
        if causal_alignment is not None:
            raise ArgumentError(
                f"query_offset and causal_alignment={causal_alignment!r} both say where the "
                "queries stand. Pass one of them."
            )
        return Band(left, right, is_shifted=banded)
    if causal_alignment is not None:
        scalars.choice("causal_alignment", causal_alignment, "top_left", "bottom_right")
    elif banded and q_length == 1 < kv_length:
        raise ArgumentError(
            f"One query over {kv_length} keys may stand at the first key or at the last, and "
            "causality or a window depends on which. To decode, pass its index among the keys as "
            'query_offset. For the last key pass causal_alignment="bottom_right", and for the '
            'first causal_alignment="top_left".'
        )
    if causal_alignment == "bottom_right" and q_length == 1 < kv_length:
        return Band() if left is None else Band(left, 0, bottom_right=True)  # No key is later.
    return Band(left, right, causal_alignment == "bottom_right" and banded and not aligned, aligned)


def read_options(
    operands: Operands,
    *,
    scale: Any,
    logits_soft_cap: Any,
    return_residual: Any,
    return_max_logit: Any,
    dropout_rate: float,
    checkpoint_name: str,
    stacked: int,
) -> Options:
    return Options(
        scale=operands.query.shape[3] ** -0.5 if scale is None else scalars.real("scale", scale),
        dropout_rate=dropout_rate,
        checkpoint_name=checkpoint_name,
        stacked=stacked,
        soft_cap=_read_soft_cap(logits_soft_cap),
        returns_lse=scalars.flag("return_residual", return_residual),
        returns_max_logit=scalars.flag("return_max_logit", return_max_logit),
    )


def with_traced_scale(operands: Operands, scale: jax.Array) -> Operands:
    """Move a traced scale into the query, as a multiple of the default scale.

    So the usual ``1 / sqrt(head_dim)`` rounds nothing, and a learned scale has a gradient.
    """
    query = operands.query
    if scale.ndim or scale.dtype.kind in "bc":
        raise ArgumentTypeError(f"scale must be a number, not {scale.dtype}{list(scale.shape)}.")
    dtype = jnp.float64 if query.dtype == jnp.float64 else jnp.float32
    factor = scale.astype(dtype) * query.shape[3] ** 0.5
    # Padding may hold NaN, which must not reach the scale's gradient.
    is_finite = jnp.isfinite(query)
    scaled = (jnp.where(is_finite, query, 0).astype(dtype) * factor).astype(query.dtype)
    return operands._replace(query=jnp.where(is_finite, scaled, query))


def _read_soft_cap(value: Any) -> float | None:
    cap = None if value is None else scalars.real("logits_soft_cap", value)
    if cap is not None and cap <= 0:
        raise ArgumentError(f"logits_soft_cap must be positive, not {cap}. Pass None for no cap.")
    return cap


def read_window(window: Any) -> list[int | None]:
    bounds = window if isinstance(window, tuple | list) else (window, window)
    if len(bounds) != 2:
        raise ArgumentError(
            f"local_window_size must be an integer or a pair (left, right), not {window!r}."
        )
    sizes = [None if b is None else scalars.integer("local_window_size", b) for b in bounds]
    if any(size is not None and size < 0 for size in sizes):
        # -1 is "unbounded" in TransformerEngine and an empty window in jax.nn: guess neither.
        raise ArgumentError(
            f"local_window_size cannot be negative, but is {window!r}. Write None for a side "
            "without a bound."
        )
    return sizes
