"""Timing calls in turns, and reading a profile of the device."""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np

_SECONDS_A_TURN = 0.025


def in_turns(calls, rounds):
    """For each name, the milliseconds that its call took in each round."""

    def seconds(call, repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            results = call()
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / repeats

    repeats = {name: int(_SECONDS_A_TURN / seconds(call, 2)) for name, call in calls.items()}
    times, rng = {name: [] for name in calls}, np.random.default_rng(0)
    for turn in range(rounds):
        # Shuffled, because a hot predecessor lowers the GPU's clock.
        for name in sorted(calls, key=lambda _: rng.random()):
            if repeats[name]:
                seconds(calls[name], max(repeats[name] // 4, 1))
            if repeats[name] or turn < 3:
                times[name].append(seconds(calls[name], repeats[name] or 1) * 1e3)
    return times


def ratio(times, base):
    """The median over the rounds."""
    return float(np.median([a / b for a, b in zip(times, base, strict=False)]))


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
