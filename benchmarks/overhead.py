"""What `fused_attention` and the layer cost beside TransformerEngine's own, in both passes."""

import argparse

from benchmarks import tables
from benchmarks.race import race
from benchmarks.workloads import LONG, SHORT, Shape

SHAPES = [
    shape._replace(window=window)
    for shape in (
        SHORT._replace(spare_slots=27),
        LONG._replace(spare_slots=19),
        Shape(batch=1, length=65536, heads=8, kv_heads=2, documents=46, spare_slots=18),
    )
    for window in (None, (128, 0))
]
RATIOS = {
    "/ TE ids": ("te_compat", "TE ids"),
    "/ TE lengths": ("te_compat", "TE lengths"),
    "Layer": ("layer", "TE layer"),
    "With `segment_descriptor`": ("mended layer", "TE layer"),
    "TE's layer with it": ("mended TE layer", "TE layer"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender")
    names = [*dict.fromkeys(name for pair in RATIOS.values() for name in pair)]
    rows = [
        (
            shape,
            tables.ms(results["te_compat", True]),
            *(tables.time_over(results[a, True], results[b, True]) for a, b in RATIOS.values()),
        )
        for shape, results in race(SHAPES, names, parser.parse_args().rounds)
    ]
    tables.show(("Shape", "ms", *RATIOS), rows)


if __name__ == "__main__":
    main()
