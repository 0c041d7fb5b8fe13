"""The installed release's rows of the comparison between releases, forward and backward."""

import argparse

from benchmarks import tables
from benchmarks.race import race
from benchmarks.workloads import LONG

# Up to 2.14, ids with a window make TransformerEngine build a length x length mask.
SHAPES = [LONG, LONG._replace(window=(128, 0))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    names, rows = ("te_compat", "TE ids"), []
    for shape, results in race(SHAPES, names, parser.parse_args().rounds):
        ours, raw = (results[name, True] for name in names)
        scratch = map(tables.scratch_mib, (ours, raw))
        compiling = (f"{result.compile_seconds:.1f}" for result in (ours, raw))
        cells = tables.ms(ours), tables.time_over(ours, raw), *map(" / ".join, (scratch, compiling))
        rows.append((shape, *cells))
    tables.show(("Shape", "ms", "te_compat / TE ids", "Scratch, MiB", "Compiling, s"), rows)


if __name__ == "__main__":
    main()
