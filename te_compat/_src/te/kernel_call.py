"""The static description of a call: all that decides which kernel can run it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from te_compat._src.call import Options
from te_compat._src.segments.orders import Order


@dataclass(frozen=True)
class KernelCall:
    """The sizes are those of the whole arrays, not of a shard."""

    options: Options
    layout: Literal["packed", "padded", "full"]
    """A row holds any number of documents (packed), one right-padded document (padded), or one
    document that fills it (full)."""
    aligned: bool
    """Every document has as many keys as queries."""
    limited: bool
    """There are about as many slots as documents. Without a limit there is one for each token."""
    backward: bool
    dtype: Any
    batch: int
    slots: int
    """How many documents a row has room for."""
    q_length: int
    kv_length: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    bias_dtype: Any
    """None without a bias."""
    has_sinks: bool
    order: Order | None = None
    """With context parallelism, how the tokens are dealt out."""
    gathers: bool = False
    """Context parallelism gathers the keys, rather than passing them round a ring."""
    keeps_lse: bool = False
    """The log-sum-exp is wanted even without a backward pass."""

    def with_options(self, **changes: Any) -> "KernelCall":
        return replace(self, options=replace(self.options, **changes))

    @property
    def has_bias(self) -> bool:
        return self.bias_dtype is not None

    @property
    def may_see_no_key(self) -> bool:
        """Whether the window or the alignment can leave a document's query without any key."""
        return not self.aligned and (self.options.bottom_right or self.window is not None)

    @property
    def packed(self) -> bool:
        return self.layout == "packed"

    @property
    def causal(self) -> bool:
        return self.options.right == 0

    @property
    def window(self) -> tuple[int, int] | None:
        """The window in TransformerEngine's form, with -1 for no bound. None if there is none."""
        left, right = self.options.left, self.options.right
        if left is None and not right:
            return None
        return -1 if left is None else left, -1 if right is None else right

    @property
    def mask_name(self) -> str:
        words = ["PADDING"] * (self.layout != "full") + ["CAUSAL"] * self.causal
        words += ["BOTTOM_RIGHT"] * self.options.bottom_right
        return "_".join(words or ["NO"]) + "_MASK"
