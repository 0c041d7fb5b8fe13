"""Attention for flax. Needs the ``flax`` extra."""

from te_compat._src.layers.attention_fn import attention_fn, make_attention_fn
from te_compat._src.layers.dot_product_attention import DotProductAttention

__all__ = ["DotProductAttention", "attention_fn", "make_attention_fn"]
