"""What a draw chooses. The first value of each choice is the plainest, and shrinking tries it."""

import random

CHOICES = dict(
    entry=(
        "fused_attention",
        "fused_attention",
        "fused_attention",
        "layer",
        "layer",
        "attention_fn",
    ),
    implementation=("xla", "te", "te"),
    gpu=("as it is", "as it is", "as it is", "sm80"),
    batch=(2, 2, 1, 4),
    q_length=(48, 48, 48, 48, 96, 288, 1),
    kv_length=(None, None, None, None, 24, 77, 96),
    heads=((2, 2), (4, 2), (4, 1), (6, 3), (7, 7), (12, 12), (14, 2), (28, 4)),
    head_sizes=((16, 16), (16, 16), (20, 12), (64, 64)),
    dtype=("bfloat16", "bfloat16", "float16", "float32"),
    segments=(None, None, "ids", "ids", "ids", "descriptor", "descriptor with positions"),
    ids=("1 2 3", "one document", "any values", "from 0", "left padding", "holes"),
    traced=(False, True, True),
    bad_row=(False, False, False, False, True),
    limit=(None, 3, 6),
    is_causal=(False, True, True),
    alignment=("top_left", "bottom_right"),
    window=(None, None, None, (9, 0), (5, 3), (None, 4), (0, 0), (40, None)),
    scale=(None, None, 0.2, -0.2, 0.0, "learned"),
    bias=(None, None, None, None, "1hqk", "1hqk", "bhqk", "b1qk", "b11k", "1h1k"),
    bias_values=("small", "small", "float32", "-inf", "huge"),
    mask=(None, None, None, None, "b1qk", "bhqk", "11qk", "b11k", "b11k", "b1q1"),
    lengths=(None, None, None, None, "both", "both", "queries", "keys"),
    soft_cap=(None, None, None, 2.0),
    sinks=(False, False, True),
    dropout=(0.0, 0.0, 0.0, 0.0, 0.0, 0.3),
    lse=(False, False, True),
    max_logit=(False, False, False, True),
    nan_in_padding=(False, True),
    transform=("jit", "jit", "jit", "eager", "vmap", "scan", "remat", "remat by name", "x64"),
    mesh=(None, None, "auto", "auto", "in context", "explicit", "shard_map", "partial shard_map"),
    sharded=("batch", "heads", "batch and heads", "tokens"),
    strategy=(None, None, None, None, "all_to_all", "all_to_all", "ring", "all_gather"),
    ranks=(2, 3, 4, 8, 8),
    order=("striped", "mirrored", "contiguous", "wide stripes"),
    other_route=(False, False, False, True),
    data=tuple(range(50)),
    uneven=(False, True),
    structure=(None, None, None, None, "bidirectional", "branches", "bidirectional branches"),
    queries_in_a_cache=(None, None, None, None, None, None, 1, 1, 6, 24),
)
PLAINEST = {name: values[0] for name, values in CHOICES.items()}


def draw(seed, **fixed):
    """The choices that differ from the plainest."""
    rng = random.Random(seed)
    chosen = {name: rng.choice(values) for name, values in CHOICES.items()} | fixed
    return {name: value for name, value in chosen.items() if value != PLAINEST[name]}


def shrink(chosen, still_fails):
    """Make each choice plain in turn, until no more can be."""
    while True:
        before = chosen
        for name in reversed(before):
            simpler = {other: value for other, value in chosen.items() if other != name}
            if still_fails(simpler):
                chosen = simpler
        if chosen == before:
            return chosen
