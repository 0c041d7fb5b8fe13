"""Dense attention in NumPy, to check the implementations against. It shares no code with them."""

import itertools
from typing import Any

import numpy as np


def documents(row: Any, pad_id: int = 0) -> list[tuple[Any, int, int]]:
    """The id, start and length of each run of equal ids, which goes on after padding."""
    found: list[tuple[Any, int, int]] = []
    start = 0
    for value, run in itertools.groupby(np.asarray(row).tolist()):
        length = len(list(run))
        if value != pad_id and value >= 0:
            first = found.pop()[1] if found and found[-1][0] == value else start
            found.append((value, first, start + length - first))
        start += length
    return found


def visibility(
    segments: Any,
    *,
    pad_id: int = 0,
    is_causal: bool = False,
    causal_alignment: str = "top_left",
    local_window_size: Any = None,
) -> np.ndarray:
    """``bool[batch, q_length, kv_length]``: which keys each query sees."""
    is_cross = isinstance(segments, tuple)
    q_ids, kv_ids = map(np.asarray, segments if is_cross else (segments, segments))
    window = local_window_size
    left, right = window if isinstance(window, tuple) else (window, window)
    visible = np.zeros((*q_ids.shape, kv_ids.shape[1]), bool)
    for row, (q_row, kv_row) in enumerate(zip(q_ids, kv_ids, strict=True)):
        keys_by_id = {value: extent for value, *extent in documents(kv_row, pad_id)}
        for value, start, length in documents(q_row, pad_id):
            kv_start, kv_length = keys_by_id.get(value, (0, 0)) if is_cross else (start, length)
            ahead = np.arange(kv_length) - np.arange(length)[:, None]
            if causal_alignment == "bottom_right":
                ahead -= kv_length - length
            block = (ahead <= 0) | (not is_causal)
            if left is not None:
                block &= ahead >= -left
            if right is not None:
                block &= ahead <= right
            visible[row, start : start + length, kv_start : kv_start + kv_length] = block
    q_real, kv_real = ((ids != pad_id) & (ids >= 0) for ids in (q_ids, kv_ids))
    return visible & q_real[:, :, None] & kv_real[:, None]


def _logits(
    given: dict[str, np.ndarray], scale: float | None, soft_cap: float | None
) -> tuple[np.ndarray, Any]:
    """``[batch, heads, q, kv]``, less the bias, and their derivative by query times key."""
    query, key = given["query"], given["key"]
    scale = query.shape[3] ** -0.5 if scale is None else scale
    key = key.repeat(query.shape[2] // key.shape[2], 2)
    logits, slope = query.swapaxes(1, 2) @ key.transpose(0, 2, 3, 1) * scale, scale
    if soft_cap is not None:
        squashed = np.tanh(logits / soft_cap)
        logits, slope = soft_cap * squashed, scale * (1 - squashed**2)
    return logits, slope


def _in_float32(operands: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.asarray(array).astype(np.float32) for name, array in operands.items()}


def _for_each_head(visible: np.ndarray) -> np.ndarray:
    return visible if visible.ndim == 4 else visible[:, None]


def statistics(
    operands: dict[str, Any],
    visible: np.ndarray,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The log-sum-exp, ``[batch, q_length, heads]``, and each head's largest logit."""
    given = _in_float32(operands)
    logits = _logits(given, scale, soft_cap)[0].astype(np.float64) + given.get("bias", 0)
    logits = np.where(_for_each_head(visible), logits, -np.inf)
    lse = np.logaddexp.reduce(logits.swapaxes(1, 2), axis=3)
    lse = np.where(lse == -np.inf, lse, np.logaddexp(lse, given.get("sinks", -np.inf)))
    return lse, logits.max(axis=(0, 2, 3))


def attention(
    operands: dict[str, Any],
    visible: np.ndarray,
    d_output: Any,
    scale: float | None = None,
    soft_cap: float | None = None,
    dropout: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """The ``"output"``, and under each operand's name its gradient, all in float32.

    `operands` has ``"query"``, ``"key"`` and ``"value"``, and may have ``"bias"`` and ``"sinks"``.
    `visible` is ``[batch, q_length, kv_length]``, or has an axis for the heads after the batch.
    `dropout` has a factor for each weight, as ``[batch, heads, q_length, kv_length]``.
    """
    given = _in_float32(operands)
    heads, kv_heads = given["query"].shape[2], given["key"].shape[2]
    query, d_output = (
        np.asarray(x).astype(np.float32).swapaxes(1, 2) for x in (given["query"], d_output)
    )
    key, value = (given[x].repeat(heads // kv_heads, 2).swapaxes(1, 2) for x in ("key", "value"))

    logits, slope = _logits(given, scale, soft_cap)
    logits = np.where(_for_each_head(visible), logits + given.get("bias", 0), -np.inf)
    sinks = given.get("sinks", np.full(heads, -np.inf, np.float32))[:, None, None]
    peak = np.maximum(logits.max(axis=3, keepdims=True), sinks)
    peak[np.isinf(peak)] = 0
    weights, sunk = np.exp(logits - peak), np.exp(sinks - peak)
    total = np.maximum(weights.sum(axis=3, keepdims=True) + sunk, 1)
    weights, sunk = weights / total, sunk / total

    kept, d_weights = weights, d_output @ value.swapaxes(2, 3)
    if dropout is not None:
        kept, d_weights = weights * dropout, d_weights * dropout
    mean = (weights * d_weights).sum(axis=3, keepdims=True)
    d_logits = weights * (d_weights - mean)

    def shared(gradient: np.ndarray) -> np.ndarray:
        grouped = gradient.reshape(len(gradient), kv_heads, -1, *gradient.shape[2:])
        return np.asarray(grouped.sum(axis=2).swapaxes(1, 2))

    results = {
        "output": (kept @ value).swapaxes(1, 2),
        "query": (d_logits * slope @ key).swapaxes(1, 2),
        "key": shared((d_logits * slope).swapaxes(2, 3) @ query),
        "value": shared(kept.swapaxes(2, 3) @ d_output),
    }
    if "bias" in given:
        shape = given["bias"].shape
        shared_axes = tuple(
            axis for axis, n in enumerate((1,) * (4 - len(shape)) + shape) if n == 1
        )
        results["bias"] = d_logits.sum(axis=shared_axes).reshape(shape)
    if "sinks" in given:
        results["sinks"] = -(sunk * mean).sum(axis=(0, 2, 3))
    return results
