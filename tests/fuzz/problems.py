"""From a draw to a valid call: its settings, its arrays, and the keys that each query sees.

Nothing here uses te_compat. Tokens are in their original order.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from harness import structure
from tests.fuzz.draws import PLAINEST

MOST_DOCUMENTS = 3


def settle(chosen):
    """All choices, with those made plain that the others leave no room for."""
    s = SimpleNamespace(**PLAINEST | chosen)
    _settle_places(s)
    # Only inside a program can an axis be sharded that its devices do not divide.
    s.uneven = s.uneven and s.mesh in ("auto", "in context") and s.transform != "eager"
    if s.uneven:
        s.batch -= s.batch == 4
        s.q_length -= s.q_length > 1 and not s.strategy
    s.kv_length = s.kv_length or s.q_length
    s.is_cross = s.kv_length != s.q_length and not s.queries_in_a_cache
    if s.implementation == "te":
        s.soft_cap, s.dtype = None, s.dtype.replace("float32", "bfloat16")
    if s.entry != "fused_attention":
        s.lse, s.max_logit = False, s.max_logit and s.entry == "layer"
    if s.entry == "attention_fn" and s.q_length == 1:  # With a mask it would be decoding.
        s.mask = None
    if s.entry == "layer":
        _settle_layer(s)
    _settle_devices(s)
    if s.mesh in ("shard_map", "partial shard_map") or s.bad_row:
        s.traced = True
    if s.ids == "holes" and (s.traced or s.segments != "ids" or s.lengths):
        s.ids = "any values"
    if s.entry == "layer" and s.segments == "ids" and s.ids in ("from 0", "left padding"):
        s.segments = "descriptor"  # The layer has no pad_id.
    if s.strategy and s.order == "mirrored" and s.segments:
        s.segments = "ids"  # A descriptor of packed rows has no such order.
        s.ids = s.ids if s.entry != "layer" else "any values"
    s.is_dense = s.entry == "layer" and s.mask is not None
    s.bad_row = s.bad_row and bool(s.segments) and s.batch > 1 < s.q_length and not s.is_dense
    if s.bad_row:  # A concrete one would raise.
        s.limit, s.transform = MOST_DOCUMENTS, s.transform.replace("eager", "jit")
    return s


def _settle_places(s):
    s.runs = (s.structure or "").split()
    if s.runs or s.queries_in_a_cache:
        s.entry, s.alignment = s.entry.replace("layer", "fused_attention"), None
    if s.runs:
        s.is_causal, s.kv_length = True, None
    if s.queries_in_a_cache:
        s.q_length, s.kv_length = s.queries_in_a_cache, s.kv_length or 288
        s.segments = s.segments and ("ids" if s.strategy else s.segments)


def _settle_layer(s):
    s.soft_cap, s.scale = None, None if s.scale == "learned" else s.scale
    if s.lengths:  # The layer takes them as a mask.
        s.mask = s.mask or "padding"
    if s.q_length == 1 and (s.is_causal or s.window):
        s.is_causal, s.alignment = True, "bottom_right"
    if not s.is_causal:
        s.alignment = "top_left"


def _settle_devices(s):
    needs = {"explicit": (0, 6), "partial shard_map": (0, 6)}.get(s.mesh, (0,))
    if jax.device_count() < 8 or jax.__version_info__ < needs:
        s.mesh = None
    if s.mesh in ("shard_map", "partial shard_map"):
        s.strategy, s.max_logit = None, False
    is_shared = s.sinks or (s.bias or "").startswith("1")
    if s.mesh == "partial shard_map" and is_shared and "heads" in s.sharded:
        # XLA cannot sum a sharded gradient over a mapped axis of size 1, even that of x * weights.
        s.sharded = "batch and heads" if s.batch > 1 else "batch"
    chunks = s.ranks * (1 + (s.order in ("mirrored", "wide stripes")))
    s.keys_are_dealt_out = s.kv_length % chunks == 0
    if s.q_length % chunks or not (s.keys_are_dealt_out or s.strategy == "all_to_all"):
        s.strategy = None
    if s.mesh == "explicit" or s.mesh == "partial shard_map":
        s.transform = s.transform.replace("eager", "jit")


def draw_arrays(s, seed):
    """What has a gradient, what has none, and the cotangents. Each row has a stream of its own,
    and row 0 the same for every `seed`."""
    rows = [_draw_row(s, np.random.default_rng([s.data, n, n and seed]), n) for n in range(s.batch)]
    shared = {"bias": s.bias and s.bias[0] == "1", "mask": s.mask and s.mask[0] == "1"}
    arrays = {
        name: np.stack([row[name] for row in rows[: 1 if shared.get(name) else None]])
        for name in rows[0]
    }
    if s.sinks:
        arrays["sinks"] = np.random.default_rng(s.data).normal(2, 1, s.heads[0]).astype(np.float32)
    if s.scale == "learned":
        arrays["scale"] = np.float32(0.2)
    return arrays


def _draw_row(s, rng, index):
    (heads, kv_heads), (qk_dim, v_dim), dtype = s.heads, s.head_sizes, jnp.dtype(s.dtype)

    def like_logits(axes):
        sizes = heads, s.q_length, s.kv_length
        return [1 if axis == "1" else size for axis, size in zip(axes[1:], sizes, strict=True)]

    row = {
        "query": rng.normal(size=(s.q_length, heads, qk_dim)).astype(dtype),
        "key": rng.normal(size=(s.kv_length, kv_heads, qk_dim)).astype(dtype),
        "value": rng.normal(size=(s.kv_length, kv_heads, v_dim)).astype(dtype),
        "d_output": rng.normal(size=(s.q_length, heads, v_dim)).astype(dtype),
        "d_lse": rng.normal(size=(s.q_length, heads)).astype(np.float32),
    }
    is_bad = s.bad_row and index == 1
    if s.queries_in_a_cache:
        row["kv_documents"] = _documents(s, rng, s.kv_length, is_bad)
        row["query_offset"] = at = np.int32(rng.integers(s.kv_length - s.q_length + 1))
        row["q_documents"] = row["kv_documents"][at : at + s.q_length]
    else:
        row["q_documents"] = _documents(s, rng, s.q_length, is_bad)
        row["kv_documents"] = _documents(s, rng, s.kv_length) if s.is_cross else row["q_documents"]
    for name in s.runs:
        (row[name],) = structure.random_runs(
            rng, row["kv_documents"][None], as_branches=name == "branches"
        )
    ends = [np.int32(rng.integers(n // 2, n + 1)) for n in (s.q_length, s.kv_length)]
    row["q_end"] = ends[0] if s.lengths in ("both", "queries") else np.int32(s.q_length)
    row["kv_end"] = (
        ends[s.kv_length != s.q_length] if s.lengths in ("both", "keys") else np.int32(s.kv_length)
    )
    if s.bias:
        row["bias"] = _bias(s, rng, like_logits(s.bias))
    if s.mask not in (None, "padding"):
        row["mask"] = rng.random(like_logits(s.mask)) < rng.choice([1, 0.95, 0.6])
    return row


def _documents(s, rng, length, is_bad=False):
    """Each token's document, counted from 1, with 0 at padding."""
    if not s.segments or length == 1:
        return np.ones(length, np.int32)
    count = 1 if s.ids == "one document" else rng.integers(1, MOST_DOCUMENTS + 1)
    runs = [0] * (s.ids == "left padding")
    for number in range(1, 1 + (MOST_DOCUMENTS + 1 if is_bad else count)):
        runs += [number] + [0, number] * (s.ids == "holes")
        runs += [0] * (s.ids != "1 2 3" and rng.random() < 0.4)
    runs += [0] * (rng.random() < 0.7)
    cuts = np.sort(rng.choice(length - 1, len(runs) - 1, replace=False)) + 1
    return np.repeat(runs, np.diff([0, *cuts, length])).astype(np.int32)


