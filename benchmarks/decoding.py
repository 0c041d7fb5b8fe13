"""One step of decoding from a cache, in each spelling, beside jax.nn.dot_product_attention."""

import argparse
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import side_by_side, tables, workloads
from benchmarks.side_by_side import Program
from te_compat import fused_attention
from te_compat.flax import attention_fn

LAYERS = 16
"""They are chained in one program, each with a cache of its own, so that the GPU sets the pace."""
CACHES = (32, 8192), (1, 32768)
WINDOW, GUESSES = 1024, 4


def keys_before(lengths, key):
    return jnp.arange(key.shape[1]) < lengths[:, None]


def by_offset(query, key, value, lengths, **options):
    offset = lengths - query.shape[1]
    return fused_attention(query, key, value, is_causal=True, query_offset=offset, **options)


def by_lengths(query, key, value, lengths, **options):
    options |= dict(is_causal=True, causal_alignment="bottom_right")
    return fused_attention(query, key, value, key_value_seq_lengths=lengths, **options)


def by_ids(query, key, value, lengths, **options):
    ids = keys_before(lengths, key)
    return by_offset(query, key, value, lengths, segments=ids, max_segments_per_seq=1, **options)


def by_mask(query, key, value, lengths, **options):
    return attention_fn(query, key, value, mask=keys_before(lengths, key)[:, None, None], **options)


def with_guesses(query, *arrays, **options):
    return by_offset(jnp.repeat(query, GUESSES, axis=1), *arrays, **options)[:, -1:]


def in_jax(query, key, value, lengths, implementation):
    options = dict(key_value_seq_lengths=lengths, implementation=implementation)
    return jax.nn.dot_product_attention(query, key, value, **options)


def in_tokamax(query, key, value, lengths):
    from tokamax._src.ops.attention.base import Mask
    from tokamax._src.ops.attention.pallas_mosaic_gpu import PallasMosaicGpuFlashAttention

    mask = Mask(k_end=lengths[:, None, None])
    return PallasMosaicGpuFlashAttention()(query, key, value, mask=mask)


SPELLINGS = {
    "query_offset": by_offset,
    "Lengths, bottom-right": by_lengths,
    "query_offset with ids": by_ids,
    "flax's mask": by_mask,
    f"{GUESSES} queries": with_guesses,
    f"A window of {WINDOW:,}": partial(by_offset, local_window_size=(WINDOW - 1, 0)),
}


def chained(attend):
    def layers(operands, lengths):
        query = operands["query"]
        for key, value in operands["caches"]:
            output = attend(query, key, value, lengths)
            query += output
        return output

    return layers


def programs(batch, length, implementation):
    shape = workloads.LONG._replace(batch=batch, length=length)
    lengths = np.int32(np.random.default_rng(0).integers(length // 4, length, batch))

    @cache
    def arguments():
        drawn, _ = workloads.draw(shape)
        caches = [
            (drawn["key"] * (1 + n / 64), drawn["value"] * (1 + n / 64)) for n in range(LAYERS)
        ]
        return dict(query=drawn["query"][:, :1], caches=caches), jnp.asarray(lengths), None

    shapes = jax.eval_shape(arguments.__wrapped__)

    def program(attend, **others):
        return Program(chained(attend), arguments, shapes, backward=False, **others)

    baseline = partial(in_jax, implementation="cudnn" if implementation == "te" else "xla")
    found = {"jax.nn": program(baseline)}
    for name, attend in SPELLINGS.items():
        equals = "" if "window" in name else "jax.nn"
        found[name] = program(partial(attend, implementation=implementation), equals=equals)
    if implementation == "te":
        found["tokamax"] = program(in_tokamax, equals="jax.nn", is_peer=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contender")
    parser.add_argument("--implementations", nargs="+", default=["te", "xla"])
    options = parser.parse_args()
    groups = {
        f'`"{name}"`, {batch} x {length:,}': partial(programs, batch, length, name)
        for name in options.implementations
        for batch, length in CACHES
    }
    results = dict(side_by_side.race(groups, options.rounds))
    micros = (tables.figure(np.median(x["jax.nn"].ms) * 1e3 / LAYERS) for x in results.values())
    rows = (
        (
            name,
            *(
                tables.time_over(x[name], x["jax.nn"]) if name in x else ""
                for x in results.values()
            ),
        )
        for name in (*SPELLINGS, "tokamax")
    )
    tables.show(("", *results), [("`jax.nn`, µs", *micros), *rows])


if __name__ == "__main__":
    main()
