"""The audit's CPU time against that of ``python -m compileall``, on a tree and on ten copies.

python -m benchmarks.audit path/to/maxtext
"""

import argparse
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from te_compat._src.audit.files.discovery import discover

CONTENDERS = {"compileall": ("compileall", "-f", "-qq"), "audit": ("te_compat", "audit")}


def cpu_seconds(*command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    if "Traceback" in done.stderr:
        sys.exit(done.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    listing = discover([arguments.tree])
    if not listing.code or listing.errors:
        parser.error(f"{arguments.tree} is not a folder of Python files that can be listed")
    audit_seconds = []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            for copy in range(copies):
                for path in listing.code + listing.launchers:
                    target = Path(scratch, str(copy), path.relative_to(arguments.tree))
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, target)
            rounds = [
                [cpu_seconds(*command, scratch) for command in CONTENDERS.values()]
                for _ in range(arguments.rounds)
            ]
        compiling, auditing = map(statistics.median, zip(*rounds, strict=True))
        audit_seconds.append(auditing)
        print(
            f"{len(listing.code) * copies} files: compileall {compiling:.2f} s, "
            f"audit {auditing:.2f} s, ratio {auditing / compiling:.2f}"
        )
    print(f"Ten times the files take {audit_seconds[1] / audit_seconds[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
