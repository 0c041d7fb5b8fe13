"""The input of a trial, and its right results. The input is of the sort that has shown faults."""

from typing import Any, NamedTuple

import numpy as np

from te_compat._src import reference
from te_compat._src.mask import Mask
from te_compat._src.segments.spans import Spans
from te_compat._src.te.kernel_call import KernelCall

_Row = tuple[list[int], list[int]]
"""The ids of a row's runs, and their lengths in a row of 256 tokens."""

# Documents cross a tile, have one token, and have padding before, between and after them. In
# cross-attention they have more or fewer keys than queries.
_KEYS: dict[str, list[_Row]] = {
    "packed": [([1, 2, 3, 4, 0], [131, 1, 9, 91, 24]), ([0, 1, 0, 2], [3, 37, 9, 207])],
    "padded": [([1], [256]), ([1, 0], [177, 79]), ([0], [256])],
    "full": [([1], [256])] * 2,
}
_QUERIES: dict[str, list[_Row]] = {
    "packed": [([1, 0, 2, 3, 4], [70, 5, 20, 1, 160]), ([2, 0], [150, 106])],
    "padded": [([1, 0], [200, 56]), ([1, 0], [131, 125]), ([0], [256])],
    "full": _KEYS["full"],
}
_SHIFT = 128
"""Some queries have all their logits this far from zero, where ``exp`` overflows."""


class Problem(NamedTuple):
    kind: KernelCall
    operands: dict[str, np.ndarray]
    cotangent: np.ndarray
    mask: Mask
    visible: np.ndarray
    """``bool[batch, q_length, kv_length]``"""

    def expected(self, dropout: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """The output, the gradients by their operands' names, and any log-sum-exp."""
        options = self.kind.options
        results = reference.attention(
            self.operands, self.visible, self.cotangent, options.scale, dropout=dropout
        )
        if options.returns_lse:
            results["lse"], _ = reference.statistics(self.operands, self.visible, options.scale)
        return results


def draw(kind: KernelCall) -> Problem:
    rng, options = np.random.default_rng(0), kind.options
    kv_ids = _ids(_KEYS[kind.layout][: kind.batch], kind.kv_length)
    q_ids = (
        kv_ids if kind.band.aligned else _ids(_QUERIES[kind.layout][: kind.batch], kind.q_length)
    )

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32).astype(kind.dtype)

    operands = {
        "query": normal(*q_ids.shape, kind.heads, kind.qk_dim),
        "key": normal(*kv_ids.shape, kind.kv_heads, kind.qk_dim),
        "value": normal(*kv_ids.shape, kind.kv_heads, kind.v_dim),
    }
    # The first coordinate adds one number to all logits of a query, which a softmax ignores.
    signs = np.resize([-1, 0, 1, 0, 0], operands["query"].shape[:3])
    operands["query"][..., 0] = signs * _SHIFT / 32 / options.scale
    operands["key"][..., 0] = 32
    if kind.has_bias:
        operands["bias"] = _bias(kind, normal(1, kind.heads, kind.q_length, kind.kv_length))
    if kind.has_sinks:
        operands["sinks"] = np.linspace(1, 5, kind.heads, dtype=np.float32)
    visible = reference.visibility(
        (q_ids, kv_ids),
        causal_alignment="bottom_right" if kind.band.bottom_right else "top_left",
        local_window_size=(kind.band.left, kind.band.right),
    )
    spans = None if kind.layout == "full" else _spans(q_ids, kv_ids, kind.slots)
    cotangent = normal(*q_ids.shape, kind.heads, kind.v_dim)
    return Problem(kind, operands, cotangent, Mask(kind.band, spans), visible)


def _ids(rows: list[_Row], length: int) -> np.ndarray:
    return np.array([np.repeat(*row) for row in rows])[:, np.arange(length) * 256 // length]


def _spans(q_ids: np.ndarray, kv_ids: np.ndarray, slots: int) -> Spans:
    fields: Any = np.zeros((4, len(q_ids), slots), np.int32)
    for row, (queries, keys) in enumerate(zip(q_ids, kv_ids, strict=True)):
        keys_by_id = {name: extent for name, *extent in reference.documents(keys)}
        for name, *extent in reference.documents(queries):
            if name in keys_by_id:
                fields[:, row, name - 1] = *extent, *keys_by_id[name]
    return Spans(*fields)


def _bias(kind: KernelCall, noise: np.ndarray) -> np.ndarray:
    """Minus infinity hides single keys and whole tiles, but never the diagonal."""
    row, _, query, key = np.ogrid[: kind.batch, :1, : kind.q_length, : kind.kv_length]
    hidden = ((query + key + row) % 3 == 0) | ((query >= 128) & (key < 128))
    hidden &= key != np.minimum(query, kind.kv_length - 1)
    bias = (
        np.where(hidden, -np.inf, 0) if kind.bias_is_mask else np.where(hidden[:1], -np.inf, noise)
    )
    return bias.astype(kind.dtype)
