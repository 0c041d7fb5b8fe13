"""The keys of the functions and layers that rules single out."""

DESCRIPTOR = "jax.attention:SequenceDescriptor.from_segment_ids_and_pos"
FUSED_ATTN = "jax.attention:fused_attn"
DOT_PRODUCT_ATTENTION = "jax.flax.transformer:DotProductAttention"
ATTENTION_LAYERS = {
    DOT_PRODUCT_ATTENTION,
    "jax.flax.transformer:MultiHeadAttention",
    "jax.flax.transformer:TransformerLayer",
}
ATTENTION_LAYER_CALLS = {f"{layer}.__call__" for layer in ATTENTION_LAYERS}
ATTENTION_CALLS = {FUSED_ATTN, "jax.attention:fused_attn_thd", *ATTENTION_LAYER_CALLS}
DENSE_LAYERS = {
    f"jax.flax.module:{name}" for name in ("DenseGeneral", "LayerNormDenseGeneral", "LayerNormMLP")
}
LAYERS_WITH_PARAMETERS = {
    *DENSE_LAYERS,
    *(ATTENTION_LAYERS - {DOT_PRODUCT_ATTENTION}),
    "jax.flax.module:LayerNorm",
    "jax.flax.transformer:RelativePositionBiases",
}
