"""What the patch costs: the same call of TransformerEngine's, with and without it."""

import argparse
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import te_compat
from benchmarks import reference, tables, timing, workloads
from benchmarks.workloads import LONG, Shape
from harness import checks, environment, raw_te

SHAPES = LONG._replace(spare_slots=19), Shape(8, 2048, 16, 16, documents=4, spare_slots=12)


def attention(shape, mask_type, layout="bshd_bshd_bshd"):
    layer = raw_te.module("flax").DotProductAttention(
        head_dim=shape.head_size,
        num_attention_heads=shape.heads,
        num_gqa_groups=shape.kv_heads,
        attn_mask_type=mask_type,
        qkv_layout=layout,
        transpose_batch_sequence=False,
        max_segments_per_seq=shape.limit if layout.startswith("t") else 1,
    )
    operands, d_output = workloads.draw(shape)
    if layout == "bs3hd":
        stacked = jnp.stack([operands[name] for name in ("query", "key", "value")], axis=2)
        return (
            lambda x, mask: layer.apply({}, x["qkv"], None, None, mask),
            {"qkv": stacked},
            d_output,
        )
    return lambda x, mask: layer.apply({}, **x, sequence_descriptor=mask), operands, d_output


def transformer(shape, mask_type):
    width = shape.heads * shape.head_size
    layer = raw_te.module("flax").TransformerLayer(
        hidden_size=width,
        mlp_hidden_size=4 * width,
        num_attention_heads=shape.heads,
        num_gqa_groups=shape.kv_heads,
        self_attn_mask_type=mask_type,
        enable_relative_embedding=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        intermediate_dropout=0.0,
        dtype=jnp.bfloat16,
    )
    x, d_output = jax.random.normal(
        jax.random.key(0), (2, shape.batch, shape.length, width), jnp.bfloat16
    )
    init = layer.clone(self_attn_mask_type="causal").init
    variables = jax.jit(init)(jax.random.key(1), x[:1, :128])

    def apply(operands, mask):
        return layer.apply(operands["variables"], operands["x"], None, mask)

    return apply, {"variables": variables, "x": x}, d_output


def cases(shape):
    """Each is a function, its operands, a cotangent and the mask. TE gets all of them right."""
    rows = jax.tree.map(jnp.asarray, workloads.pack(shape))
    lengths = jnp.int32(np.linspace(0.75, 1, shape.batch) * shape.length)
    column = jnp.arange(shape.length)
    real = column < lengths[:, None]
    mask = ~(real[:, None, :, None] & real[:, None, None] & (column <= column[:, None]))
    by_ids = partial(raw_te.make_descriptor, "from_segment_ids_and_pos")
    causal, padded = attention(shape, "causal"), attention(shape, "padding_causal")
    packed = attention(shape, "padding_causal", "thd_thd_thd")

    def with_padding_as_a_document(operands, ids):  # As in MaxText. TE gives zeros there.
        shown = (ids[:, None, :, None] == ids[:, None, None]) & (column <= column[:, None])
        return jnp.where(ids[..., None, None] > 0, padded[0](operands, ~shown), 0)

    found = {
        "Causal": (*causal, None),
        "Causal, with a mask that TE ignores": (*causal, mask),
        "Packed, by ids": (*packed, by_ids(segment_ids=rows.ids, segment_pos=rows.positions)),
        "Packed, by lengths": (
            *packed,
            raw_te.make_descriptor(
                "from_seqlens_and_offsets", seqlens=rows.lengths, seq_offsets=rows.offsets
            ),
        ),
        "Padded, by lengths": (*padded, raw_te.make_descriptor("from_seqlens", seqlens=lengths)),
        "Padded, by ids": (
            *padded,
            by_ids(segment_ids=real.astype(int), segment_pos=real.cumsum(axis=1) - 1),
        ),
        "Padded, by a mask": (*padded, mask),
        "Padded, by a mask in which padding sees padding": (
            with_padding_as_a_document,
            *padded[1:],
            real.astype(int),
        ),
        "`TransformerLayer`, causal": (*transformer(shape, "causal"), None),
        "`TransformerLayer`, padded by a mask": (*transformer(shape, "padding_causal"), mask),
    }
    if shape.heads == shape.kv_heads:
        found["Causal, `bs3hd`"] = *attention(shape, "causal", "bs3hd"), None
    return found


def lowered(case):
    attend, operands, d_output, mask = case
    return jax.jit(checks.both_passes(attend)).lower(operands, mask, d_output)


def measure(shape, words, rounds):
    found = {name: x for name, x in cases(shape).items() if all(word in name for word in words)}
    theirs = list(map(lowered, found.values()))
    with te_compat.patch():
        ours = list(map(lowered, found.values()))
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda x: x.compile(), theirs + ours))
    for at, (name, (_, operands, d_output, mask)) in enumerate(found.items()):
        pair = dict(zip(("TE", "patched"), programs[at :: len(found)], strict=True))
        calls = {who: partial(program, operands, mask, d_output) for who, program in pair.items()}
        difference = reference.difference(
            *(dict(enumerate(jax.tree.leaves(call()))) for call in calls.values())
        )
        times = timing.in_turns(calls, rounds)
        ratio = tables.figure(timing.ratio(times["patched"], times["TE"]))
        scratch = (f"{x.memory_analysis().temp_size_in_bytes / 2**20:,.0f}" for x in pair.values())
        yield (
            name,
            shape,
            tables.figure(np.median(times["TE"])),
            ratio if difference <= reference.TOLERANCE else f"{ratio}, but {difference:.0%} off",
            " / ".join(scratch),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the calls whose name has these words")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each program")
    arguments = parser.parse_args()
    # TE's layers then take their fallbacks in plain JAX for everything but attention.
    os.environ.setdefault("NVTE_JAX_CUSTOM_CALLS", "false")
    warnings.filterwarnings("ignore", module="transformer_engine")
    environment.start("real")
    print(f"{environment.current}\n")
    with raw_te.guard():
        rows = (row for x in SHAPES for row in measure(x, arguments.words, arguments.rounds))
        tables.show(("Call", "Shape", "TE's ms", "Patched / TE", "Scratch MiB"), rows)


if __name__ == "__main__":
    main()
