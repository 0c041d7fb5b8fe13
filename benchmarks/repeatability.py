"""Threads trace and replay distinct problems at once, over memory that was filled with NaN.

Every replay must be right, and its output must equal the first of that problem bit for bit,
whichever thread or kind of launch made it. Gradients may differ by rounding.
"""

import argparse
import collections
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from benchmarks import reference
from harness import checks, environment, raw_te
from te_compat._src import reference as oracle

HEADS, MOST_DOCUMENTS = 4, 6
CHOICES = dict(
    head_size=(64, 128, 256),
    group=(1, 2, 4),
    batch=(1, 2, 4),
    length=(505, 1025, 2503),
    dtype=("float16", "bfloat16"),
    window=(None, (37, 0), (300, 0)),
    sinks=(False, False, True),
    segments=("limit", "limit", "no limit", "unpacked"),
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

    def function(self):
        limit = MOST_DOCUMENTS if self.segments == "limit" else None
        options = dict(is_causal=True, local_window_size=self.window, max_segments_per_seq=limit)
        return checks.both_passes(checks.attention("te", **options))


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
    rng = np.random.default_rng([zero_queries, *problem[:4]])
    sizes = problem.batch, problem.length, None, HEADS, HEADS // problem.group, problem.head_size
    shape = checks.Shape(*sizes, dtype=problem.dtype)
    operands, d_output = shape.draw(rng)
    if problem.sinks:
        operands["sinks"] = rng.uniform(4, 6, HEADS).astype(np.float32)
    ids = None
    if problem.segments != "unpacked":
        documents = (np.arange(rng.integers(2, MOST_DOCUMENTS + 1)) + 1 for _ in range(shape.batch))
        ids = np.array([checks.random_row(rng, shape.q_length, x) for x in documents], np.int32)
    operands["query"] *= not zero_queries
    rows = shape.unpacked_ids()[0] if ids is None else ids
    visible = oracle.visibility(rows, is_causal=True, local_window_size=problem.window)
    right = oracle.attention(operands, visible, d_output)
    if zero_queries:
        right["output"] = closed_form(operands, visible)
    return jax.device_put(((operands, ids, d_output), right))


def closed_form(operands, visible):
    """With zero queries, the output is ``sum(V) / (visible + exp(sink))``."""
    value = checks.as_float(operands["value"])
    sums = (np.float32(visible) @ value.reshape(*value.shape[:2], -1)).reshape(value.shape)
    sunk = np.exp(operands.get("sinks", np.full(HEADS, -np.inf)))
    total = np.maximum(visible.sum(axis=2)[..., None] + sunk, 1)  # At padding, the sum is zero.
    return np.float32(sums.repeat(HEADS // value.shape[2], axis=2) / total[..., None])


@jax.jit
def _judge(results, first, right):
    """Whether the output and the gradients differ from the first ones, and the error."""

    def differs(name):
        bits = jnp.dtype(f"uint{8 * results[name].dtype.itemsize}")
        return (results[name].view(bits) != first[name].view(bits)).any()

    gradients = jnp.array([differs(name) for name in results if name != "output"], bool)
    return differs("output"), gradients.any(), reference.difference(results, right)


def _poison(sizes):
    """Leave free blocks of these sizes whose bytes are NaN in every float type."""
    jax.block_until_ready([jnp.full(size, 0xFF, jnp.uint8) for size in sizes])


def stress(problems, threads, replays):
    """Counts of what happened, and the largest error for each dtype."""
    with ThreadPoolExecutor(threads) as pool:
        pairs = pool.map(lambda problem: [draw_inputs(problem, z) for z in (1, 0)], problems)
        inputs = dict(zip(problems, pairs, strict=True))
    first, errors, counts = {}, collections.defaultdict(float), collections.Counter()
    lock, done = threading.Lock(), threading.Event()
    total = threads * len(problems) * len(LAUNCHES) * replays
    progress = tqdm(total=total, unit="replay", mininterval=2)

    def replay(problem, program, variant):
        arguments, right = inputs[problem][variant]
        outputs = [x.size * x.dtype.itemsize for x in jax.tree.leaves(program.out_info)]
        _poison([program.memory_analysis().temp_size_in_bytes, *outputs])
        results = program(*arguments)
        before = first.setdefault((problem, variant), results)
        output, gradients, error = (x.item() for x in _judge(results, before, right))
        wrong = not error <= checks.ROUNDING[problem.dtype]
        with lock:
            counts.update({"replays": 1, "wrong": wrong})
            counts.update({"output differs": output, "gradients differ": gradients})
            errors[problem.dtype] = max(errors[problem.dtype], error)
            progress.update()
        if wrong or output:
            print(f"{problem}: off by {error:.2%}, output differs: {output}", file=sys.stderr)

    def work(seed):
        """Replays of older programs run while other threads trace and compile new ones."""
        rng, programs = np.random.default_rng(seed), []
        for at in rng.permutation(len(problems)):
            problem = problems[at]
            lowered = jax.jit(problem.function()).lower(*inputs[problem][0][0])
            programs += [(problem, lowered.compile(options)) for options in LAUNCHES.values()]
            for program in programs[-len(LAUNCHES) :]:
                for turn in range(replays // 2):
                    replay(*program, turn % 2)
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
    return counts, dict(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--problems", type=int, default=24)
    parser.add_argument("--replays", type=int, default=20, help="of each compiled program")
    options = parser.parse_args()
    environment.start("real")
    print(environment.current, flush=True)
    counts, errors = stress(draw_problems(options.problems), options.threads, options.replays)
    print(", ".join(f"{name}: {count:,}" for name, count in counts.items()))
    print("Largest error:", ", ".join(f"{e:.2%} in {dtype}" for dtype, e in errors.items()))
    return int(bool(counts["wrong"] or counts["output differs"]))


if __name__ == "__main__":
    sys.exit(main())
