"""What the example decoder can attend with. Each takes the limit, then query, key, value, ids."""

import jax
import jax.numpy as jnp

from harness import raw_te
from te_compat import fused_attention


def te_compat(limit, query, key, value, ids, **options):
    options |= dict(is_causal=True, max_segments_per_seq=limit)
    return fused_attention(query, key, value, ids, **options)


def no_limit(limit, *arguments):
    return te_compat(None, *arguments)


def with_constant(ids, limit, query, key, value, _traced_ids):
    return te_compat(limit, query, key, value, ids)


def dense(limit, query, key, value, ids, sinks=None, local_window_size=None):
    same = ids[:, None, :, None] == ids[:, None, None, :]
    if sinks is None:
        options = dict(mask=same, is_causal=True, local_window_size=local_window_size)
        return jax.nn.dot_product_attention(query, key, value, **options)
    # A sink is one more key, of zeros, whose bias is the sink's logit.
    behind = jnp.arange(ids.shape[1])[:, None] - jnp.arange(ids.shape[1])
    same &= (behind >= 0) & (behind <= (local_window_size or [ids.shape[1]])[0])
    mask = jnp.pad(same, [(0, 0)] * 3 + [(0, 1)], constant_values=True)
    bias = jnp.pad(sinks.reshape(1, -1, 1, 1), [(0, 0)] * 3 + [(ids.shape[1], 0)])
    key, value = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (key, value))
    return jax.nn.dot_product_attention(query, key, value, bias=bias, mask=mask)


def dense_float32(limit, query, key, value, ids, **options):
    """As right as `dense`, and rounded differently."""
    return dense(limit, *map(jnp.float32, (query, key, value)), ids, **options).astype(query.dtype)


def no_boundaries(limit, query, key, value, ids, **options):
    """Wrong: each row is taken for one document."""
    return te_compat(None, query, key, value, None, **options)


def raw_without_positions(limit, query, key, value, ids, positions=None):
    """Raw TransformerEngine, left to make its own positions. Ids must be 1, 2, 3."""
    fields = dict(segment_ids=ids, segment_pos=positions)
    descriptor = raw_te.make_descriptor("from_segment_ids_and_pos", **fields)
    return raw_te.fused_attn(dict(query=query, key=key, value=value), descriptor, limit)


def raw(limit, query, key, value, ids):
    positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
    return raw_without_positions(limit, query, key, value, ids, positions)
