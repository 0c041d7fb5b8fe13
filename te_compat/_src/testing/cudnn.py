"""What cuDNN refuses when it plans an attention call, as the source of cudnn-frontend has it.

Up to 2.19 TransformerEngine meets these rules only after its own gate has said yes, as an exception
while it sizes the workspace. From 2.20 they are part of the gate. Each release is built with the
cudnn-frontend of its day, so some rules start at a release.
"""

from collections.abc import Iterator

from te_compat._src.testing.config import KernelConfig, ModelledMachine, Rule, is_deterministic


def forward_rules(config: KernelConfig, machine: ModelledMachine) -> Iterator[Rule]:
    """The rules of the forward pass, which the backward pass shares."""
    gpu, version = machine.compute_capability, machine.cudnn
    has_extras = config.has_bias or config.dropout > 0
    has_right_bound = config.right_bound(machine) >= 0
    has_excess_queries = config.q_length > config.kv_length and not config.padding
    yield config.heads % config.kv_heads > 0, "the key heads must divide the query heads"
    yield gpu >= 100 and version < (9, 7), "Blackwell needs cuDNN 9.7"
    yield config.packed and config.has_bias, "packed input takes no bias"
    yield config.dropout == 1 and config.training, "the dropout rate must be below 1"
    yield (
        config.packed and gpu < 90 and version < (9, 18, 1),
        "packed input on sm80 to sm89 needs cuDNN 9.18.1",
    )
    if config.aligns_bottom_right(machine):
        yield has_extras, "a bottom-right causal mask takes no bias or dropout"
        yield has_excess_queries, "a bottom-right causal mask needs at least a key for each query"
        yield (
            machine.since("2.4")
            and config.left >= 0
            and config.q_length == config.kv_length
            and gpu == 90
            and version <= (9, 9, 0),
            "on sm90, a bottom-right window in rows of equal length needs cuDNN 9.10",
        )
    if config.left >= 0:
        yield has_excess_queries, "a window needs at least a key for each query"
        yield (
            version < (9, 10, 2) and (has_extras or not has_right_bound),
            "a window with bias, dropout or no right bound needs cuDNN 9.10.2",
        )
    if is_decoding(config, machine):
        yield (
            machine.since("2.4") and has_right_bound and version <= (9, 9, 0),
            "a single causal query needs cuDNN 9.10",
        )
        yield machine.since("2.14") and config.has_sinks, "a single query takes no sinks"


def backward_rules(config: KernelConfig, machine: ModelledMachine) -> Iterator[Rule]:
    gpu, version = machine.compute_capability, machine.cudnn
    sizes = config.qk_dim, config.v_dim
    yield (
        machine.since("2.9") and is_decoding(config, machine) and config.kv_length == 1,
        "the backward pass needs more than one query or key",
    )
    yield not (
        max(sizes) <= (256 if gpu == 90 and version >= (9, 5) else 128)
        or (sizes == (192, 128) and gpu // 10 == 10 and version >= (9, 11))
        or trains_heads_of_256_on_blackwell(config, machine)
    ), "no backward kernel has these head sizes"  # fmt: skip
    yield (
        config.has_bias_gradient(machine)
        and version < (9, 5)
        and (config.padding or config.q_length % 64 > 0 or config.kv_length % 64 > 0),
        "before cuDNN 9.5, the gradient of a bias needs multiples of 64 tokens and no padding",
    )
    yield (
        is_deterministic()
        and gpu // 10 == 10
        and machine.since("2.7")
        and not machine.since("2.12"),
        "deterministic training on Blackwell needs TransformerEngine 2.12",
    )
    if config.packed and gpu // 10 in (8, 12):
        yield (
            version < (9, 18, 1) or config.has_stats_by_token(machine),
            "the packed backward pass on sm120 needs cuDNN 9.18.1 and TransformerEngine 2.14",
        )
        yield is_deterministic(), "the packed backward pass on this GPU is never deterministic"


def is_decoding(config: KernelConfig, machine: ModelledMachine) -> bool:
    """Whether cuDNN sees one query. With statistics by token it sees a padded token count."""
    return config.q_length == 1 and not config.has_stats_by_token(machine)


def trains_heads_of_256_on_blackwell(config: KernelConfig, machine: ModelledMachine) -> bool:
    return (
        machine.since("2.18")
        and machine.compute_capability // 10 == 10
        and machine.cudnn >= ((9, 25) if config.packed else (9, 23))
        and config.qk_dim == config.v_dim == 256
        and not (config.has_bias or config.dropout or config.has_sinks)
        and (config.left == config.right == -1 or (config.causal and config.right <= 0))
    )


# Faults of cuDNN. Later releases of TransformerEngine refuse these calls; earlier ones run them.


def is_faulty_release(machine: ModelledMachine) -> bool:
    return machine.cudnn in ((9, 10, 0), (9, 10, 1))


def has_faulty_window(config: KernelConfig, machine: ModelledMachine) -> bool:
    is_plain_causal = config.causal and not config.padding
    is_long_window = config.left >= 0 and config.kv_length > 1024
    return machine.cudnn == (9, 14, 0) and is_long_window and not is_plain_causal


def has_faulty_head_sizes(config: KernelConfig, machine: ModelledMachine) -> bool:
    """This one affects only the backward pass."""
    sizes = config.qk_dim, config.v_dim
    is_affected = min(sizes) >= 128 and config.qk_dim != config.v_dim and sizes != (192, 128)
    return is_affected and machine.compute_capability == 90 and machine.cudnn >= (9, 11)
