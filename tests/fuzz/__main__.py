"""Draw calls for a given time, and shrink each one that is wrong."""

import argparse
import ast
import collections
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.fuzz import draws
from tests.fuzz.workers import Worker


def main():
    parser = argparse.ArgumentParser(prog="nox -s fuzz --", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--te", help="the release to model; without it, the real kernel runs")
    parser.add_argument("--seed", type=int, default=int(time.time()), help="of the first draw")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--source", help="a checkout of te_compat to test in place of this one")
    parser.add_argument("--replay", type=ast.literal_eval, help="run one draw, as it was printed")
    options = parser.parse_args()
    source = options.source and os.path.abspath(options.source)
    if options.replay is not None:
        worker = Worker(options.te, source)
        print(found := worker.verdict(options.replay))
        worker.stop()
        sys.exit(isinstance(found, tuple))

    deadline, seeds = time.monotonic() + 60 * options.minutes, itertools.count(options.seed)
    counts, failures = collections.Counter(), []

    def search(_):
        worker = Worker(options.te, source)

        def fails_alike(chosen):
            again = time.monotonic() < deadline and worker.verdict(chosen)
            return isinstance(again, tuple) and again[0] == found[0]

        while time.monotonic() < deadline:
            chosen = draws.draw(seed := next(seeds))
            if any(known.items() <= chosen.items() for known in failures):
                counts["passed over as known"] += 1
            elif isinstance(found := worker.verdict(chosen), tuple):
                counts["wrong"] += 1
                failures.append(least := draws.shrink(chosen, fails_alike))
                print(f'Seed {seed}: {found[0]}. {found[1]}\n  --replay "{least}"', flush=True)
            else:
                counts[found or "right"] += 1
        worker.stop()

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(search, range(options.jobs)))
    print(f"From seed {options.seed}: " + ", ".join(f"{n} {what}" for what, n in counts.items()))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
