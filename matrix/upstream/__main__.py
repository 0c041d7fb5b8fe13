"""Run a seeded sample of tests/jax/test_fused_attn.py from several tags, and print a table."""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from matrix import ROOT

RELEASES = {
    "v1.13": ("1.12.0", "1.13.0", "2.13.0"),
    "v2.4": ("1.13.0", "2.4.0", "2.21.0"),
    "v2.10": ("2.4.0", "2.10.0", "2.21.0"),
    "v2.13": ("2.10.0", "2.13.0", "2.21.0"),
    "v2.18": ("2.13.0", "2.18.0", "2.21.0"),
}
"""For each tag an older release, its own and a newer one."""
_FILES = "tests/jax", "transformer_engine/jax/cpp_extensions/attention.py"


def export(checkout, tag, folder):
    """The package is put out of the way, so that Python cannot import it."""
    archive = subprocess.run(["git", "-C", checkout, "archive", tag, *_FILES], capture_output=True)
    if archive.returncode:
        sys.exit(f"{checkout} gives no tag {tag}: {archive.stderr.decode().strip()}")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    (folder / "transformer_engine").rename(folder / "source")


def launcher(release, is_patched):
    """The start of a command, and its variables. None is the installed release."""
    if release is None:
        return [sys.executable, *("-m", "te_compat", "patch") * is_patched], {}
    from matrix import environments
    from te_compat._src.testing.releases import BY_VERSION

    stack = BY_VERSION[release].stack
    run = environments.python_for(stack), "-m", "te_compat", "run", f"--te={release}"
    return [*run, *["--patch"] * is_patched], {"XLA_FLAGS": environments.xla_flags(stack)}


def outcomes(folder, release, is_patched, count):
    """For each case that ran, its failure or None. If the file does not import, one for all."""
    record = folder / f"{release}-{is_patched}.json"
    start, variables = launcher(release, is_patched)
    path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    done = subprocess.run(
        [
            *(*start, "-m", "pytest", "-q", "-p", "matrix.upstream.plugin", "--tb=short"),
            *("-p", "no:cacheprovider", f"--sample={count}", f"--outcomes={record}"),
            "test_fused_attn.py",
        ],
        cwd=folder / _FILES[0],
        env=os.environ | variables | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    found = json.loads(record.read_text()) if record.exists() else {}
    if len(found) < count:
        lines = (done.stdout + done.stderr).splitlines()
        errors = [line[1:].strip() for line in lines if line.startswith("E ")]
        cause = errors[-1] if errors else f"pytest ended with status {done.returncode}"
        found |= {f"not run {at}": cause for at in range(len(found), count)}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", help="a git checkout of TransformerEngine, with its tags")
    parser.add_argument("tags", nargs="*", help=f"of {', '.join(RELEASES)} (default: all)")
    parser.add_argument("--installed", action="store_true", help="on the installed TE and a GPU")
    parser.add_argument("--sample", type=int, default=12, help="cases that TE does not skip")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.tags) - RELEASES.keys():
        parser.error(f"choose tags from {', '.join(RELEASES)}, not {', '.join(unknown)}")
    tags = arguments.tags or RELEASES
    cells = [(tag, x) for tag in tags for x in ([None] if arguments.installed else RELEASES[tag])]

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        for tag in tags:
            export(arguments.checkout, tag, Path(scratch, tag))
        for _, release in cells:
            launcher(release, False)  # Makes its environment, before the runs race to do so.
        runs = {
            (tag, release): [
                pool.submit(outcomes, Path(scratch, tag), release, is_patched, arguments.sample)
                for is_patched in (False, True)
            ]
            for tag, release in cells
        }
        print("| Tests of | On | Cases | Pass unpatched | Pass patched |\n" + "|---" * 5 + "|")
        failures = {False: collections.defaultdict(list), True: collections.defaultdict(list)}
        for (tag, release), pair in runs.items():
            row, results = [tag, release or "installed"], [run.result() for run in pair]
            passed = (sum(failure is None for failure in found.values()) for found in results)
            print("|", " | ".join(map(str, [*row, arguments.sample, *passed])), "|", flush=True)
            for is_patched, found in zip((False, True), results, strict=True):
                for case, failure in found.items():
                    if failure is not None:
                        failures[is_patched][" on ".join(row), failure[:160]].append(case)
    for is_patched, found in failures.items():
        for (cell, failure), cases in found.items():
            print(f"\n{'Patched' if is_patched else 'Unpatched'}, {cell}: {len(cases)} x {failure}")
            print(*(f"  {case}\n" for case in cases[: None if is_patched else 1]), sep="", end="")
    return bool(failures[True])


if __name__ == "__main__":
    sys.exit(main())
