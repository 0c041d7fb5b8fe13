"""Which kernel AMD's fork of TransformerEngine chooses for a call on gfx942, if any.

This follows ``common/fused_attn_rocm`` in https://github.com/ROCm/TransformerEngine. Up to 1.11 the
rules are those of its branch ``ifu_release_v1.11``. Every later version gets those of its commit
81832f753cf0, except AOTriton, which keeps the old ones.
"""

import math
import os
from collections.abc import Iterator

from te_compat._src.testing.config import (
    Choice,
    KernelConfig,
    ModelledMachine,
    Rule,
    is_deterministic,
)

CK, AOTRITON, NONE = "CK", "AOTriton", "No_Backend"


def choose(config: KernelConfig, machine: ModelledMachine) -> Choice:
    """Raises where AMD's gate does."""
    if config.return_max_logit:
        return Choice(NONE, "no kernel gives the largest logit")
    if machine.since("1.12"):
        _check_window(config)
    reasons = []
    for backend, rules in (CK, _ck_rules), (AOTRITON, _aotriton_rules):
        every_rule = *_switches(backend, machine), *_shared_rules(config), *rules(config, machine)
        reason = next((reason for refuses, reason in every_rule if refuses), None)
        if reason is None:
            return Choice(backend)
        reasons.append(f"{backend}: {reason}")
    return Choice(NONE, "; ".join(reasons))


def _check_window(config: KernelConfig) -> None:
    """Other odd windows are mended without a word, as `KernelConfig.right_bound` has it."""
    if config.left < 0 < config.right or (config.right < 0 <= config.left and not config.causal):
        raise RuntimeError(f"AMD's gate takes no window {config.left, config.right} with this mask")


def _switches(backend: str, machine: ModelledMachine) -> Iterator[Rule]:
    for name in *["NVTE_FUSED_ATTN"] * machine.since("1.12"), f"NVTE_FUSED_ATTN_{backend.upper()}":
        yield os.getenv(name) == "0", f"{name} is 0"


def _shared_rules(config: KernelConfig) -> Iterator[Rule]:
    yield config.dtype not in ("float16", "bfloat16"), "the dtype must be float16 or bfloat16"
    yield config.heads % config.kv_heads > 0, "the key heads must divide the query heads"


def _ck_rules(config: KernelConfig, machine: ModelledMachine) -> Iterator[Rule]:
    if not machine.since("1.12"):
        yield from _plain_rules(config)
        return
    yield config.bias == "PRE_SCALE_BIAS", "no kernel adds the bias before scaling"
    yield max(config.qk_dim, config.v_dim) >= 512, "heads must be smaller than 512"
    yield config.packed and not config.padding, "packed input needs a padding mask"
    yield config.has_bias and config.padding, "bias with padding"


def _aotriton_rules(config: KernelConfig, machine: ModelledMachine) -> Iterator[Rule]:
    yield config.heads != config.kv_heads, "there must be as many key heads as query heads"
    yield from _plain_rules(config)


def _plain_rules(config: KernelConfig) -> Iterator[Rule]:
    yield config.packed or config.padding, "no packed input or padding"
    yield config.has_bias or config.has_sinks or config.left >= 0, "no bias, sinks or window"
    yield config.qk_dim != config.v_dim, "the head sizes must be equal"
    yield config.bottom_right, "no bottom-right mask"
    yield config.causal and config.q_length != config.kv_length, "a causal mask must be square"


def backward_workspace(config: KernelConfig) -> int:
    """The bytes in which CK sums the queries' gradient. This scratch memory can be quadratic."""
    splits = 1
    if is_deterministic():
        splits = math.ceil(config.kv_length / (128 if config.qk_dim <= 128 else 64))
    by_token = splits * config.batch * config.q_length * config.heads * config.qk_dim * 4
    if os.getenv("NVTE_CK_IS_V3_ATOMIC_FP32") != "0":
        return by_token
    length, size = 16 * math.ceil(config.q_length / 16), 192 if config.qk_dim == 192 else 128
    return max(by_token, config.slots * length * config.heads * size * 2)
