"""What a backward pass that repeats bit for bit costs."""

import argparse

from benchmarks import tables
from benchmarks.race import race
from benchmarks.workloads import LONG, SHORT, Shape

SHAPES = [
    SHORT,
    Shape(batch=1, length=4096, heads=16, kv_heads=4, documents=6),
    LONG,
]


CALLS = {
    "te_compat": "packed",
    "deterministic": "packed, deterministic",
    "xla, deterministic": 'packed, deterministic, `"xla"`',
    "unpacked": "unpacked",
    "unpacked, deterministic": "unpacked, deterministic",
}


def cell(result):
    if result.excuse:
        return result.excuse
    repeats = "repeats" if result.repeats_bitwise else "varies"
    return f"{tables.ms(result)} ms, {tables.scratch_mib(result)} MiB, {repeats}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    measured = dict(race(SHAPES, list(CALLS), parser.parse_args().rounds))
    tables.show(
        ("Call", *map(str, measured)),
        ((text, *(cell(x[name, True]) for x in measured.values())) for name, text in CALLS.items()),
    )


if __name__ == "__main__":
    main()
