"""Which problems the native library has a kernel for, as its source says for cuDNN 9.7 and later.

This is a model of the parts that te_compat can reach. The GPU tier checks the same expectations
against the real library.
"""

from types import SimpleNamespace


def read(arguments):
    """Name the arguments of `get_fused_attn_backend`, which are told apart by their types."""
    if len(arguments) == 1:  # One record, from 2.20.
        record = arguments[0]
        arguments = [record.is_training, record.qkv_dtype, record.qkv_layout, record.bias_type]
        arguments += [record.attn_mask_type, record.softmax_type]
        sizes = [
            *(record.num_attn_heads, record.num_gqa_groups),
            *(record.max_seqlen_q, record.max_seqlen_kv, record.head_dim_qk, record.head_dim_v),
            *(record.window_size_left, record.window_size_right),
        ]
        dropout = record.dropout
    else:
        after_enums = max(at for at, x in enumerate(arguments) if hasattr(x, "name")) + 1
        dropout, *sizes = (x for x in arguments[after_enums:] if not isinstance(x, bool))
        if len(sizes) % 2:  # One head size, before 2.5.
            sizes.insert(5, sizes[4])
    enums = {type(x).__name__: x.name for x in reversed(arguments) if hasattr(x, "name")}
    names = ["heads", "kv_heads", "q_length", "kv_length", "qk_dim", "v_dim", "left", "right"]
    return SimpleNamespace(
        **dict(zip(names, [*sizes, -1, -1], strict=False)),
        training=arguments[0] is not False,
        dropout=dropout,
        dtype=enums["DType"],
        mask=enums["NVTE_Mask_Type"],
        packed=enums["NVTE_QKV_Layout"].startswith("NVTE_T"),
        bias=enums["NVTE_Bias_Type"] != "NVTE_NO_BIAS",
        sinks="VANILLA" not in enums.get("NVTE_Softmax_Type", "VANILLA"),
    )


def accepts(call, machine):
    padding, causal = "PADDING" in call.mask, "CAUSAL" in call.mask
    sizes = call.qk_dim, call.v_dim
    hopper = machine.compute_capability == 90
    rules = [
        call.dtype in ("kFloat16", "kBFloat16"),
        all(size % 8 == 0 and size <= (256 if hopper else 128) for size in sizes),
        not (call.training and min(sizes) >= 128) or sizes[0] == sizes[1] or sizes == (192, 128),
        not (call.bias and padding),
        not call.sinks or machine.cudnn >= (9, 13, 1),
    ]
    if call.packed:
        rules += [
            padding and machine.compute_capability >= 90,
            call.heads == call.kv_heads or machine.since("1.13"),
        ]
    if "BOTTOM_RIGHT" in call.mask and not machine.since("2.1"):
        rules.append(not (padding or call.bias or call.dropout))
        rules.append(call.q_length % 64 == call.kv_length % 64 == 0)
    if "BOTTOM_RIGHT" in call.mask and not padding:
        rules.append(call.q_length <= call.kv_length)
    if call.left >= 0 or call.right > 0:
        rules.append(machine.since("2.20") or not (call.bias or call.dropout))
        rules.append(call.q_length <= call.kv_length)
        if causal and call.right == 0:
            rules.append(machine.since("2.1") or not padding)
        else:
            rules.append(machine.since("2.12" if padding else "2.16"))
    return all(rules)
