"""Calls that the real library accepts, and on which it can crash or give wrong numbers.

What a GPU then returns cannot be reproduced, so the model stops with an error instead. All of these
are known when the call is compiled. Faults that depend on the values are in `passes`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from te_compat._src.testing import cudnn, gate
from te_compat._src.testing.config import KernelConfig, ModelledMachine, Rule
from te_compat.errors import TECompatError


class KernelFault(TECompatError):
    """On a GPU, this call could crash, corrupt memory or give wrong numbers."""


def check(
    config: KernelConfig, machine: ModelledMachine, buffers: Mapping[str, Any], *, backward: bool
) -> None:
    """Raise `KernelFault` for a faulty call. `buffers` has the shape and dtype of each buffer."""
    backend = gate.choose(config, machine).backend
    faults = [
        *(() if machine.is_rocm else _library_faults(config, machine, backend)),
        *(_backward_faults(config, machine) if backward and backend == gate.GENERAL else ()),
        *_buffer_faults(config, machine, buffers, backend),
    ]
    for is_present, fault in faults:
        if is_present:
            raise KernelFault(f"On a GPU this call can go wrong ({machine}): {fault}.")


def _library_faults(config: KernelConfig, machine: ModelledMachine, backend: str) -> Iterator[Rule]:
    yield (
        cudnn.is_faulty_release(machine) and backend == gate.GENERAL,
        "attention is faulty in cuDNN 9.10.0 and 9.10.1. Use cuDNN 9.10.2 or later",
    )
    yield (
        cudnn.has_faulty_window(config, machine),
        "a window over more than 1,024 keys is faulty in cuDNN 9.14.0. Use a later cuDNN",
    )
    # Reported with few key heads. The exact condition is not known, so PyTorch refuses them all.
    # https://github.com/pytorch/pytorch/issues/193893
    yield (
        cudnn.is_decoding(config, machine)
        and machine.compute_capability // 10 in (10, 11)
        and (9, 19) <= machine.cudnn <= (9, 25, 0)
        and machine.cudnn != (9, 24, 1),
        "a single query gets a wrong output on this GPU with cuDNN 9.19 to 9.25.0. Use cuDNN "
        "9.24.1, or 9.25.1 or later",
    )
    if not config.packed:
        return
    yield (
        config.has_sinks and machine.cudnn < (9, 18),
        "packed input with sinks gives wrong numbers before cuDNN 9.18. Use a later cuDNN",
    )
    widest = max(config.q_length * config.heads, config.kv_length * config.kv_heads)
    elements = config.batch * widest * max(config.qk_dim, config.v_dim)
    yield (
        elements >= 2**31 and not (machine.since("1.13") and machine.cudnn >= (9, 5)),
        "the offsets of a packed batch of 2**31 elements overflow before TransformerEngine 1.13 "
        "or cuDNN 9.5. Use a smaller batch on each device",
    )
    yield (
        machine.since("1.13")
        and machine.cudnn >= (9, 6)
        and config.max_segments > 1
        and not config.has_stats_by_token(machine),
        f"the kernel writes softmax statistics for {config.slots} rows, one for each possible "
        f"document, into a buffer of {config.batch} rows. On this GPU, use an unpacked layout",
    )


def _backward_faults(config: KernelConfig, machine: ModelledMachine) -> Iterator[Rule]:
    # cudnn-frontend adds a padding mask of its own here. Its lengths lie in host memory, which has
    # been freed when a CUDA graph replays the call.
    # https://github.com/NVIDIA/TransformerEngine/pull/2344
    if machine.since("2.10"):
        side, length, is_affected = "keys", config.kv_length, machine.cudnn <= (9, 15, 0)
    else:
        side, length, is_affected = "queries", config.q_length, machine.since("2.9")
    yield (
        is_affected and length % 128 > 0 and not config.padding,
        f"without a padding mask, the backward pass over {length} {side} can read out of bounds. "
        f"Use a padding mask or a multiple of 128 {side}",
    )
    yield (
        cudnn.has_faulty_head_sizes(config, machine),
        f"the backward pass is faulty for head sizes {config.qk_dim} and {config.v_dim} on sm90. "
        "Pad them to one size",
    )
    sizes = config.qk_dim, config.v_dim
    yield (
        config.packed
        and machine.compute_capability == 90
        and machine.cudnn < (9, 18)
        and max(sizes) > 128
        and sizes != (192, 128),
        "on sm90, packed heads of a size over 128 get wrong gradients before cuDNN 9.18. Use a "
        "later cuDNN, or an unpacked layout",
    )
    # From 2.13, with statistics by token, the library rounds the slots up to a multiple of 512.
    most = 2**16 - (512 if config.has_stats_by_token(machine) and machine.since("2.13") else 1)
    yield config.heads >= 2**16, "the backward pass fails at run time with 65,536 heads or more"
    yield (
        config.slots > most,
        f"the backward pass has room for {config.slots} documents, and fails at run time with "
        f"more than {most}. Use a smaller batch on each device, or a lower max_segments_per_seq",
    )
    # Reported through PyTorch, even for one document, and the core library is the same.
    # https://github.com/NVIDIA/TransformerEngine/issues/3333
    yield (
        config.packed
        and machine.compute_capability == 120
        and machine.since("2.14")
        and not machine.since("2.18"),
        "on sm120, TransformerEngine 2.14 to 2.17 give wrong gradients for packed input. Use an "
        "unpacked layout",
    )
    # https://github.com/NVIDIA/TransformerEngine/issues/3249
    yield (
        config.packed
        and config.has_sinks
        and config.v_dim not in (64, 128, 256)
        and machine.cudnn < (9, 26),
        "the packed backward pass with sinks reads out of bounds before cuDNN 9.26. Use a later "
        "cuDNN, or value heads of size 64, 128 or 256",
    )


def _buffer_faults(
    config: KernelConfig, machine: ModelledMachine, buffers: Mapping[str, Any], backend: str
) -> Iterator[Rule]:
    """The library takes bare pointers, and trusts that each buffer has the size that it expects."""
    expected = {name: ("uint32", size) for name, size in (("seed", 2), ("rng_state", 4))}
    if config.padding:
        expected |= dict.fromkeys(("q_cu_seqlen", "kv_cu_seqlen"), ("int32", config.slots + 1))
    if config.packed:
        expected |= dict.fromkeys(("q_seq_offsets", "k_seq_offsets"), ("int32", config.slots + 1))
    if config.has_sinks:
        expected["softmax_offset"] = "float32", config.heads
    if backend != gate.SHORT:
        rows = config.batch if config.has_stats_by_token(machine) else config.slots
        expected["softmax_aux"] = "float32", rows * config.heads * config.q_length
    for name, (dtype, size) in expected.items():
        if name in buffers:
            buffer = buffers[name]
            yield buffer.dtype != dtype, f"{name} must be {dtype}, not {buffer.dtype}"
            # Where a larger buffer would be misread too, the size must be exact.
            is_exact = name == "softmax_aux" or ("seqlen" in name and not config.packed)
            is_wrong = buffer.size != size if is_exact else buffer.size < size
            yield is_wrong, f"{name} must hold {size} values, not {buffer.size}"
    if config.has_bias:
        shape, lengths = buffers["bias"].shape, (config.q_length, config.kv_length)
        batches, heads = {1, config.batch}, {1, config.heads}
        if backend == gate.SHORT:
            batches, heads = {1}, {config.heads}
        yield (
            shape[-2:] != lengths
            or config.bias_batch not in batches
            or config.bias_heads not in heads,
            f"the bias has shape {shape}. Broadcast it to {(1, config.heads, *lengths)}",
        )
