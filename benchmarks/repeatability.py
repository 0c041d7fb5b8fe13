"""Threads trace and replay distinct problems at once, over memory that was filled with NaN.

The problems take the native routes and the polyfills that a Hopper GPU needs.
Every replay must be right, and its output must equal the first of that problem bit for bit,
whichever thread or kind of launch made it. Gradients may differ by rounding.
"""

import argparse
import collections
import itertools
import math
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from benchmarks import reference, tables
from harness import checks, environment, raw_te


@dataclass(frozen=True)
class Feature:
    """What a problem has besides the other choices. Most need a polyfill on some release."""

    options: dict = field(default_factory=dict)
    fixed: dict = field(default_factory=dict)
    """The choices that it makes itself."""
    has_bias: bool = False
    has_mask: bool = False
    value_size: int | None = None
    keys: object = None
    """For cross-attention, a function from the number of queries to that of keys."""


FEATURES = {
    "Packed": Feature(fixed=dict(sinks=False, segments="limit")),
    "Unpacked": Feature(fixed=dict(segments="unpacked")),
    "Packed sinks": Feature(fixed=dict(sinks=True, segments="limit")),
    "Bias": Feature(fixed=dict(sinks=False), has_bias=True),
    "Bias and sinks": Feature(fixed=dict(sinks=True), has_bias=True),
    "Dense mask": Feature(has_mask=True),
    "Heads of 72 and 20": Feature(fixed=dict(head_size=72), value_size=20),
    "Two-sided window": Feature(dict(is_causal=False), dict(window=(37, 20))),
    "Cross, bottom-right": Feature(
        dict(causal_alignment="bottom_right"), dict(segments="limit"), keys=lambda n: n * 3 // 4
    ),
    "Cross, no mask": Feature(
        dict(is_causal=False),
        dict(window=None, segments="unpacked"),
        keys=lambda n: n // 128 * 128 + 64,  # A known fault lies at these lengths.
    ),
    "Negative scale": Feature(dict(scale=-0.1)),
    "Log-sum-exp, largest logit": Feature(dict(return_residual=True, return_max_logit=True)),
}
HEADS, MOST_DOCUMENTS = 4, 6
STATISTICS = "lse", "max_logit"
CHOICES = dict(
    head_size=(64, 128, 256),
    group=(1, 2, 4),
    batch=(1, 2, 4),
    length=(505, 1025, 2503),
    dtype=("float16", "bfloat16"),
    window=(None, (37, 0), (300, 0)),
    sinks=(False, False, True),
    segments=("limit", "limit", "no limit", "unpacked"),
    feature=tuple(FEATURES),
)
LAUNCHES = {
    "command buffers": {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    },
    "plain launches": {"xla_gpu_enable_command_buffer": ""},
}


class Problem(NamedTuple):
    head_size: int
    group: int
    batch: int
    length: int
    dtype: str
    window: tuple | None
    sinks: bool
    segments: str
    feature: str

    def settled(self):
        """With the choices that its feature makes."""
        return self._replace(**FEATURES[self.feature].fixed)

    def options(self):
        limit = MOST_DOCUMENTS if self.segments == "limit" else None
        options = dict(is_causal=True, local_window_size=self.window, max_segments_per_seq=limit)
        return options | FEATURES[self.feature].options

    def function(self):
        def attend(operands, visibility):
            ids, mask = visibility
            return checks.attention("te", mask=mask, **self.options())(operands, ids)

        return checks.both_passes(attend)


@dataclass
class Tally:
    counts: collections.Counter = field(default_factory=collections.Counter)
    errors: dict = field(default_factory=dict)
    """The largest for each dtype."""

    def add(self, counts, dtype=None, error=0):
        self.counts.update(counts)
        if dtype:
            self.errors[dtype] = max(self.errors.get(dtype, 0), error)


def draw_problems(count):
    """Every value of every choice, about equally often."""
    for seed in range(100):
        rng = np.random.default_rng(seed)
        columns = [[x[at % len(x)] for at in rng.permutation(count)] for x in CHOICES.values()]
        if len(set(rows := list(zip(*columns, strict=True)))) == count:
            return [Problem(*row) for row in rows]
    sys.exit(f"Found no {count} distinct problems. Ask for fewer.")


