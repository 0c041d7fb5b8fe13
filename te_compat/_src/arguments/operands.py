"""Checking and normalising the array arguments of `fused_attention`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_compat._src.call import Operands
from te_compat.errors import ArgumentError, ArgumentTypeError

_RAW_KEYS = {(2,): "threefry2x32", (4,): "rbg"}


def read_operands(
    query: Any,
    key: Any,
    value: Any,
    *,
    bias: Any,
    sinks: Any,
    dropout_key: Any,
    dropout_rate: float,
) -> Operands:
    query, key, value = _floats("query", query), _floats("key", key), _floats("value", value)
    _check_qkv(query, key, value)
    heads = query.shape[2]
    if bias is not None:
        bias = _like_logits("bias", _floats("bias", bias, "Pass a bool mask as mask."), query, key)
    if sinks is not None:
        sinks = _floats("sinks", sinks)
        if sinks.shape != (heads,):
            raise ArgumentError(
                f"sinks must hold one logit a query head, shape ({heads},), not {sinks.shape}."
            )
    if dropout_key is not None:
        dropout_key = _read_key(dropout_key)
    elif dropout_rate:
        raise ArgumentError(
            f"dropout_rate={dropout_rate} needs a dropout_key, such as jax.random.key(0). "
            "To evaluate without dropout, pass dropout_rate=0."
        )
    seed = jax.random.bits(dropout_key, (2,), jnp.uint32) if dropout_rate else None
    return Operands(query, key, value, bias, sinks, seed)


def read_dense_mask(mask: Any, operands: Operands) -> jax.Array | None:
    if mask is None:
        return None
    return _like_logits("mask", _bools(mask), operands.query, operands.key)


def _array(name: str, value: Any) -> jax.Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} must be an array, not {type(value).__name__}.") from error
    if not all(isinstance(size, int) for size in array.shape):
        raise ArgumentError(
            f"{name} has the symbolic shape {array.shape}, but attention is built for fixed sizes. "
            "Export one program for each shape."
        )
    return array


def _floats(name: str, value: Any, suggestion: str = "Cast it with astype.") -> jax.Array:
    array = _array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ArgumentTypeError(f"{name} must have a float dtype, not {array.dtype}. {suggestion}")
    return array


def _bools(value: Any) -> jax.Array:
    mask = _array("mask", value)
    if mask.dtype != bool:
        raise ArgumentTypeError(
            f"mask must be bool, with True where a key is seen, not {mask.dtype}. Write mask != 0 "
            "for a mask of ones and zeros, and pass an additive mask as bias. As flax's "
            "attention_fn, use te_compat.flax.attention_fn."
        )
    return mask


def _check_qkv(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    found = f"Found query {query.shape}, key {key.shape} and value {value.shape}."
    if any(array.ndim != 4 or 0 in array.shape for array in (query, key, value)):
        raise ArgumentError(
            "query, key and value must be [batch, length, heads, head_dim] with no empty axis. "
            f"{found} All three may leave out the batch. Map over further axes with jax.vmap."
        )
    rules = {
        "query and key must have the same batch": query.shape[0] == key.shape[0],
        "key and value must have the same batch, length and heads": key.shape[:3]
        == value.shape[:3],
        "query and key must have the same head_dim": query.shape[3] == key.shape[3],
        "query's heads must be a multiple of key's": query.shape[2] % key.shape[2] == 0,
    }
    for rule, holds in rules.items():
        if not holds:
            raise ArgumentError(f"In [batch, length, heads, head_dim], {rule}. {found}")
    if not query.dtype == key.dtype == value.dtype:
        raise ArgumentTypeError(
            f"query, key and value must have one dtype, not {query.dtype}, {key.dtype} and "
            f"{value.dtype}. Cast them with astype."
        )


def _like_logits(name: str, array: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
    batch, q_length, heads, _ = query.shape
    logits = batch, heads, q_length, key.shape[1]
    shape = (1,) * (4 - array.ndim) + array.shape
    if array.ndim > 4 or any(n not in (1, full) for n, full in zip(shape, logits, strict=True)):
        hint = " Add the axis of the heads with [:, None]." * (array.ndim == 3)
        raise ArgumentError(
            f"{name} must broadcast to [batch, heads, q_length, kv_length] = {logits}, "
            f"but has shape {array.shape}.{hint}"
        )
    return array.reshape(shape)


def _read_key(key: Any) -> jax.Array:
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return jnp.asarray(key)
        if key.dtype == np.uint32 and key.shape in _RAW_KEYS:
            return jax.random.wrap_key_data(jnp.asarray(key), impl=_RAW_KEYS[key.shape])
        found = f"{key.dtype}{list(key.shape)}"
    else:
        found = type(key).__name__
    raise ArgumentTypeError(
        f"dropout_key must be one key, from jax.random.key or jax.random.PRNGKey, not {found}."
    )
