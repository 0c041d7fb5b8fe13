"""Checking the options that shape the compiled program."""

from typing import Any

from te_compat._src.arguments import scalars
from te_compat._src.call import Operands, Options
from te_compat.errors import ArgumentError


def read_dropout_rate(value: Any) -> float:
    rate = scalars.real("dropout_rate", value)
    if not 0 <= rate < 1:
        raise ArgumentError(f"dropout_rate must be at least 0 and less than 1, not {rate}.")
    return rate


def read_options(
    operands: Operands,
    *,
    is_causal: Any,
    causal_alignment: Any,
    local_window_size: Any,
    scale: Any,
    dropout_rate: float,
    checkpoint_name: str,
    aligned: bool,
) -> Options:
    """With `aligned`, every document has as many keys as queries."""
    alignment = scalars.choice("causal_alignment", causal_alignment, "top_left", "bottom_right")
    longest = max(operands.query.shape[1], operands.key.shape[1])
    left, right = (
        None if bound is None or bound >= longest - 1 else bound
        for bound in _read_window(local_window_size)
    )
    if scalars.flag("is_causal", is_causal):
        right = 0
    banded = (left, right) != (None, None)
    return Options(
        left=left,
        right=right,
        bottom_right=alignment == "bottom_right" and banded and not aligned,
        scale=operands.query.shape[3] ** -0.5 if scale is None else scalars.real("scale", scale),
        dropout_rate=dropout_rate,
        checkpoint_name=checkpoint_name,
    )


def _read_window(window: Any) -> list[int | None]:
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
