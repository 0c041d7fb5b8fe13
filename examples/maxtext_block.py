"""A MaxText-style attention block on te_compat: packed rows, a mesh and ring attention.

Run it as `python examples/maxtext_block.py`. It uses every device that JAX has; on a CPU, set
XLA_FLAGS=--xla_force_host_platform_device_count=4 to get several.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from te_compat import ContextParallel, check_segments, segment_descriptor
from te_compat.flax import DotProductAttention  # Was: from transformer_engine.jax.flax import ...

LENGTH, HEADS, HEAD_DIM, MAX_SEGMENTS = 256, 4, 64, 8
WINDOW = 32


def attention(query, key, value, segment_ids, positions, implementation=None):
    layer = DotProductAttention(
        head_dim=HEAD_DIM,
        num_attention_heads=HEADS,
        num_gqa_groups=HEADS,
        attn_mask_type="padding_causal",
        qkv_layout="THD_THD_THD",
        window_size=(WINDOW - 1, 0),  # (w, 0) sees w + 1 keys.
        max_segments_per_seq=MAX_SEGMENTS,
        context_parallel_axis="context",
        context_parallel_strategy="ring",
        context_parallel_causal_load_balanced=True,
        implementation=implementation,
    )
    # Was: SequenceDescriptor.from_segment_ids_and_pos(segment_ids, positions)
    descriptor = segment_descriptor(segment_ids, positions)
    layer = nnx.bridge.ToNNX(layer, rngs=nnx.Rngs(0))
    layer.lazy_init(query[:1], key[:1], value[:1], sequence_descriptor=descriptor)
    return layer(query, key, value, sequence_descriptor=descriptor)


def load():
    """Two packed rows of random tokens, as a data loader would make them."""
    lengths = [[100, 20, 130], [256]]
    ids, positions = np.zeros((2, len(lengths), LENGTH), np.int32)
    for row, sizes in enumerate(lengths):
        ids[row, : sum(sizes)] = np.arange(1, len(sizes) + 1).repeat(sizes)
        positions[row, : sum(sizes)] = np.concatenate([np.arange(size) for size in sizes])
    check_segments(ids, max_segments_per_seq=MAX_SEGMENTS)  # Before the rows are reordered.
    qkv = np.random.default_rng(0).normal(size=(3, *ids.shape, HEADS, HEAD_DIM))
    return *qkv.astype(jnp.bfloat16), ids, positions


def run(batch, devices, implementation=None):
    mesh = Mesh(np.array(devices), ("context",))
    context_parallel = ContextParallel("context", len(devices), strategy="ring")
    tokens = NamedSharding(mesh, PartitionSpec(None, "context"))
    batch = [jax.device_put(context_parallel.reorder(array), tokens) for array in batch]
    with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh:
        output = jax.jit(attention, static_argnums=5)(*batch, implementation)
    return context_parallel.restore(np.asarray(output))


if __name__ == "__main__":
    result = run(load(), jax.devices())
    print(f"Attended to {result.shape} on {jax.device_count()} device(s).")
