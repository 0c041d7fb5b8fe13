"""Which kernel TransformerEngine's core library chooses for a call, if any.

This follows ``nvte_get_fused_attn_backend`` in each release's source, for cuDNN 9. Up to 2.19 that
function has rules of its own. From 2.20 it asks cuDNN, whose rules are in `cudnn`.
``python -m matrix.gate`` compares this file with the source of the releases up to 2.19.
"""

from collections.abc import Iterator

from te_compat._src.testing import cudnn, rocm
from te_compat._src.testing.config import (
    Choice,
    KernelConfig,
    ModelledMachine,
    Rule,
    is_deterministic,
)

GENERAL, SHORT, NONE = "F16_arbitrary_seqlen", "F16_max512_seqlen", "No_Backend"


def choose(config: KernelConfig, machine: ModelledMachine) -> Choice:
    if machine.is_rocm:
        return rocm.choose(config, machine)
    reason = next((reason for refuses, reason in _rules(config, machine) if refuses), None)
    if reason is None:
        return Choice(GENERAL)
    return Choice(SHORT) if _has_short_kernel(config, machine) else Choice(NONE, reason)


def _rules(config: KernelConfig, machine: ModelledMachine) -> Iterator[Rule]:
    gpu, version = machine.compute_capability, machine.cudnn
    yield config.dtype not in ("float16", "bfloat16"), "the dtype must be float16 or bfloat16"
    yield gpu < 80, "fused attention needs sm80 or later"
    yield machine.since("2.5") and gpu >= 100 and version < (9, 7), "Blackwell needs cuDNN 9.7"
    yield config.bias == "PRE_SCALE_BIAS", "no kernel adds the bias before scaling"
    yield config.packed and not config.padding, "packed input needs a padding mask"
    yield config.has_sinks and version < (9, 13, 1), "sinks need cuDNN 9.13.1"
    yield config.return_max_logit and version < (9, 21), "the largest logit needs cuDNN 9.21"
    yield not _fits_head_sizes(config, machine), "no kernel has these head sizes"
    if machine.since("2.6"):
        yield cudnn.is_faulty_release(machine), "attention is faulty in cuDNN 9.10.0 and 9.10.1"
        # 2.6 and 2.7 list only the faulty cuDNN releases that were known at the time.
        known = [(9, 11, 0), (9, 12, 0), *[(9, 13, 0)] * machine.since("2.7")]
        yield (
            config.training
            and cudnn.has_faulty_head_sizes(config, machine)
            and (machine.since("2.8") or version in known),
            "on sm90, unequal head sizes of 128 or more must be 192 and 128",
        )
    if machine.since("2.10"):
        yield cudnn.has_faulty_window(config, machine), "this window is faulty in cuDNN 9.14.0"
    if machine.since("2.12") and gpu >= 100 and config.training:
        yield config.has_bias and config.dropout > 0, "Blackwell trains with bias or dropout"
        yield (
            is_deterministic() and (version < (9, 18, 1) or config.has_bias or config.dropout > 0),
            "deterministic training on Blackwell needs cuDNN 9.18.1, and no bias or dropout",
        )
    if machine.since("2.14") and gpu == 120:
        yield version < (9, 18, 1), "sm120 needs cuDNN 9.18.1"
        yield is_deterministic() and config.training, "sm120 cannot train deterministically"
        yield config.layout == "T3HD", "sm120 does not take the T3HD layout"
    if machine.since("2.20"):
        yield from cudnn.forward_rules(config, machine)
        if config.training:
            # https://github.com/NVIDIA/TransformerEngine/pull/3470 describes this rule.
            yield (
                config.packed and config.softmax == "LEARNABLE_SOFTMAX" and version < (9, 26),
                "training sinks on packed input needs cuDNN 9.26",
            )
            yield from cudnn.backward_rules(config, machine)
        return
    yield config.has_bias and config.padding and not config.bottom_right, "bias with padding"
    yield not _fits_mask(config, machine), "no kernel has this mask"
    yield not _fits_window(config, machine), "no kernel has this window"
    if config.packed:
        yield gpu < 90 or version < (9, 1), "packed input needs sm90 and cuDNN 9.1"
        yield (
            config.heads != config.kv_heads and not (machine.since("1.13") and version >= (9, 6)),
            "packed input needs as many key heads as query heads",
        )


