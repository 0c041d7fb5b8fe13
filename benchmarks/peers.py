"""Time, scratch memory and compile time of `fused_attention` and of every peer in JAX."""

import argparse
import statistics

from benchmarks import tables
from benchmarks.race import race
from benchmarks.workloads import LONG, SHORT, Shape, useful_flops

SHAPES = [
    SHORT,
    Shape(batch=1, length=2048, heads=8, kv_heads=8, documents=4),
    *(Shape(batch=8, length=2048, heads=16, kv_heads=4, documents=n) for n in (2, 16, 128)),
    *(LONG._replace(documents=n) for n in (2, 13, 60, 500)),
    Shape(batch=1, length=13_056, heads=8, kv_heads=2, documents=10),
    *(Shape(batch=1, length=131_072, heads=8, kv_heads=2, documents=n) for n in (2, 100, 500)),
]
RIVALS = "TE ids", "TE lengths", "JAX packed", "dense mask", "tokamax", "flash-attn-jax"
NO_LIMIT = "no limit"
"""te_compat too, so its baseline is te_compat with a limit."""


def teraflops(shape, result, backward):
    return (
        result.excuse or f"{useful_flops(shape, backward) / statistics.median(result.ms) / 1e9:.0f}"
    )


def report(measured):
    for backward, title in ((True, "Forward and backward"), (False, "Forward")):
        results = {s: {n: r for (n, b), r in x.items() if b == backward} for s, x in measured}
        print(f"{title}: te_compat's time over each rival's, and without a limit over with one\n")
        tables.show(
            ("Shape", "ms", "TFLOP/s", "Unpacked", *RIVALS, NO_LIMIT),
            (
                (
                    shape,
                    tables.ms(x["te_compat"]),
                    teraflops(shape, x["te_compat"], backward),
                    teraflops(shape._replace(documents=1), x["unpacked"], backward),
                    *(tables.time_over(x["te_compat"], x[name]) for name in RIVALS),
                    tables.time_over(x[NO_LIMIT], x["te_compat"]),
                )
                for shape, x in results.items()
            ),
        )
        print(f"{title}: scratch memory in MiB\n")
        names = "te_compat", *RIVALS, NO_LIMIT
        tables.show(
            ("Shape", *names),
            ((s, *(tables.scratch_mib(x[name]) for name in names)) for s, x in results.items()),
        )
        print(f"{title}: over the shapes that ran\n")
        ran = [[x[name] for x in results.values() if not x[name].excuse] for name in names]
        summaries = {
            "Median compile time, s": lambda x: (
                f"{statistics.median(r.compile_seconds for r in x):.1f}"
            ),
            "Longest compile time, s": lambda x: f"{max(r.compile_seconds for r in x):.1f}",
            "Largest error": lambda x: f"{max(r.error for r in x):.1%}",
        }
        tables.show(
            ("", *names),
            ((label, *(f(x) if x else "-" for x in ran)) for label, f in summaries.items()),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contender")
    names, measured = ("te_compat", "unpacked", *RIVALS, NO_LIMIT), []
    try:
        for item in race(SHAPES, names, parser.parse_args().rounds, passes=(True, False)):
            measured.append(item)
    finally:
        if measured:
            report(measured)


if __name__ == "__main__":
    main()
