"""What the call costs without a limit, and on the portable path, over "te" at a tight limit."""

import argparse
from functools import partial

import jax

from benchmarks import side_by_side, tables, workloads
from benchmarks.side_by_side import Program
from benchmarks.workloads import LONG, SHORT, Shape
from te_compat import check_segments
from tests import checks

MEAN_LENGTHS = {
    SHORT: 200,
    Shape(batch=1, length=2048, heads=8, kv_heads=8, documents=4): 500,
    Shape(batch=8, length=2048, heads=16, kv_heads=4, documents=4): 500,
    LONG: 600,
}


def programs(shape):
    ids = workloads.log_normal_ids(shape.batch, shape.length, MEAN_LENGTHS[shape])
    (operands, d_output), limit = workloads.draw(shape), check_segments(ids)

    def program(implementation, limit, **fields):
        attend = checks.attention(implementation, is_causal=True, max_segments_per_seq=limit)
        return Program(attend, (operands, jax.device_put(ids), d_output), **fields)

    return {
        "tight": program("te", limit),
        "no limit": program("te", None, equals="tight"),
        "xla": program("xla", limit, equals="tight"),
    }


def cells(result, base):
    compiling = result.compile_seconds / base.compile_seconds
    return tables.time_over(result, base), tables.scratch_mib(result), f"{compiling:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender")
    groups = {shape: partial(programs, shape) for shape in MEAN_LENGTHS}
    rows = (
        (
            str(shape).rpartition(",")[0],
            *(tables.ms(x["tight"]), tables.scratch_mib(x["tight"])),
            *cells(x["no limit"], x["tight"]),
            *cells(x["xla"], x["tight"]),
        )
        for shape, x in side_by_side.race(groups, parser.parse_args().rounds)
    )
    each = "MiB", "Compiling"
    tables.show(("Shape", "ms", "MiB", "No limit", *each, '"xla"', *each), rows)


if __name__ == "__main__":
    main()
