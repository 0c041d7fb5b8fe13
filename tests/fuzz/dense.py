"""Dense attention and its gradients in float64. It shares no code with te_compat or its oracle."""

import numpy as np


def attention(s, arrays, visible):
    """The results and gradients by name, and how large the terms are that make up each sum."""
    x = {name: np.asarray(array).astype(np.float64) for name, array in arrays.items()}
    group = s.heads[0] // s.heads[1]
    query, key, value = x["query"], x["key"].repeat(group, 2), x["value"].repeat(group, 2)
    scale = x.get("scale", s.head_sizes[0] ** -0.5 if s.scale is None else s.scale)
    products = _product("bqhd,bkhd->bhqk", query, key)
    logits, slope = products * scale, 1
    if s.soft_cap:
        logits = s.soft_cap * np.tanh(logits / s.soft_cap)
        slope = 1 - (logits / s.soft_cap) ** 2

    bias = np.where(visible, x.get("bias", 0) + np.zeros_like(logits), -np.inf)
    sees = np.isfinite(bias).any(axis=3, keepdims=True)
    sinks = x.get("sinks", np.full(s.heads[0], -np.inf))[:, None, None]
    # The largest bias is set aside, since a huge one would swallow the logits.
    shift = np.where(sees, np.maximum(bias.max(axis=3, keepdims=True), sinks), 0)
    terms, sunk = np.exp(logits + (bias - shift)), np.exp(sinks - shift)
    total = np.where(sees, terms.sum(axis=3, keepdims=True) + sunk, 1)
    weights, sunk = terms / total, sees * sunk / total

    d_weights = _product("bqhd,bkhd->bhqk", x["d_output"], value)
    d_lse = s.lse * x["d_lse"].swapaxes(1, 2)[..., None]
    rest = d_lse - (weights * d_weights).sum(axis=3, keepdims=True)
    d_logits = weights * (d_weights + rest)
    sizes = weights * (np.abs(d_weights) + np.abs(rest))

    def by_key_head(array):
        return array.reshape(*array.shape[:2], -1, group, array.shape[3]).sum(axis=3)

    results = {
        "output": _product("bhqk,bkhd->bqhd", weights, value),
        "lse": np.where(sees, np.log(total) + shift, -np.inf)[..., 0].swapaxes(1, 2),
        "max_logit": (logits + bias).max(axis=(0, 2, 3)),
        "query": _product("bhqk,bkhd->bqhd", d_logits * slope * scale, key),
        "key": by_key_head(_product("bhqk,bqhd->bkhd", d_logits * slope * scale, query)),
        "value": by_key_head(_product("bhqk,bqhd->bkhd", weights, x["d_output"])),
        "sinks": (sunk * rest).sum(axis=(0, 2, 3)),
        "scale": (d_logits * slope * products).sum(),
    }
    shared = tuple(axis for axis, size in enumerate(np.shape(x.get("bias"))) if size == 1)
    results["bias"] = d_logits.sum(axis=shared, keepdims=True)
    magnitudes = {
        "bias": np.sqrt((sizes**2).sum(axis=shared)).max(),
        "sinks": np.sqrt(((sunk * sizes.sum(axis=3, keepdims=True)) ** 2).sum(axis=(0, 2))).max(),
        "scale": np.sqrt(((sizes * products).sum(axis=3) ** 2).sum()),
    }
    return results, magnitudes


def _product(axes, left, right):
    return np.einsum(axes, left, right, optimize=True)
