"""Parameters that kept their meaning under a new name."""

RENAMED = {
    "mask": "sequence_descriptor",
    "fp8_recipe": "recipe",
    "num_heads": "num_attention_heads",
    "dropout_rate": "attention_dropout",
    "apply_residual_connection_post_layernorm": "return_layernorm_output",
    "fuse_qkv": "fuse_qkv_params",
    "batch_sequence_transpose": "transpose_batch_sequence",
    "layernorm_type": "norm_type",
    "inputs": "x",
}


def other_name(parameter: str) -> str | None:
    earlier = (old for old, new in RENAMED.items() if new == parameter)
    return RENAMED.get(parameter) or next(earlier, None)