def _bias(s, rng, shape):
    bias = rng.normal(size=shape)
    if s.bias_values == "float32":
        return (bias + 300).astype(np.float32)
    if s.bias_values != "small":
        hidden = -np.inf if s.bias_values == "-inf" else float(jnp.finfo(s.dtype).min)
        bias = np.where(np.arange(shape[2]) < rng.integers(shape[2] // 2 + 1), hidden, bias)
    return bias.astype(jnp.dtype(s.dtype))


def ids_of(s, documents):
    """The ids that a loader would give for these documents, and the `pad_id` to pass."""
    values, pad_id = {
        "any values": ([-1, 900001, 7, 2**31 - 1, 3], None),
        "from 0": ([-1, 0, 1, 2, 3], -1),
        "left padding": ([0, 1, 2, 3, 4], 0),
    }.get(s.ids, ([0, 1, 2, 3, 4], None))
    return np.int32(values)[documents], pad_id


def real_documents(arrays):
    """Of the queries and of the keys, with the tokens past the lengths as padding."""
    sides = (arrays["q_documents"], arrays["q_end"]), (arrays["kv_documents"], arrays["kv_end"])
    return [np.where(np.arange(x.shape[1]) < end[:, None], x, 0) for x, end in sides]


def allowed(arrays):
    """``bool[batch, heads or 1, q, kv]``: what documents, lengths and the mask allow."""
    queries, keys = real_documents(arrays)
    same = (queries[:, :, None] == keys[:, None]) & (keys[:, None] > 0)
    return same[:, None] & arrays.get("mask", True)


def visible(s, arrays):
    """What is allowed and lies in the band around its diagonal."""
    everything = allowed(arrays)
    left, right = s.window or (None, None)
    right = 0 if s.is_causal else right
    if s.runs or s.queries_in_a_cache:
        runs = map(arrays.get, ("bidirectional", "branches"))
        whole = structure.whole_rows(arrays["kv_documents"], (left, right), *runs)
        own = structure.from_offset(whole, arrays.get("query_offset", 0), s.q_length)
        return everything & own[:, None]
    queries, keys = real_documents(arrays)
    if s.is_dense:  # The layer has one diagonal for each row.
        queries, keys = everything.any(axis=(1, 3)), everything.any(axis=(1, 2))
    ahead = np.zeros((s.batch, 1, s.q_length, s.kv_length), int)
    corner = -1 if s.alignment == "bottom_right" else 0
    for row in range(s.batch):
        for number in set(queries[row]) & set(keys[row]) - {0}:
            i, j = np.flatnonzero(queries[row] == number), np.flatnonzero(keys[row] == number)
            shift = 0 if s.is_dense and not corner else j[corner] - i[corner]
            ahead[row, 0, i] = np.arange(s.kv_length) - i[:, None] - shift
    return everything & (left is None or ahead >= -left) & (right is None or ahead <= right)
