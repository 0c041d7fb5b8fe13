"""Writes docs/support.md. Run as `python -m matrix.support`.

How a feature is served comes from `matrix.features`, to which the modelled sessions are held. The
records of the real kernel only show where it has passed, since each is of its own commit.
"""

import json
import re
import textwrap

from packaging.version import Version

from harness.gaps import GAPS
from matrix import ROOT, coverage
from matrix.features import CUDNN, FEATURES
from te_compat._src.testing.releases import BUILDS, BY_VERSION

RECORDS = ROOT / "matrix" / "results" / "gpu"
PAGE = ROOT / "docs" / "support.md"

_TEMPLATE = """\
<!-- Written by `nox -s docs`. Edit matrix/support.py or matrix/features.py. -->
# Support

te_compat runs on TransformerEngine (TE) {first} to {last}. A feature is **native** if the kernel
takes the call as it is, and **polyfilled** if te_compat [builds it](polyfills.md) from calls that
the kernel does take. Before the release that a row names, it is polyfilled unless the row says
otherwise.

## Features

{features}

The middle column is for packed input on a Hopper GPU with cuDNN {cudnn}, and `nox` checks it over the
[modelled kernel](#the-modelled-kernel). Another GPU, an older cuDNN or a [known fault](faults.md)
can make a polyfill necessary.

"Real kernel" means that the feature's tests, which hold outputs and gradients against a dense
reference, also [passed on a GPU](#the-real-kernel): on {real}, unless the row names fewer. Other
releases rest on the model alone.

**Nothing has run on ROCm, on an A100 or on more than one GPU.**

## Reasons for refusal

With `implementation="te"`, these raise `UnsupportedError`:

{reasons}

## Runs

### The real kernel

A run shows that the suite passed at its commit, where a feature may have taken another route than
it does today. It fails if a [trial](trials.md) does.

{runs}

The last column checks the model. Raw TE, without te_compat, was given inputs that it gets right and
inputs that it gets wrong. On each, the modelled kernel gave the real kernel's verdict.

{ranks}

These runs used each release's own Python and host code, with its JAX extension compiled from its
source distribution. GPU code that attention on sm90 never loads was stripped from the library, and
its cuBLAS and NCCL imports were made weak. Before 2.9, a CUDA 12 runtime was supplied beside JAX's
CUDA 13. So the runs show nothing about TE's other kernels, or about installing it.

### The modelled kernel

Each release's own Python runs on a CPU over a [model of the kernel](modelled-kernel.md), with
sharding over a mesh of CPU devices. That shows nothing of cuDNN's numerics, and its limits only as
far as the model knows them.

The whole suite runs on {whole}. The other {partial} releases run only the smoke tests, which include
packed causal attention, sinks, sharding, the ring, the Flax layer and TE's own calls with our
descriptor. Their other features are not tested; the claim is copied from a similar release, which
`matrix/coverage.py` names.

### Development builds and ROCm

The smoke tests also run on an NVIDIA release's Python under the version strings of development and
source builds ({builds}) and of AMD's builds ({rocm}), which shows that no version number misleads
te_compat. AMD's strings get the model of AMD's gate, the rules by which TE accepts a call. AMD's own Python
has [run over that](modelled-kernel.md#rocm) too.
"""
_RANKS = """\
On TE {releases}, groups of {counts} real processes ran sharded batches and heads, an explicit mesh and each
strategy of context parallelism. NCCL joined them, and they took turns on one GPU."""


def read_records():
    """One for each run, by release, cuDNN and selection of tests."""
    records = [json.loads(path.read_text()) for path in RECORDS.glob("*.json")]
    return sorted(records, key=lambda x: (Version(x["release"]), x["cudnn"], x["selection"]))


def _listed(items):
    *others, last = dict.fromkeys(map(str, items))
    return f"{', '.join(others)} and {last}" if others else last


def _short(release):
    return release.removesuffix(".0")


def _table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _served(claim):
    text = claim.served
    if claim.since:
        text += f" from {claim.since}"
        text += "" if claim.before == "polyfilled" else f", {claim.before} before"
    return f"{claim.where}: {text}" if claim.where else text.capitalize()


def _shows(record, feature):
    """Whether both passes were right in this run, or the call was refused as is claimed."""
    if feature.needs_ranks:
        return bool(record["ranks"])
    is_refused = all(claim.served == "refused" for claim in feature.claims)
    wanted = {"refused"} if is_refused else {"native", "polyfilled"}
    cases = feature.real_cases or feature.cases
    return {record["features"].get(case, {}).get("served") for case in cases} <= wanted


def _passed_releases(records):
    return list(dict.fromkeys(_short(record["release"]) for record in records if record["passed"]))


def _evidence(feature, records):
    releases = _passed_releases(record for record in records if _shows(record, feature))
    if not releases:
        return "The model alone"
    text = "Real kernel"
    if releases != _passed_releases(records):
        text += f" on {_listed(releases)}"
    return f"{text}, {feature.caveat}" if feature.caveat else text


def _run(record):
    agrees = record["model_agrees"]
    return (
        _short(record["release"]),
        ".".join(map(str, record["cudnn"])),
        f"`{record['commit']}`",
        f"`{record['selection']}`" + ("" if record["passed"] else " **FAILED**"),
        f"{agrees['right'] + agrees['wrong']} inputs" if agrees else "Not run",
    )


def _runs(records):
    machines = {}
    for record in records:
        machines.setdefault(f"{record['device']}, with jax {record['jax']}", []).append(record)
    header = "Release", "cuDNN", "Commit", "Tests, by marker", "Model agrees on"
    return "\n\n".join(f"On {x}:\n\n{_table(header, map(_run, of))}" for x, of in machines.items())


def _ranks(records):
    records = [record for record in records if record["passed"] and record["ranks"]]
    if not records:
        return "No run had several processes."
    counts = sorted(ranks["count"] for record in records for ranks in record["ranks"])
    return _RANKS.format(releases=_listed(_passed_releases(records)), counts=_listed(counts))


def _filled(block):
    """A paragraph in lines of 100 characters, with each link on one line."""
    if block.startswith(("|", "-", "<")):
        return block
    block = re.sub(r"\[.*?\]", lambda link: link[0].replace(" ", "\N{NBSP}"), block)
    return textwrap.fill(block, 100, break_on_hyphens=False).replace("\N{NBSP}", " ")


def render():
    records, releases = read_records(), list(map(_short, BY_VERSION))
    rows = [(x.name, ". ".join(map(_served, x.claims)), _evidence(x, records)) for x in FEATURES]
    page = _TEMPLATE.format(
        first=releases[0],
        last=releases[-1],
        features=_table(("Feature", "How it is served", "Rests on"), rows),
        cudnn=".".join(map(str, CUDNN)),
        real=_listed(_passed_releases(records)),
        reasons="\n".join(f"- {gap.reason}." for gap in GAPS),
        runs=_runs(records),
        ranks=_ranks(records),
        whole=_listed(_short(x) for x in BY_VERSION if x not in coverage.REPRESENTED_BY),
        partial=len(coverage.REPRESENTED_BY),
        builds=", ".join(dict.fromkeys(f"`{x.version}`" for x in BUILDS if not x.is_rocm)),
        rocm=", ".join(dict.fromkeys(f"`{x.version}`" for x in BUILDS if x.is_rocm)),
    )
    return "\n\n".join(map(_filled, page.strip().split("\n\n"))) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
