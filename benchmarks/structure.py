"""Training with blocks, branches, a bias over keys, and without a packed kernel."""

import argparse
from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import side_by_side, tables, workloads
from benchmarks.polyfills import avoiding
from benchmarks.side_by_side import Program
from harness import checks
from te_compat._src import reference

LIMIT, BLOCK, COMPLETIONS = 32, 256, 8


def ours(implementation="te", limit=LIMIT, **options):
    """The second argument of the function has the ids and any further arrays."""
    options |= dict(is_causal=True, max_segments_per_seq=limit)

    def attend(operands, arrays):
        others = {name: array for name, array in arrays.items() if name != "ids"}
        return checks.attention(implementation, **options, **others)(operands, arrays.get("ids"))

    return attend


def tokamax(operands, arrays):
    """Its Hopper kernel, given each query's range of keys where that says enough."""
    from tokamax._src.ops.attention.base import Mask
    from tokamax._src.ops.attention.pallas_mosaic_gpu import PallasMosaicGpuFlashAttention

    mask = {name: array for name, array in arrays.items() if name != "bias"}
    mask = Mask(**mask, is_causal="k_end" not in mask)
    return PallasMosaicGpuFlashAttention()(
        *map(operands.get, ("query", "key", "value")), bias=arrays.get("bias"), mask=mask
    )


def starts_of(ids):
    """``[batch, 1, length]``: the first token of each token's document."""
    opens = np.diff(ids, prepend=-1) != 0
    return np.maximum.accumulate(opens * np.arange(ids.shape[1], dtype=np.int32), axis=1)[:, None]


def blocks(shape, window=None):
    """256 tokens in every 1,024 of a document."""
    ids = workloads.log_normal_ids(shape.batch, shape.length, 1500)
    images, stops = np.zeros_like(ids), np.tile(np.arange(1, shape.length + 1), (shape.batch, 1))
    for row, row_ids in enumerate(ids):
        for _, start, length in reference.documents(row_ids):
            for at in range(start + 5, start + length - BLOCK, 4 * BLOCK):
                images[row, at : at + BLOCK], stops[row, at : at + BLOCK] = 1, at + BLOCK
    peer = None if window else dict(k_start=starts_of(ids), k_end=np.int32(stops)[:, None])
    return dict(ids=ids), dict(ids=ids, bidirectional=images), peer, dict(local_window_size=window)


def branches(shape):
    """Half of a row is the prompt."""
    half = shape.length // 2
    row = np.repeat(np.arange(COMPLETIONS + 1), [half] + [half // COMPLETIONS] * COMPLETIONS)
    peer = None
    if shape.length <= workloads.LONG.length:
        peer = dict(bool_mask=((row[:, None] == row) | (row == 0))[None, None])
    return {}, dict(branches=np.tile(np.int32(row), (shape.batch, 1))), peer, {}


def alibi(shape):
    ids = workloads.log_normal_ids(shape.batch, shape.length, 600)
    slopes = 2 ** (-8 * np.arange(1, shape.heads + 1) / shape.heads)
    bias = np.float32(slopes[:, None, None] * np.arange(shape.length))[None]
    return dict(ids=ids), dict(ids=ids, bias=bias), dict(k_start=starts_of(ids), bias=bias), {}


def attention_mask(shape):
    ids = workloads.log_normal_ids(shape.batch, shape.length, 600)
    mask = (np.random.default_rng(0).random(ids.shape) < 0.9) | (np.diff(ids, prepend=-1) != 0)
    mask = mask[:, None, None]
    return dict(ids=ids), dict(ids=ids, mask=mask), dict(k_start=starts_of(ids), bool_mask=mask), {}


def documents(shape, window=None):
    ids = workloads.log_normal_ids(shape.batch, shape.length, 600)
    return dict(ids=ids), dict(ids=ids), None, dict(local_window_size=window)


CASES = {
    "Blocks": blocks,
    "Blocks, window 1,024": partial(blocks, window=(1023, 0)),
    "Branches": branches,
    "ALiBi": alibi,
    "A mask over keys": attention_mask,
    "No packed kernel": documents,
    "No packed kernel, window 1,024": partial(documents, window=(1023, 0)),
}


def programs(name, shape=workloads.LONG):
    plain, arrays, peer, options = CASES[name](shape)

    def attend(implementation, limit):
        is_forced = name.startswith("No packed") and implementation == "te"
        return avoiding(is_forced and attrgetter("packed"), ours(implementation, limit, **options))

    operands, d_output = workloads.draw(shape)
    of_baseline = shape
    if name == "Branches":
        length = shape.length // 2 + shape.length // 2 // COMPLETIONS
        of_baseline = shape._replace(batch=shape.batch * COMPLETIONS, length=length)
    base, d_base = workloads.draw(of_baseline)
    plain, arrays, peer = jax.device_put((plain, arrays, peer))
    found = {
        "baseline": Program(ours(**options), (base, plain, d_base)),
        "xla": Program(attend("xla", LIMIT), (operands, arrays, d_output)),
        "te": Program(attend("te", LIMIT), (operands, arrays, d_output), equals="xla"),
    }
    if peer:
        found["tokamax"] = Program(tokamax, (operands, peer, d_output), equals="xla", is_peer=True)
    longer = shape._replace(length=10 * shape.length)
    operands, d_output = workloads.specify(longer)
    shapes = operands, jax.tree.map(jnp.asarray, CASES[name](longer)[1]), d_output
    for implementation in "te", "xla":
        program = Program(attend(implementation, 10 * LIMIT), None, shapes, lambda _: False)
        found[f"{implementation}, longer"] = program
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contender")
    groups = {name: partial(programs, name) for name in CASES}
    rows = (
        (
            *(name, tables.ms(x["baseline"])),
            *(
                tables.time_over(x[y], x["baseline"]) if y in x else ""
                for y in ("te", "xla", "tokamax")
            ),
            *(
                " / ".join(tables.scratch_mib(x[y]) for y in names)
                for names in [["baseline"], ["te", "te, longer"], ["xla", "xla, longer"]]
            ),
        )
        for name, x in side_by_side.race(groups, parser.parse_args().rounds)
    )
    times = "Baseline, ms", '`"te"`', '`"xla"`', "tokamax"
    tables.show(("Call", *times, "MiB: baseline", '`"te"` / at 10 x', '`"xla"` / at 10 x'), rows)


if __name__ == "__main__":
    main()
