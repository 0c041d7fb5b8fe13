"""A call in the terms that TransformerEngine's kernel is chosen by."""

from dataclasses import dataclass
from typing import Any, Literal

from te_compat._src.call import Options
from te_compat._src.segments.orders import Order
from te_compat._src.te import loading


@dataclass(frozen=True)
class Problem:
    """Shapes are those of the whole arrays, not of a shard."""

    options: Options
    layout: Literal["packed", "padded", "full"]
    """Documents anywhere in a row; one right-padded document; or one that fills the row."""
    aligned: bool
    """Every document has as many keys as queries."""
    limited: bool
    """The slots are about as many as the documents, rather than one for each token."""
    backward: bool
    dtype: Any
    batch: int
    slots: int
    q_length: int
    kv_length: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    has_bias: bool
    has_sinks: bool
    order: Order | None = None
    """With context parallelism, how the tokens are dealt out."""
    gathers: bool = False
    """Context parallelism gathers the keys, rather than passing them round a ring."""
    keeps_stats: bool = False
    """The softmax's statistics are wanted even without a backward pass."""

    @property
    def packed(self) -> bool:
        return self.layout == "packed"

    @property
    def causal(self) -> bool:
        return self.options.right == 0

    @property
    def window(self) -> tuple[int, int] | None:
        """The bounds that the mask does not already give, with -1 for none."""
        left, right = self.options.left, self.options.right
        if left is None and not right:
            return None
        return -1 if left is None else left, -1 if right is None else right

    @property
    def mask_name(self) -> str:
        words = ["PADDING"] * (self.layout != "full") + ["CAUSAL"] * self.causal
        words += ["BOTTOM_RIGHT"] * self.options.bottom_right
        return "_".join(words or ["NO"]) + "_MASK"

    def te_arguments(self) -> dict[str, Any]:
        """The arguments that TransformerEngine's gate and kernel share."""
        te = loading.module("attention")
        arguments = {
            "attn_bias_type": te.AttnBiasType["POST_SCALE_BIAS" if self.has_bias else "NO_BIAS"],
            "attn_mask_type": te.AttnMaskType[self.mask_name],
            "qkv_layout": te.QKVLayout["THD_THD_THD" if self.packed else "BSHD_BSHD_BSHD"],
            "dropout_probability": self.options.dropout_rate,
            "is_training": self.backward or self.keeps_stats or self.options.dropout_rate > 0,
            "window_size": self.window,
        }
        if hasattr(te, "AttnSoftmaxType"):
            name = "LEARNABLE_SOFTMAX" if self.has_sinks else "VANILLA_SOFTMAX"
            arguments["softmax_type"] = te.AttnSoftmaxType[name]
        return arguments
