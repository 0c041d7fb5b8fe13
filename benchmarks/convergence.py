"""Train the example decoder with one attention, or compare such runs with the dense one."""

import argparse
import json
import sys
import zlib
from functools import partial
from pathlib import Path

import jax
import numpy as np

from benchmarks import attentions, tables
from examples import train_decoder
from harness import environment
from te_compat import check_segments

ATTENTIONS = ("dense", "dense_float32", "te_compat", "no_boundaries")
WRONG = "no_boundaries"
MEAN_BOUND, STEP_BOUND = 0.0036, 0.007
"""How far a right run's loss may be from the dense run's: on average, and at any step."""


def train(attention, size, folder):
    tokens, ids = train_decoder.pack(train_decoder.read_documents(), size.length)
    limit, name = check_segments(ids), attention
    if attention == "te_compat" and environment.current.version:
        name += f" on {environment.current.version}"
    _, losses = train_decoder.train(
        size, partial(getattr(attentions, attention), limit), tokens, ids
    )
    data = f"{ids.max():,} documents in {len(ids):,} rows, at most {limit} in one"
    record = dict(name=name, size=size, data=f"{data}, CRC {zlib.crc32(tokens):08x}")
    record |= dict(environment=str(environment.current), losses=losses.tolist())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name.replace(' ', '-')}.json").write_text(json.dumps(record))


def read(folder):
    """Each run's losses, by name."""
    records = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    if len({(record["data"], *record["size"]) for record in records}) > 1:
        sys.exit(f"The runs in {folder} differ in data or size. Use one Python and one --size.")
    runs = {record["name"]: np.array(record["losses"]) for record in records}
    if missing := [x for x in ATTENTIONS if x not in {name.split()[0] for name in runs}]:
        sys.exit(f"{folder} has no run of {' or '.join(missing)}. Train that first.")
    print(f"{records[0]['data']}\n")
    return runs


def compare(runs):
    """Print the table. True if every right run is within the bounds, and the wrong one is not."""
    rows, as_it_should_be = [], True
    for name, losses in runs.items():
        gaps = abs(losses / runs["dense"] - 1)
        within = gaps.mean() <= MEAN_BOUND and gaps.max() < STEP_BOUND
        as_it_should_be &= within != (name == WRONG)
        cells = f"{losses[-100:].mean():.4f}", f"{gaps.mean():.3%}", f"{gaps.max():.3%}"
        rows.append((name, *cells, "yes" if within else "no"))
    tables.show(("Attention", "Loss, last 100 steps", "Mean gap", "Largest gap", "Within"), rows)
    return as_it_should_be


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=(*ATTENTIONS, "compare"))
    parser.add_argument("folder", type=Path, help="where the runs' losses are kept")
    parser.add_argument("--size", choices=train_decoder.SIZES, default="full")
    parser.add_argument("--steps", type=int, help="fewer than the size's own")
    parser.add_argument("--sinks", action="store_true", help="learned sinks and a window of 128")
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="needs matplotlib")
    options = parser.parse_args(arguments)
    if options.what != "compare":
        on_gpu = jax.default_backend() == "gpu"
        environment.start("real" if on_gpu and "dense" not in options.what else "none")
        size = train_decoder.SIZES[options.size]
        size = size._replace(steps=options.steps or size.steps)
        size = size._replace(sinks=True, window=128) if options.sinks else size
        return train(options.what, size, options.folder)
    runs = read(options.folder)
    if options.plot:
        from benchmarks import plots

        plots.convergence(runs, MEAN_BOUND, options.plot)
    return None if compare(runs) else "A right run is out of bounds, or the wrong one is within."


if __name__ == "__main__":
    sys.exit(main())