def draw_inputs(problem, zero_queries):
    """Arguments for the problem's function, and what it should return."""
    rng, feature = np.random.default_rng([zero_queries, *problem[:4]]), FEATURES[problem.feature]
    queries, keys = problem.length, feature.keys(problem.length) if feature.keys else problem.length
    shape = checks.Shape(
        batch=problem.batch,
        q_length=queries,
        kv_length=keys,
        heads=HEADS,
        kv_heads=HEADS // problem.group,
        qk_dim=problem.head_size,
        v_dim=feature.value_size,
        dtype=problem.dtype,
        extras={"bias": (1, HEADS, queries, keys)} if feature.has_bias else {},
    )
    operands, d_output = shape.draw(rng)
    operands["query"] *= not zero_queries
    if problem.sinks:
        operands["sinks"] = rng.uniform(4, 6, HEADS).astype(np.float32)
    ids = None if problem.segments == "unpacked" else _draw_ids(rng, shape, bool(feature.keys))
    mask = rng.random((problem.batch, 1, queries, keys)) < 0.5 if feature.has_mask else None
    rows = shape.unpacked_ids() if ids is None else ids
    right, visible = checks.expected(operands, d_output, rows, mask=mask, **problem.options())
    if zero_queries and not feature.has_bias:
        right["output"] = closed_form(operands, visible)
    return (operands, (ids, mask), d_output), jax.tree.map(np.float32, right)


def _draw_ids(rng, shape, is_cross):
    documents = [np.arange(rng.integers(2, MOST_DOCUMENTS + 1)) + 1 for _ in range(shape.batch)]

    def side(length):
        return np.array([checks.random_row(rng, length, x) for x in documents], np.int32)

    return (side(shape.q_length), side(shape.kv_length)) if is_cross else side(shape.q_length)


