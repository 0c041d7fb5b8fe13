"""Stand-ins for the enums, members and methods that old releases lack."""

from enum import Enum
from typing import Any

from te_compat._src.layers import te_fields
from te_compat._src.te import loading


class AttnSoftmaxType(Enum):
    VANILLA_SOFTMAX = 0
    OFF_BY_ONE_SOFTMAX = 1
    LEARNABLE_SOFTMAX = 2

    @classmethod
    def from_str(cls, softmax_type: str) -> "AttnSoftmaxType":
        return cls[f"{te_fields.softmax_type(softmax_type).upper()}_SOFTMAX"]


class CPStrategy(Enum):
    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


class ReorderStrategy(Enum):
    DualChunkSwap = 0
    Striped = 1


class AttnMaskType(Enum):
    """The two members that 1.10 lacks."""

    CAUSAL_BOTTOM_RIGHT_MASK = 4
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = 5

    def is_causal(self) -> bool:
        return "CAUSAL" in self.name

    def is_padding(self) -> bool:
        return "PADDING" in self.name

    def is_bottom_right(self) -> bool:
        return "BOTTOM_RIGHT" in self.name


def canonicalize_attn_mask_type(attn_mask_type: Any) -> Any:
    mask = te_fields.mask_options(attn_mask_type, None)
    words = ["PADDING"] * mask.has_padding + ["CAUSAL"] * mask.is_causal
    words += ["BOTTOM_RIGHT"] * (mask.alignment == "bottom_right")
    return getattr(loading.module("attention").AttnMaskType, f"{'_'.join(words) or 'NO'}_MASK")


def get_qkv_format(qkv_layout: Any) -> Any:
    return loading.module("attention").QKVFormat["THD" if _is_thd(qkv_layout) else "BSHD"]


def _is_thd(layout: Any) -> bool:
    return bool(layout.name.startswith("T"))


def _changed_to(packed: str, unpacked: str) -> Any:
    return lambda layout: type(layout)[packed if _is_thd(layout) else unpacked]


MASK_METHODS = {
    name: getattr(AttnMaskType, name) for name in ("is_causal", "is_padding", "is_bottom_right")
}
LAYOUT_METHODS = {
    "get_qkv_format": get_qkv_format,
    "is_thd": _is_thd,
    "is_qkvpacked": lambda layout: "3" in layout.name,
    "is_kvpacked": lambda layout: "2" in layout.name,
    "is_separate": lambda layout: layout.name.count("_") == 2,
    "to_qkvpacked": _changed_to("T3HD", "BS3HD"),
    "to_kvpacked": _changed_to("THD_T2HD", "BSHD_BS2HD"),
    "to_separate": _changed_to("THD_THD_THD", "BSHD_BSHD_BSHD"),
}
