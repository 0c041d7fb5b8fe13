"""Where the device's time goes in a forward and backward pass, kernel by kernel."""

import argparse
import collections
from functools import partial

import jax

from benchmarks import tables, timing, workloads
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import LONG, SHORT
from harness import checks, environment, raw_te

RUNS = [
    (SHORT, "te_compat"),
    (SHORT, "TE lengths"),
    (SHORT._replace(spare_slots=27), "te_compat"),
    (LONG._replace(documents=1), "unpacked"),
    (LONG, "te_compat"),
    (LONG, "TE lengths"),
    (LONG._replace(spare_slots=115), "te_compat"),
    (LONG._replace(documents=500), "te_compat"),
]
# A kernel counts under the first of these words that its name has. XLA's have none.
PARTS = {
    "dot_do_o": "dO·O",
    "convert_dq": "dQ to bf16",
    "reduce_head": "GQA sum",
    "memset": "Memsets",
    "tma_setup": "Set-up",
    "transformer_engine": "Set-up",
    "bprop": "Backward",
    "fprop": "Forward",
    "": "Segments",
}
COLUMNS = ("Forward", "Backward", "dO·O", "dQ to bf16", "GQA sum", "Memsets", "Set-up", "Segments")
_REPEATS = 10


def breakdown(call):
    """Microseconds a call under each column, and how many launches the last column has."""
    total, launches = collections.Counter(), collections.Counter()
    for name, microseconds in timing.profile(call, _REPEATS):
        part = next(part for word, part in PARTS.items() if word in name.lower())
        total[part] += microseconds / _REPEATS
        launches[part] += 1
    return *(f"{total[part]:,.0f}" for part in COLUMNS), launches["Segments"] // _REPEATS


def compiled(shape, name):
    attend, segments = CONTENDERS[name].make(shape)
    operands, d_output = workloads.draw(shape)
    arguments = operands, jax.device_put(segments), d_output
    with raw_te.guard():
        return partial(checks.compiled("te", checks.both_passes(attend), *arguments), *arguments)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    environment.start("real")
    print(f"{environment.current}\n")
    calls = {run: compiled(*run) for run in RUNS}
    rows = ((*run, *breakdown(call)) for run, call in calls.items())
    tables.show(("Shape", "Call", *COLUMNS, "Their launches"), rows)


if __name__ == "__main__":
    main()