def closed_form(operands, visible):
    """With zero queries and no bias, the output is ``sum(V) / (visible + exp(sink))``."""
    value = checks.as_float(operands["value"])
    sums = np.float32(visible) @ value.reshape(*value.shape[:2], -1)
    sums = sums.reshape(*visible.shape[:2], *value.shape[2:])
    sunk = np.exp(operands.get("sinks", np.full(HEADS, -np.inf)))
    total = np.maximum(visible.sum(axis=2)[..., None] + sunk, 1)  # At padding, the sum is zero.
    return np.float32(sums.repeat(HEADS // value.shape[2], axis=2) / total[..., None])


@jax.jit
def _judge(results, first, right):
    """Whether the forward results and the gradients differ from the first ones, and the error."""

    def differ(names):
        def bits(x):
            return x.view(f"uint{8 * x.dtype.itemsize}")

        return jnp.array([(bits(results[x]) != bits(first[x])).any() for x in names]).any()

    statistics = [name for name in STATISTICS if name in results]
    error = reference.difference({x: results[x] for x in results if x not in statistics}, right)
    # The largest logit may be too large by this much, and is so if all logits are equal.
    excess = {"lse": 0, "max_logit": math.log(right["key"].shape[1]) / 1024}
    for name in statistics:  # Logarithms, so the error is absolute. At padding they are -inf.
        nearest = results[name].clip(right[name], right[name] + excess[name])
        off = jnp.where(results[name] == nearest, 0, abs(results[name] - nearest))
        error = jnp.maximum(error, jnp.where(jnp.isnan(off), jnp.inf, off).max())
    forward = "output", *statistics
    return differ(forward), differ(x for x in results if x not in forward), error


def _poison(sizes):
    """Leave free blocks of these sizes whose bytes are NaN in every float type."""
    jax.block_until_ready([jnp.full(size, 0xFF, jnp.uint8) for size in sizes])


def stress(problems, threads, replays, seconds=math.inf):
    """Counts of what happened, and a `Tally` for "All" problems and for each feature.

    After `seconds`, the threads take up no more problems, and finish with those that they have.
    """
    deadline = time.monotonic() + seconds
    problems = [problem.settled() for problem in problems]
    variants = list(itertools.product(problems, (False, True)))
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:  # The oracle takes gigabytes.
        drawn = pool.map(lambda variant: jax.device_put(draw_inputs(*variant)), variants)
        inputs = dict(zip(variants, drawn, strict=True))
    features = {problem.feature for problem in problems}
    tallies = {name: Tally() for name in (*(x for x in FEATURES if x in features), "All")}
    first, lock, done = {}, threading.Lock(), threading.Event()
    total = threads * len(problems) * len(LAUNCHES) * replays
    progress = tqdm(total=total, unit="replay", mininterval=2)

    def count(problem, counts, *error):
        with lock:
            for name in problem.feature, "All":
                tallies[name].add(counts, *error)
            progress.update(counts.get("replays", 0))

    def replay(problem, program, variant):
        arguments, right = inputs[problem, bool(variant)]
        outputs = [x.size * x.dtype.itemsize for x in jax.tree.leaves(program.out_info)]
        _poison([program.memory_analysis().temp_size_in_bytes, *outputs])
        results = program(*arguments)
        before = first.setdefault((problem, variant), results)
        output, gradients, error = (x.item() for x in _judge(results, before, right))
        wrong = not error <= checks.ROUNDING[problem.dtype]
        found = {"wrong": wrong, "output differs": output, "gradients differ": gradients}
        count(problem, {"replays": 1, **found}, problem.dtype, error)
        if wrong or output:
            print(f"{problem}: off by {error:.2%}, output differs: {output}", file=sys.stderr)

    def take_up(problem):
        lowered = jax.jit(problem.function()).lower(*inputs[problem, False][0])
        programs = [(problem, lowered.compile(options)) for options in LAUNCHES.values()]
        for program in programs:
            for turn in range(replays // 2):
                replay(*program, turn % 2)
        return programs

    def work(seed):
        """Replays of older programs run while other threads trace and compile new ones."""
        rng, programs = np.random.default_rng(seed), []
        for problem in (problems[at] for at in rng.permutation(len(problems))):
            if time.monotonic() > deadline:
                count(problem, {"left out": 1})
                continue
            try:
                programs += take_up(problem)
            except Exception:  # The other problems are still worth running.
                print(f"{problem}: {traceback.format_exc()}", file=sys.stderr)
                count(problem, {"raised": 1})
        for turn in rng.permutation(len(programs) * (replays - replays // 2)):
            replay(*programs[turn % len(programs)], turn // len(programs) % 2)

    def change_the_guard():
        while not done.wait(0.002):
            with raw_te.guard(cp_resource="nowhere", dp_resource="elsewhere"):
                done.wait(0.002)

    with progress, ThreadPoolExecutor(threads + 1) as pool:
        meddler = pool.submit(change_the_guard)
        try:
            list(pool.map(work, range(threads)))
        finally:
            done.set()
        meddler.result()
    return tallies["All"].counts, tallies


def report(tallies):
    columns = "replays", "wrong", "output differs", "gradients differ"

    def row(name, tally):
        errors = (f"{tally.errors[x]:.2%}" if x in tally.errors else "-" for x in CHOICES["dtype"])
        return name, *(f"{tally.counts[column]:,}" for column in columns), " / ".join(errors)

    header = "Problems", *map(str.capitalize, columns), "Largest error, float16 / bfloat16"
    tables.show(header, itertools.starmap(row, tallies.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--problems", type=int, default=24, help="12 have every feature once")
    parser.add_argument("--replays", type=int, default=20, help="of each compiled program")
    parser.add_argument(
        "--longest", type=int, default=max(CHOICES["length"]), help="row, in tokens"
    )
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="after which no problem is begun"
    )
    options = parser.parse_args()
    environment.start("modelled" if os.getenv("TE_COMPAT_MODELLED") else "real")
    print(f"{environment.current}\n", flush=True)
    problems = [
        problem._replace(length=min(problem.length, options.longest))
        for problem in draw_problems(options.problems)
    ]
    counts, tallies = stress(problems, options.threads, options.replays, options.seconds)
    report(tallies)
    turns = options.threads * len(problems)
    if counts["left out"]:
        print(f"Time ran out before {counts['left out']} of the threads' {turns} problems.")
    if counts["raised"]:
        print(f"{counts['raised']} of the threads' {turns} problems raised an error.")
    is_bad = counts["wrong"] or counts["output differs"] or counts["raised"]
    return int(bool(is_bad or not counts["replays"]))


if __name__ == "__main__":
    sys.exit(main())
