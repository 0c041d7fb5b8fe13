"""What the call costs without a limit, and on the portable path, over "te" at a tight limit."""

import argparse
import os
from functools import partial

import jax

from benchmarks import side_by_side, tables, workloads
from benchmarks.side_by_side import Program
from benchmarks.workloads import LONG, SHORT, Shape
from harness import checks
from te_compat import check_segments

MEAN_LENGTHS = {
    SHORT: 200,
    Shape(batch=1, length=2048, heads=8, kv_heads=8, documents=4): 500,
    Shape(batch=8, length=2048, heads=16, kv_heads=4, documents=4): 500,
    LONG: 600,
}


def programs(shape, names):
    ids = workloads.log_normal_ids(shape.batch, shape.length, MEAN_LENGTHS[shape])
    (operands, d_output), limit = workloads.draw(shape), check_segments(ids)
    settings = {"tight": ("te", limit), "no limit": ("te", None), "xla": ("xla", limit)}

    def program(implementation, limit, equals):
        attend = checks.attention(implementation, is_causal=True, max_segments_per_seq=limit)
        return Program(attend, (operands, jax.device_put(ids), d_output), equals=equals)

    first, second = names
    return {first: program(*settings[first], ""), second: program(*settings[second], first)}


def row(shape, results):
    tight = results[shape, "xla"]["tight"]

    def cells(name):
        result, base = results[shape, name][name], results[shape, name]["tight"]
        compiling = result.compile_seconds / tight.compile_seconds
        return tables.time_over(result, base), tables.scratch_mib(result), f"{compiling:.1f}"

    own = tables.ms(tight), tables.scratch_mib(tight), f"{tight.compile_seconds:.1f}"
    return str(shape).rpartition(",")[0], *own, *cells("no limit"), *cells("xla")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender")
    rounds = parser.parse_args().rounds
    # A second call of "te" would find cuDNN's work done. So each is the first in some process, and
    # the driver keeps no compiled code between processes.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    orders = {"no limit": ("no limit", "tight"), "xla": ("tight", "xla")}
    groups = {
        (shape, name): partial(programs, shape, order)
        for shape in MEAN_LENGTHS
        for name, order in orders.items()
    }
    results = dict(side_by_side.race(groups, rounds, compile_alone=True))
    each = "MiB", "Compiling"
    header = "Shape", "ms", "MiB", "Compiling, s", "No limit", *each, '"xla"', *each
    tables.show(header, (row(shape, results) for shape in MEAN_LENGTHS))


if __name__ == "__main__":
    main()
