"""The example decoder's loss and gradients with each attention: time, and the device's launches."""

import argparse
import collections
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import attentions, tables, timing
from examples import train_decoder
from harness import environment, raw_te
from te_compat import check_segments

ATTENTIONS = ("te_compat", "constant_ids", "no_limit", "dense", "raw", "raw_without_positions")
"""With constant ids the compiler does the segment work, so the gap to te_compat is its cost."""


def scanned(layer, x, layers):
    """MaxText's default: one layer in a loop, computed again for the backward pass."""
    return jax.lax.scan(jax.checkpoint(lambda x, weights: (layer(x, weights), None)), x, layers)[0]


STACKS = {"unrolled": train_decoder.unrolled, "scanned": scanned}


def lowered(size, attention, stack, parameters, tokens, ids, limit):
    if stack == "scanned":
        layers = jax.tree.map(lambda *x: jnp.stack(x), *parameters["layers"])
        parameters = parameters | {"layers": layers}
    if attention == "constant_ids":
        attend = partial(attentions.with_constant, ids, limit)
    else:
        attend = partial(getattr(attentions, attention), limit)
    loss = partial(train_decoder.mean_loss, size, attend, stack=STACKS[stack])
    arguments = jax.device_put((parameters, tokens, ids))
    return jax.jit(jax.value_and_grad(loss)).lower(*arguments), arguments


def launches(call):
    """Kernels and copies on the device in one call, and the most of them that have one name."""
    counts = collections.Counter(name for name, _ in timing.profile(call, repeats=1))
    return counts.total(), max(counts.values(), default=0)


def measure(size, names, rounds):
    tokens, ids = train_decoder.pack(train_decoder.read_documents(), size.length)
    limit = check_segments(ids)
    rows = np.random.default_rng(0).permutation(len(ids))[: size.batch]
    tokens, ids = tokens[rows], ids[rows]
    ids = np.where(ids > 0, ids - ids[:, :1] + 1, 0)  # Raw TransformerEngine needs 1, 2, 3.
    parameters = train_decoder.initialise(size, jax.random.key(0))
    keys = [(name, stack) for stack in STACKS for name in names]
    with raw_te.guard(), ThreadPoolExecutor() as pool:
        parts = [lowered(size, *key, parameters, tokens, ids, limit) for key in keys]
        programs = pool.map(lambda part: partial(part[0].compile(), *part[1]), parts)
        calls = dict(zip(keys, programs, strict=True))
    losses = [float(call()[0]) for call in calls.values()]
    assert np.allclose(losses, losses[0], rtol=2e-3), dict(zip(keys, losses, strict=True))
    return calls, timing.in_turns(calls, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="turns for each attention")
    parser.add_argument("--attentions", nargs="+", choices=ATTENTIONS, default=ATTENTIONS)
    options = parser.parse_args()
    environment.start("real")
    print(f"{environment.current}\n")
    names = list(options.attentions)
    if "raw_without_positions" in names and not environment.current.before("2.14"):
        print("Leaving out raw_without_positions, which this release refuses.\n")
        names.remove("raw_without_positions")
    calls, times = measure(train_decoder.SIZES["full"], names, options.rounds)
    tables.show(
        ("Attention", "Layers", "ms", "Launches", "Most of one kernel"),
        (
            (*key, tables.figure(statistics.median(times[key])), *launches(call))
            for key, call in calls.items()
        ),
    )


if __name__ == "__main__":
    main()
