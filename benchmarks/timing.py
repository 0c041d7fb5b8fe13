"""Timing calls in turns, and reading a profile of the device."""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np

_SECONDS_A_TURN = 0.02
_SLOW, _SLOW_ROUNDS = 3, 3


def _seconds(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        results = call()
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / repeats


def in_turns(calls, rounds):
    """For each name, the milliseconds that its call took in each round.

    A long call lowers the GPU's clock for the one after it. So turns are shuffled, and calls that
    take over three times as long as the first have a few rounds of their own at the end.
    """
    guesses = {name: min(_seconds(call, 1) for _ in range(2)) for name, call in calls.items()}
    bound = _SLOW * next(iter(guesses.values()))
    slow = [name for name in calls if guesses[name] > bound]
    times, rng = {name: [] for name in calls}, np.random.default_rng(0)
    for names, count in (([x for x in calls if x not in slow], rounds), (slow, _SLOW_ROUNDS)):
        for _ in range(count):
            for name in sorted(names, key=lambda _: rng.random()):
                repeats = int(_SECONDS_A_TURN / guesses[name])
                if repeats:
                    _seconds(calls[name], repeats // 4 + 1)
                times[name].append(_seconds(calls[name], repeats + 1) * 1e3)
    return times


def ratio(times, base):
    """The median over the rounds, if both ran in the same ones."""
    if len(times) != len(base):
        return float(np.median(times) / np.median(base))
    return float(np.median(np.divide(times, base)))


def profile(call, repeats=5):
    """The plane, name and microseconds of each event in `repeats` calls, and its details."""
    jax.block_until_ready(call())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(repeats):
                jax.block_until_ready(call())
        (path,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(path))
        return [
            (plane.name, event.name, event.duration_ns / 1e3, dict(event.stats))
            for plane in data.planes
            for line in plane.lines
            if "GPU" not in plane.name or line.name.startswith("Stream")
            for event in line.events
        ]
