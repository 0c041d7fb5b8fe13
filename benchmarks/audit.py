"""The audit's CPU time against that of ``python -m compileall``, on a tree and on copies of it.

python -m benchmarks.audit path/to/maxtext
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CONTENDERS = {"compileall": ("compileall", "-f", "-qq"), "audit": ("te_compat", "audit")}
LEFT_OUT = shutil.ignore_patterns(".git", "__pycache__")


def measure(*command):
    """CPU seconds and peak MiB of ``python -m command``."""
    arguments = [sys.executable, "-m", *command]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        errors = process.stderr.read()
        usage = os.wait4(process.pid, 0)[2]
    if b"Traceback" in errors or b"te-compat: error" in errors:
        sys.exit(errors.decode())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    files = len(list(arguments.tree.rglob("*.py")))
    if not files:
        parser.error(f"{arguments.tree} is not a folder with Python files")
    for copies in arguments.copies:
        with tempfile.TemporaryDirectory() as scratch:
            for copy in range(copies):
                target = Path(scratch, str(copy))
                shutil.copytree(arguments.tree, target, symlinks=True, ignore=LEFT_OUT)
            rounds = [
                [measure(*command, scratch) for command in CONTENDERS.values()]
                for _ in range(arguments.rounds)
            ]
        compiling, auditing = (statistics.median(runs[at][0] for runs in rounds) for at in (0, 1))
        print(
            f"{files * copies} files: compileall {compiling:.2f} s, audit {auditing:.2f} s, "
            f"ratio {auditing / compiling:.2f}, audit's peak {rounds[-1][1][1]:.0f} MiB"
        )


if __name__ == "__main__":
    main()
