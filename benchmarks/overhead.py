"""What `fused_attention` and the layer cost beside TransformerEngine's own, forward and backward.

Every contender is compiled, checked against the others, and then timed in turns in one process.
"""

import argparse
import statistics
import time
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from te_compat import _oracle, check_segments, segment_descriptor
from te_compat.flax import DotProductAttention
from tests import checks, environment, raw_te


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    limit: int
    mean_document: int


SHAPES = (
    Shape(batch=8, length=512, heads=8, kv_heads=8, limit=32, mean_document=100),
    Shape(batch=4, length=8192, heads=32, kv_heads=8, limit=32, mean_document=640),
    Shape(batch=1, length=65536, heads=8, kv_heads=2, limit=64, mean_document=1400),
)
WINDOWS = (None, (128, 0))
HEAD_SIZE = 128


def pack(shape, rng):
    """Ids, positions, lengths and offsets of rows in the one form that raw TE reads right."""
    ids, positions = np.zeros((2, shape.batch, shape.length), np.int32)
    lengths = np.zeros((shape.batch, shape.limit), np.int32)
    offsets = np.full((shape.batch, shape.limit + 1), -1, np.int32)
    for row in range(shape.batch):
        sizes = rng.integers(shape.mean_document // 2, shape.mean_document * 3 // 2, shape.limit)
        sizes = sizes[sizes.cumsum() <= shape.length]
        ids[row, : sizes.sum()] = np.arange(1, len(sizes) + 1).repeat(sizes)
        for slot, (_, start, length) in enumerate(_oracle.documents(ids[row])):
            positions[row, start : start + length] = np.arange(length)
            lengths[row, slot], offsets[row, slot] = length, start
    check_segments(ids, max_segments_per_seq=shape.limit)
    return map(jnp.asarray, (ids, positions, lengths, offsets))


def contenders(shape, window):
    """For each name, ``attend(operands, segments)`` and its segments."""
    ids, positions, lengths, offsets = pack(shape, np.random.default_rng(0))

    def ours(limit):
        options = dict(is_causal=True, local_window_size=window, max_segments_per_seq=limit)
        return checks.attention("te", **options), ids

    def described(call, describe, **fields):
        return lambda x, fields: call(x, describe(**fields), shape.limit, window=window), fields

    from_lengths = partial(raw_te.make_descriptor, "from_seqlens_and_offsets")
    from_ids = partial(raw_te.make_descriptor, "from_segment_ids_and_pos")
    our_layer = partial(raw_te.flax_layer, layer=DotProductAttention)
    tokens = dict(segment_ids=ids, segment_pos=positions)
    found = {
        "te_compat": ours(shape.limit),
        "no limit": ours(None),
        "TE lengths": described(
            raw_te.fused_attn, from_lengths, seqlens=lengths, seq_offsets=offsets
        ),
        "layer": described(our_layer, from_ids, **tokens),
        "mended layer": described(our_layer, segment_descriptor, **tokens),
    }
    # Before 2.15, ids with a window make TE build a length x length mask: minutes, or no memory.
    if not (window and shape.length > 512 and environment.current.before("2.15")):
        found["TE ids"] = described(raw_te.fused_attn, from_ids, **tokens)
        found["TE layer"] = described(raw_te.flax_layer, from_ids, **tokens)
    return found


def measure(shape, window, rounds):
    """For each contender, the milliseconds of each round and the bytes of scratch memory."""
    heads = dict(query=shape.heads, key=shape.kv_heads, value=shape.kv_heads, output=shape.heads)
    operands = {
        name: jax.random.normal(
            jax.random.key(seed), (shape.batch, shape.length, count, HEAD_SIZE), jnp.bfloat16
        )
        for seed, (name, count) in enumerate(heads.items())
    }
    d_output = operands.pop("output")
    programs, reference = {}, None
    for name, (attend, segments) in contenders(shape, window).items():
        arguments = operands, segments, d_output
        with raw_te.guard():
            program = checks.compiled("te", checks.both_passes(attend), *arguments)
        results = program(*arguments)
        reference = reference or results
        for part, array in results.items():
            assert jnp.allclose(array, reference[part], atol=0.05, rtol=0.02), (name, part)
        programs[name] = program, arguments

    calls = 100 if shape.length <= 512 else 10
    times = {name: [] for name in programs}
    for turn in range(rounds):
        for name in np.roll(list(programs), turn):
            program, arguments = programs[name]
            jax.block_until_ready(program(*arguments))
            start = time.perf_counter()
            for _ in range(calls):
                results = program(*arguments)
            jax.block_until_ready(results)
            times[name].append((time.perf_counter() - start) / calls * 1e3)
    return times, {
        name: p.memory_analysis().temp_size_in_bytes for name, (p, _) in programs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=24, help="turns for each contender")
    rounds = parser.parse_args().rounds
    environment.start("real")
    print(f"{environment.current}\n")
    header = "Shape", "Window", "ms", "/ TE ids", "/ TE lengths", "Scratch", "No limit"
    header += "Its scratch", "Layer", "With `segment_descriptor`"
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|", flush=True)
    for shape in SHAPES:
        for window in WINDOWS:
            times, scratch = measure(shape, window, rounds)

            def ratio(name, base, times=times):
                if base not in times:
                    return "not run"
                return f"{statistics.median(np.divide(times[name], times[base])):.3f}"

            cells = (
                f"{shape.batch} x {shape.length}, {shape.heads}/{shape.kv_heads}",
                window[0] if window else "none",
                f"{statistics.median(times['te_compat']):.3f}",
                ratio("te_compat", "TE ids"),
                ratio("te_compat", "TE lengths"),
                f"{scratch['te_compat'] / scratch['TE lengths']:.3f}",
                ratio("no limit", "te_compat"),
                f"{scratch['no limit'] / scratch['te_compat']:.3f}",
                ratio("layer", "TE layer"),
                ratio("mended layer", "TE layer"),
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
