"""What a backward pass that repeats bit for bit costs."""

import argparse

from benchmarks import tables
from benchmarks.race import race
from benchmarks.workloads import Shape

SHAPES = [
    Shape(batch=8, length=512, heads=8, kv_heads=8, documents=5),
    Shape(batch=1, length=8192, heads=8, kv_heads=2, documents=13),
    Shape(batch=4, length=8192, heads=32, kv_heads=8, documents=13),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    names, rows = ("te_compat", "deterministic"), []
    for shape, results in race(SHAPES, names, parser.parse_args().rounds):
        pair = [results[name, True] for name in names]
        repeats = ("-" if x.excuse else "yes" if x.repeats_bitwise else "no" for x in pair)
        cells = map(tables.ms, pair), map(tables.scratch_mib, pair), repeats
        rows.append((shape, *map(" / ".join, cells)))
    tables.show(("Shape", "ms, default / deterministic", "Scratch, MiB", "Repeats"), rows)


if __name__ == "__main__":
    main()
