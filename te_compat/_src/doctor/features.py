"""Checks which calls `fused_attention` accepts here, and whether one gives the right numbers."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from te_compat import fused_attention
from te_compat._src import self_check
from te_compat._src.plan import recorded_plans

_BATCH, _LENGTH, _HEADS = 2, 256, 4
_PACKED: dict[str, Any] = {"max_segments_per_seq": 4, "is_causal": True, "implementation": "te"}
_RUNS = np.tile(np.arange(_LENGTH) // 100, (_BATCH, 1))


class Feature(NamedTuple):
    name: str
    options: tuple[tuple[str, Any], ...] = ()
    extra_operand: Literal["dropout_key", "sinks", "bias", "mask"] | None = None
    id_arrays: int = 1
    """How many arrays of segment ids it has: 0 unpacked, 1 packed, 2 for cross-attention."""
    kv_heads: int = _HEADS
    head_sizes: tuple[int, int] = 64, 64
    """Of queries and keys, and of values."""
    dtype: str = "bfloat16"
    queries: int = _LENGTH
    keys: int = _LENGTH
    is_required: bool = False
    """Whether the doctor fails without it."""


FEATURES = (
    Feature("packed attention", is_required=True),
    Feature("unpacked attention", id_arrays=0),
    Feature("padded rows", (("key_value_seq_lengths", [_LENGTH, 99]),), id_arrays=0),
    Feature("one query, unpacked", (("is_causal", False),), id_arrays=0, kv_heads=1, queries=1),
    Feature("float16", dtype="float16"),
    Feature("fewer key heads", kv_heads=2),
    Feature("sliding window", (("local_window_size", (32, 0)),)),
    Feature("two-sided window", (("local_window_size", (32, 32)), ("is_causal", False))),
    Feature("cross-attention", (("is_causal", False),), id_arrays=2),
    Feature("bottom-right alignment", (("causal_alignment", "bottom_right"),), id_arrays=2),
    Feature("dropout", (("dropout_rate", 0.1),), extra_operand="dropout_key"),
    Feature("sinks", extra_operand="sinks"),
    Feature("bias, unpacked", extra_operand="bias", id_arrays=0),
    Feature("bias", extra_operand="bias"),
    Feature("dense mask", extra_operand="mask"),
    Feature("mask over keys", (("mask", np.arange(_LENGTH) % 3 > 0),)),
    Feature("blocks and branches", (("bidirectional", _RUNS), ("branches", _RUNS))),
    Feature("decoding", (("query_offset", 300),), kv_heads=1, queries=1, keys=2 * _LENGTH),
    Feature("log-sum-exp", (("return_residual", True),)),
    Feature("largest logit", (("return_max_logit", True),)),
    Feature("head size 72", head_sizes=(72, 72)),
    Feature("head size 128", head_sizes=(128, 128)),
    Feature("head size 256", head_sizes=(256, 256)),
    Feature("head sizes 192 and 128", head_sizes=(192, 128)),
)


def plan(feature: Feature, backward: bool) -> str | None:
    """Have TransformerEngine and cuDNN plan the kernels, or raise. Only trials run.

    Returns the polyfills that the call needs, in words.
    """
    shapes: dict[str, tuple[int, ...]] = {
        "query": (_BATCH, feature.queries, _HEADS, feature.head_sizes[0]),
        "key": (_BATCH, feature.keys, feature.kv_heads, feature.head_sizes[0]),
        "value": (_BATCH, feature.keys, feature.kv_heads, feature.head_sizes[1]),
    }
    if feature.extra_operand == "sinks":
        shapes["sinks"] = (_HEADS,)
    elif feature.extra_operand == "bias":
        shapes["bias"] = (1, _HEADS, _LENGTH, _LENGTH)
    operands = {k: jax.ShapeDtypeStruct(shape, feature.dtype) for k, shape in shapes.items()}

    def total(operands: dict[str, Any], ids: list[jax.Array]) -> jax.Array:
        options = _PACKED | dict(feature.options)
        if feature.extra_operand == "dropout_key":
            options["dropout_key"] = jax.random.key(0)
        elif feature.extra_operand == "mask":
            options["mask"] = jnp.ones((_LENGTH, _LENGTH), bool)
        segments = (None, *ids[:1], tuple(ids))[feature.id_arrays]
        results = fused_attention(**(operands | options), segments=segments)
        return jax.tree.leaves(results)[0].sum()

    ids = [jax.ShapeDtypeStruct((_BATCH, feature.keys), jnp.int32)] * feature.id_arrays
    with recorded_plans() as plans:
        jax.eval_shape(jax.grad(total) if backward else total, operands, ids)
    return " and ".join(plans[0].polyfills) or None


def errors_against_oracle() -> dict[str, float]:
    """Run both passes on the default device. Each error is relative to the largest true value."""
    # The ids are out of order, with padding inside a row and a document of one token.
    ids = np.array(
        [np.repeat([7, 3, 0, 9], [100, 1, 27, 128]), np.repeat([2, 1, 0], [57, 150, 49])], np.int32
    )
    noise = np.random.default_rng(0).normal(size=(4, _BATCH, _LENGTH, _HEADS, 64))
    arrays = noise.astype(jnp.bfloat16)
    return self_check.run(arrays, ids, max_segments_per_seq=4, implementation="te")[1]
