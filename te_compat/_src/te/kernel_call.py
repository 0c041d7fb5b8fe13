"""The static description of a call: all that decides which kernel can run it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from te_compat._src.call import Options
from te_compat._src.mask import Band
from te_compat._src.segments.spans import Sizes

if TYPE_CHECKING:
    from te_compat._src.te.parts import Split


@dataclass(frozen=True)
class KernelCall:
    """The sizes are those of the whole arrays, not of a shard."""

    options: Options
    band: Band
    layout: Literal["packed", "padded", "full"]
    """A row holds any number of documents (packed), one right-padded document (padded), or one
    document that fills it (full)."""
    has_limit: bool
    """As in `Mask`."""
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
    bias_dtype: Any = None
    """None without a bias."""
    bias_is_mask: bool = False
    """The bias is a constant, so the kernel may broadcast it and need not give its gradient."""
    bias_is_centred: bool = False
    """No query has a huge bias on all of its keys."""
    has_mask: bool = False
    has_sinks: bool = False
    merges_sinks: bool = False
    """There are sinks, but they are merged into the kernel's results afterwards."""
    only_blinds: bool = False
    """Each of those is minus infinity, or takes all of its query's weight."""
    starts_at_zero: bool = False
    """Every document is known to start at its row's first token."""
    has_clean_padding: bool = False
    """There is no padding, although the layout would allow it. Or it holds zeros, and the results
    there are ignored."""
    is_by_key: bool = False
    """Any bias and mask are the same for all of the many queries."""
    is_by_head: bool = False
    """The bias or the mask differs between heads."""
    block_slots: int = 0
    branch_slots: int = 0
    """How many blocks, and how many prefixes and branches, a row has room for."""
    expects_few: bool = False
    """Without a limit, most rows use very few of the slots."""
    has_neighbouring_queries: bool = False
    """As in `Mask`."""
    is_quadratic: bool = False
    """The caller passed a bias or a mask with an entry for each pair of query and key."""
    stacked: int = 0
    """As in `Options`, and the kernel takes them as one array."""
    devices: int = 1
    """How many devices probably share the work."""
    split: "Split | None" = None
    """How the call is cut into parts, if it takes more than one call of the kernel."""

    def with_band(self, **changes: Any) -> "KernelCall":
        return replace(self, band=replace(self.band, **changes))

    def with_options(self, **changes: Any) -> "KernelCall":
        return replace(self, options=replace(self.options, **changes))

    def moves_rows_to_heads(self, bias: Any) -> bool:
        """Before 2.13 the kernel writes the gradient only of a ``[1, heads, q, kv]`` bias. So with
        a bias for each row, the rows become further heads of one row. A mask needs no gradient."""
        return bias is not None and len(bias) > 1 and not self.bias_is_mask

    @property
    def has_bias(self) -> bool:
        return self.bias_dtype is not None

    @property
    def has_structure(self) -> bool:
        return bool(self.block_slots or self.branch_slots)

    @property
    def keeps_lse(self) -> bool:
        """Whether the log-sum-exp is read by more than the kernel's own backward pass."""
        return self.options.returns_lse or self.merges_sinks

    @property
    def kernel_slots(self) -> int:
        """With one slot, a log-sum-exp by slot would have the same shape as one by token."""
        return max(self.slots, 2) if self.packed else 1

    @property
    def logits(self) -> int:
        return self.batch * self.heads * self.q_length * self.kv_length

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.batch, self.q_length, self.kv_length)

    @property
    def packed(self) -> bool:
        return self.layout == "packed"

    @property
    def window(self) -> tuple[int, int] | None:
        """The window in TransformerEngine's form, with -1 for no bound. None if there is none."""
        if not self.band.has_window:
            return None
        left, right = self.band.left, self.band.right
        return -1 if left is None else left, -1 if right is None else right

    @property
    def layout_name(self) -> str:
        unpacked = {0: "BSHD_BSHD_BSHD", 2: "BSHD_BS2HD", 3: "BS3HD"}
        return "THD_THD_THD" if self.packed else unpacked[self.stacked]

    @property
    def mask_name(self) -> str:
        words = ["PADDING"] * (self.layout != "full") + ["CAUSAL"] * self.band.causal
        words += ["BOTTOM_RIGHT"] * self.band.bottom_right
        return "_".join(words or ["NO"]) + "_MASK"

    def __str__(self) -> str:
        extras = {
            "causal": self.band.causal,
            "bottom-right": self.band.bottom_right,
            f"window {(self.band.left, self.band.right)}": self.window,
            "query offset": self.band.is_shifted,
            "blocks": self.block_slots,
            "branches": self.branch_slots,
            "bias": self.has_bias,
            "mask": self.has_mask,
            "sinks": self.has_sinks,
            "dropout": self.options.dropout_rate,
            str(self.split): self.split,
            "stacked": self.stacked,
            "backward": self.backward,
        }
        return ", ".join(
            [
                f"{'packed' if self.packed else 'unpacked'} {self.dtype}",
                f"lengths {self.q_length}/{self.kv_length}",
                f"heads {self.heads}/{self.kv_heads} of size {self.qk_dim}/{self.v_dim}",
                *(word for word, is_present in extras.items() if is_present),
            ]
        )
