"""Causal attention over packed rows."""

import te_compat


def attention(query, key, value, ids):
    return te_compat.fused_attention(query, key, value, ids, is_causal=True, max_segments_per_seq=4)