def _fits_head_sizes(config: KernelConfig, machine: ModelledMachine) -> bool:
    gpu, version = machine.compute_capability, machine.cudnn
    sizes = config.qk_dim, config.v_dim
    if any(size % 8 for size in sizes):
        return False
    if max(sizes) <= 128:
        return True
    if not machine.since("2.5"):
        return max(sizes) <= 256 and gpu >= 90 and (gpu < 100 or not machine.since("2.1"))
    if gpu == 90 and max(sizes) <= 256:
        return version >= ((9, 5) if config.training else (9, 1))
    if not config.training:
        if gpu >= 100 and version >= (9, 9) and config.q_length > 1:
            return True
        is_causal_decoding = config.q_length == 1 and config.causal and not config.bottom_right
        return version >= (9, 10) and not is_causal_decoding
    if sizes == (192, 128):
        return gpu >= 100 and version >= (9, 11)
    return cudnn.trains_heads_of_256_on_blackwell(config, machine)


def _fits_mask(config: KernelConfig, machine: ModelledMachine) -> bool:
    if not config.bottom_right:
        return True
    is_plain = not (config.has_bias or config.dropout)
    has_enough_keys = config.q_length <= config.kv_length
    if machine.since("2.2") and machine.cudnn >= (9, 7):
        return has_enough_keys or (config.padding and is_plain)
    if config.padding and not (machine.since("2.1") and machine.cudnn >= (9, 6)):
        return False
    is_tiled = config.q_length % 64 == config.kv_length % 64 == 0
    return machine.cudnn >= (9, 3) and is_plain and has_enough_keys and is_tiled


def _fits_window(config: KernelConfig, machine: ModelledMachine) -> bool:
    if config.left == -1 and config.right in (-1, 0):
        # From 2.12, even a call without a window meets the rules for one on cuDNN 9.2 to 9.5.
        is_exempt = not (machine.since("2.12") and (9, 2) <= machine.cudnn < (9, 6))
        if is_exempt or (config.right == -1 and config.mask == "NO_MASK"):
            return True
    if config.has_bias or config.dropout or machine.cudnn < (9, 2):
        return False
    if config.q_length > config.kv_length and machine.since("2.1"):
        return False
    is_square = config.q_length == config.kv_length
    if config.right == 0 and not config.padding and (is_square or not config.bottom_right):
        return config.causal or machine.since("2.12")
    if not (machine.since("2.1") and machine.cudnn >= (9, 6)):
        return False
    is_early_blackwell = machine.compute_capability >= 100 and machine.cudnn <= (9, 7, 0)
    if machine.since("2.5") and is_early_blackwell and config.bottom_right and not is_square:
        return False
    first_release = {"CAUSAL_MASK": None, "NO_MASK": "2.16", "PADDING_MASK": "2.12"}.get(
        config.mask, "2.1" if config.right == 0 else "2.12"
    )
    return first_release is not None and machine.since(first_release)


def _has_short_kernel(config: KernelConfig, machine: ModelledMachine) -> bool:
    """Up to 2.15 an older kernel takes some short calls that the general one refuses."""
    lengths = config.q_length, config.kv_length
    return (
        not machine.since("2.16")
        and machine.compute_capability in (80, 90)
        and config.dtype in ("float16", "bfloat16")
        and all(length <= 512 and length % 64 == 0 for length in lengths)
        and config.qk_dim == config.v_dim == 64
        and config.heads == config.kv_heads
        and config.bias != "PRE_SCALE_BIAS"
        and not (config.packed or config.bottom_right or config.has_sinks)
        and (config.mask != "PADDING_CAUSAL_MASK" or config.q_length == config.kv_length)
        and config.left == -1
        and config.right in (-1, 0)
    )
