"""What the example decoder can attend with. Each takes the limit, then query, key, value, ids."""

import jax
import jax.numpy as jnp

from te_compat import fused_attention
from tests import raw_te


def te_compat(limit, query, key, value, ids):
    return fused_attention(query, key, value, ids, is_causal=True, max_segments_per_seq=limit)


def no_limit(limit, *arguments):
    return te_compat(None, *arguments)


def with_constant(ids, limit, query, key, value, _traced_ids):
    return te_compat(limit, query, key, value, ids)


def dense(limit, query, key, value, ids):
    same = ids[:, None, :, None] == ids[:, None, None, :]
    return jax.nn.dot_product_attention(query, key, value, mask=same, is_causal=True)


def dense_float32(limit, query, key, value, ids):
    """As right as `dense`, and rounded differently."""
    return dense(limit, *map(jnp.float32, (query, key, value)), ids).astype(query.dtype)


def no_boundaries(limit, query, key, value, ids):
    """Wrong: each row is taken for one document."""
    return te_compat(None, query, key, value, None)


def raw_without_positions(limit, query, key, value, ids, positions=None):
    """Raw TransformerEngine, left to make its own positions. Ids must be 1, 2, 3."""
    fields = dict(segment_ids=ids, segment_pos=positions)
    descriptor = raw_te.make_descriptor("from_segment_ids_and_pos", **fields)
    return raw_te.fused_attn(dict(query=query, key=key, value=value), descriptor, limit)


def raw(limit, query, key, value, ids):
    positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
    return raw_without_positions(limit, query, key, value, ids, positions)
