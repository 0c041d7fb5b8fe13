"""What the example decoder can attend with. Each takes the limit, then query, key, value, ids."""

import jax
import jax.numpy as jnp

from te_compat import fused_attention
from tests import environment, raw_te


def te_compat(limit, query, key, value, ids):
    return fused_attention(query, key, value, ids, is_causal=True, max_segments_per_seq=limit)


def no_limit(limit, *arguments):
    return te_compat(None, *arguments)


def dense(limit, query, key, value, ids):
    same = ids[:, None, :, None] == ids[:, None, None, :]
    return jax.nn.dot_product_attention(query, key, value, mask=same, is_causal=True)


def dense_float32(limit, query, key, value, ids):
    """As right as `dense`, and rounded differently."""
    return dense(limit, *map(jnp.float32, (query, key, value)), ids).astype(query.dtype)


def no_boundaries(limit, query, key, value, ids):
    """Wrong: each row is taken for one document."""
    return te_compat(None, query, key, value, None)


def maxtext(limit, query, key, value, ids):
    """Raw TransformerEngine as MaxText once called it, with no positions. Ids must be 1, 2, 3."""
    row = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
    positions = None if environment.current.before("2.14") else row  # 2.14 refuses None.
    descriptor = raw_te.make_descriptor(
        "from_segment_ids_and_pos", segment_ids=ids, segment_pos=positions
    )
    return raw_te.fused_attn(dict(query=query, key=key, value=value), descriptor, limit)
