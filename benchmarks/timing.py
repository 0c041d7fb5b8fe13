"""Timing calls in turns, and reading a profile of the device."""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np

_SECONDS_A_TURN = 0.02
_SLOW, _SLOW_ROUNDS = 3, 3


def _alone(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _in_a_stream(call, repeats):
    """The clock starts with a call already queued, so the device waits for no first launch."""
    for _ in range(repeats // 4 + 1):
        lead = call()
    last = call()
    if all(array.is_ready() for array in jax.tree.leaves(lead)):
        # The host sets the pace, or each call waits for the one before it.
        jax.block_until_ready(last)
        start = time.perf_counter()
        last = call()
    else:
        jax.block_until_ready(lead)
        start = time.perf_counter()
    for _ in range(repeats):
        last = call()
    jax.block_until_ready(last)
    return (time.perf_counter() - start) / (repeats + 1)


def in_turns(calls, rounds):
    """For each name, the milliseconds that its call took in each round.

    A long call lowers the GPU's clock for the one after it. So turns are shuffled, and calls that
    take over three times as long as the first have a few rounds of their own at the end.
    """
    guesses = {name: min(_alone(call) for _ in range(2)) for name, call in calls.items()}
    bound = _SLOW * next(iter(guesses.values()))
    slow = [name for name in calls if guesses[name] > bound]
    times, rng = {name: [] for name in calls}, np.random.default_rng(0)
    for names, count in (([x for x in calls if x not in slow], rounds), (slow, _SLOW_ROUNDS)):
        for _ in range(count):
            for name in sorted(names, key=lambda _: rng.random()):
                call, repeats = calls[name], int(_SECONDS_A_TURN / guesses[name])
                times[name].append(1e3 * (_in_a_stream(call, repeats) if repeats else _alone(call)))
    return times


def ratio(times, base):
    """The median over the rounds, if both ran in the same ones."""
    if len(times) != len(base):
        return float(np.median(times) / np.median(base))
    return float(np.median(np.divide(times, base)))


def profile(call, repeats):
    """The name and microseconds of each kernel and copy that the GPU runs in `repeats` calls."""
    jax.block_until_ready(call())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(repeats):
                jax.block_until_ready(call())
        (path,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(path))
        return [
            (event.name, event.duration_ns / 1e3)
            for plane in data.planes
            for line in plane.lines
            if "GPU" in plane.name and line.name.startswith("Stream")
            for event in line.events
        ]
