"""The public helpers of TransformerEngine's attention module, in every release's spelling."""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp

from te_compat._src.context_parallel.settings import ContextParallel
from te_compat._src.layers import te_fields
from te_compat._src.mask import Band
from te_compat.errors import ArgumentError


def reorder_causal_load_balancing(
    *,
    tensor: Any,
    strategy: Any = None,
    cp_size: int,
    tensor_format: Any = None,
    seq_dim: int | None = None,
    stripe_size: int | None = None,
) -> Any:
    order = _order(strategy, cp_size, stripe_size)
    return order.reorder(tensor, seq_dim=_axis(tensor_format, seq_dim))


def inverse_reorder_causal_load_balancing(
    *,
    tensor: Any,
    strategy: Any = None,
    cp_size: int,
    tensor_format: Any = None,
    seq_dim: int | None = None,
    stripe_size: int | None = None,
) -> Any:
    order = _order(strategy, cp_size, stripe_size)
    return order.restore(tensor, seq_dim=_axis(tensor_format, seq_dim))


def _order(strategy: Any, size: int, stripe_size: int | None) -> ContextParallel:
    """Before 2.2 there is no strategy, and the order is that of chunks."""
    name = te_fields.word("strategy", strategy or "dualchunkswap", "dualchunkswap", "striped")
    stripe = 1 if stripe_size is None else stripe_size
    layout: Any = "thd" if name == "striped" else "bshd"
    return ContextParallel("any", size, layout=layout, stripe_size=stripe)


def _axis(tensor_format: Any, seq_dim: int | None) -> int:
    if (tensor_format is None) == (seq_dim is None):
        raise ArgumentError("Pass either seq_dim or, as before TE 2.2, tensor_format.")
    if seq_dim is not None:
        return seq_dim
    return int(te_fields.word("tensor_format", tensor_format, "bshd", "sbhd", "thd") == "bshd")


def run_starts(ids: Any) -> jax.Array:
    """For each token, the index at which its run of equal ids starts."""
    ids = jnp.asarray(ids)
    column = jnp.broadcast_to(jnp.arange(ids.shape[-1], dtype=jnp.int32), ids.shape)
    opens = ids != jnp.roll(ids, 1, axis=-1)
    return jax.lax.cummax(jnp.where(opens, column, 0), axis=ids.ndim - 1)


def run_length_fill(segment_ids: Any) -> jax.Array:
    """For each token the length of its run, and 0 at padding."""
    ids = jnp.asarray(segment_ids)
    stops = ids.shape[-1] - run_starts(ids[..., ::-1])[..., ::-1]
    return jnp.where(ids == 0, 0, stops - run_starts(ids))


def run_length_fill_flattened(segment_ids_flattened: Any) -> jax.Array:
    return run_length_fill(segment_ids_flattened)


def make_swa_mask(*args: Any, **kwargs: Any) -> jax.Array:
    """1 where a window shows a key. It took two lengths before 2.1, and positions since."""
    takes_lengths = "max_seqlen_q" in kwargs or (args and isinstance(args[0], Integral))
    return (_window_by_lengths if takes_lengths else _window_by_positions)(*args, **kwargs)


def _window_by_lengths(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    window_size: Any = None,
    attn_mask_type: Any = "no_mask",
    dtype: Any = jnp.float32,
) -> jax.Array:
    is_shifted = te_fields.mask_options(attn_mask_type, None).alignment == "bottom_right"
    queries = jnp.arange(max_seqlen_q) + is_shifted * (max_seqlen_kv - max_seqlen_q)
    return _window_by_positions(queries, jnp.arange(max_seqlen_kv), window_size, dtype)[0]


def _window_by_positions(
    segment_pos_q: Any,
    segment_pos_kv: Any,
    window_size: Any = None,
    dtype: Any = jnp.float32,
    segment_ids_q: Any = None,
    segment_ids_kv: Any = None,
) -> jax.Array:
    """With ids, the diagonal is bottom-right and only the left bound counts."""
    left, right = te_fields.mask_options("no_mask", window_size).window
    queries, keys = jnp.asarray(segment_pos_q), jnp.asarray(segment_pos_kv)
    if segment_ids_q is not None and segment_ids_kv is not None:
        queries, keys = (
            queries - run_length_fill(segment_ids_q),
            keys - run_length_fill(segment_ids_kv),
        )
        right = None
    ahead = keys[..., None, None, :] - queries[..., None, :, None]
    return jnp.broadcast_to(Band(left, right).holds(ahead), ahead.shape).astype(dtype)
