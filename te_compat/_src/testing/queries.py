"""Reads the arguments of the extension's queries, whose signatures change between releases.

The arguments are positional, so they are told apart by their types and their order.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from te_compat._src.testing.config import KernelConfig, name_of

_ENUMS = {
    "DType": "dtype",
    "NVTE_QKV_Layout": "layout",
    "NVTE_Mask_Type": "mask",
    "NVTE_Bias_Type": "bias",
    "NVTE_Softmax_Type": "softmax",
}
_DTYPES = {"kFloat16": "float16", "kBFloat16": "bfloat16"}


class _Arguments(NamedTuple):
    before: Sequence[Any]
    enums: dict[str, Any]
    """As fields of a `KernelConfig`."""
    after: Sequence[Any]


def _split(arguments: Sequence[Any]) -> _Arguments:
    places = [at for at, argument in enumerate(arguments) if isinstance(argument, enum.Enum)]
    fields = {_ENUMS[type(arguments[at]).__name__]: name_of(arguments[at]) for at in places}
    fields["dtype"] = _DTYPES.get(fields["dtype"], fields["dtype"])
    return _Arguments(arguments[: places[0]], fields, arguments[places[-1] + 1 :])


def read_backend_query(arguments: Sequence[Any]) -> KernelConfig:
    """The call that ``get_fused_attn_backend`` is asked about."""
    if len(arguments) == 1:
        return _read_record(arguments[0])
    given = _split(arguments)
    dropout, *after = given.after
    sizes = [x for x in after if not isinstance(x, bool)]
    flags = [x for x in after if isinstance(x, bool)]
    if len(sizes) % 2:  # Before 2.5 there is one head size.
        sizes.insert(5, sizes[4])
    names = "heads", "kv_heads", "q_length", "kv_length", "qk_dim", "v_dim", "left", "right"
    return KernelConfig(
        **given.enums,
        **dict(zip(names, sizes, strict=False)),  # Before 1.12 there is no window.
        dropout=dropout,
        training=all(given.before),  # Before 2.5 this is not passed.
        return_max_logit=len(flags) == 2 and flags[0],  # The last flag asks for determinism.
    )


def _read_record(record: Any) -> KernelConfig:
    """From 2.20 the query is one object."""
    enums = "qkv_dtype", "qkv_layout", "attn_mask_type", "bias_type", "softmax_type"
    return KernelConfig(
        **_split([getattr(record, name) for name in enums]).enums,
        heads=record.num_attn_heads,
        kv_heads=record.num_gqa_groups,
        q_length=record.max_seqlen_q,
        kv_length=record.max_seqlen_kv,
        qk_dim=record.head_dim_qk,
        v_dim=record.head_dim_v,
        dropout=record.dropout,
        left=record.window_size_left,
        right=record.window_size_right,
        training=record.is_training,
        return_max_logit=record.return_max_logit,
        bias_batch=record.bias_batch_size,
        bias_heads=record.bias_num_heads,
    )


def read_workspace_query(arguments: Sequence[Any]) -> KernelConfig:
    """The call whose workspace is asked for, for either pass."""
    given = _split(arguments)
    *sizes, scale, dropout = given.before
    training, *after = given.after
    if len(sizes) == 8:  # Before 2.5 there is one head size.
        sizes.append(sizes[-1])
    sizes += [x for x in after if not isinstance(x, bool)]
    names = (
        *("batch", "bias_batch", "q_length", "kv_length", "heads", "kv_heads", "bias_heads"),
        *("qk_dim", "v_dim", "max_segments", "left", "right"),
    )
    fields = given.enums | dict(zip(names, sizes, strict=False))
    return KernelConfig(**fields, scale=scale, dropout=dropout, training=training)
