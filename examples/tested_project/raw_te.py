"""The same attention on TransformerEngine itself, as one would have written it for 2.11.

It breaks on 2.12. To see that: te-compat run --te 2.11-2.12 raw_te.py
"""

import jax.numpy as jnp
from transformer_engine.jax.attention import SequenceDescriptor
from transformer_engine.jax.flax import DotProductAttention
from transformer_engine.jax.sharding import MeshResource, global_shard_guard


def attention(query, key, value, ids):
    layer = DotProductAttention(
        head_dim=query.shape[3],
        num_attention_heads=query.shape[2],
        num_gqa_groups=key.shape[2],
        attn_mask_type="padding_causal",
        qkv_layout="thd_thd_thd",
        max_segments_per_seq=4,
        transpose_batch_sequence=False,
        dtype=query.dtype,
    )
    documents = SequenceDescriptor.from_segment_ids_and_pos(ids)
    with global_shard_guard(MeshResource()):
        return layer.apply({}, query, key, value, documents)


if __name__ == "__main__":
    x = jnp.ones((1, 8, 2, 64), jnp.bfloat16)
    print(attention(x, x, x, jnp.array([[1, 1, 1, 2, 2, 2, 2, 0]])).shape)
