"""What the kernel does with one call, where that depends on the release, cuDNN or GPU.

A compiled program holds this and no version number, so releases that behave alike can share JAX's
compilation cache.
"""

from dataclasses import dataclass

from te_compat._src.testing import gate
from te_compat._src.testing.config import KernelConfig, ModelledMachine


@dataclass(frozen=True)
class Behaviour:
    right_bound: int
    aligns_bottom_right: bool
    has_stats_by_token: bool
    has_bias_gradient: bool
    """`KernelConfig` explains these four."""
    clears_stats: bool
    """The extension fills the statistics with a large negative number before the kernel runs."""
    is_short_kernel: bool
    """The older kernel for short rows, which saves the weights and not their log-sum-exp."""
    has_negative_unused_slots: bool
    """Unused slots hold -1 and are cut off, because cuDNN cannot skip them."""
    loses_sinks: bool
    """The backward pass reads the sinks as zeros. The extension always reserves a place for the
    bias, which the library takes for the sinks if there is no bias."""
    spoils_query_gradient: bool
    spoils_key_gradients: bool
    """These gradients become NaN if all logits of a query are very low."""
    skips_idle_keys: bool
    """In a slot without queries, the keys' gradients are summed from memory that was never written.
    https://github.com/NVIDIA/TransformerEngine/issues/2186"""


def of(config: KernelConfig, machine: ModelledMachine) -> Behaviour:
    # Two backward kernels for sm90 take exp(0 - lse) in the unused part of a tile, which overflows.
    # https://github.com/NVIDIA/cudnn-frontend/issues/160
    # https://github.com/NVIDIA/cudnn-frontend/issues/1072
    is_unmasked = not config.padding and config.right_bound(machine) < 0
    can_overflow = is_unmasked and machine.compute_capability == 90
    is_lone_query = config.batch == config.q_length == 1 and config.kv_length % 128 == 0
    is_old_hopper = machine.compute_capability == 90 and machine.cudnn < (9, 18)
    return Behaviour(
        right_bound=config.right_bound(machine),
        aligns_bottom_right=config.aligns_bottom_right(machine),
        has_stats_by_token=config.has_stats_by_token(machine),
        has_bias_gradient=config.has_bias_gradient(machine),
        clears_stats=config.packed and machine.since("2.2"),
        is_short_kernel=gate.choose(config, machine).backend == gate.SHORT,
        has_negative_unused_slots=config.packed and machine.cudnn < (9, 3),
        loses_sinks=not (config.has_bias or machine.is_rocm),
        spoils_query_gradient=can_overflow and config.kv_length % 128 == 64,
        spoils_key_gradients=can_overflow and is_lone_query,
        skips_idle_keys=is_old_hopper and config.packed and config.heads > config.kv_heads,
    )
