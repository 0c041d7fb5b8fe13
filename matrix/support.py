"""Writes docs/support.md from the records in matrix/results. Run as `python -m matrix.support`."""

import itertools
import json
import re

from harness.gaps import GAPS
from matrix import ROOT
from te_compat._src.testing.releases import BUILDS, RELEASES

RESULTS = ROOT / "matrix" / "results"
PAGE = ROOT / "docs" / "support.md"

_INTRODUCTION = """\
# Support

`nox -s support` writes this page from the records that the test sessions leave in
`matrix/results`. [Development](development.md) says how to run them.

| Cell | Meaning |
|---|---|
| GPU | Forward and backward match the oracle on the **real kernel**, which has the feature itself. |
| model | The same with the release's own Python over a **modelled kernel**, on a CPU. That shows nothing of cuDNN's numerics, and its limits only as far as the model knows them. |
| GPU+, model+ | The same, with a [**polyfill**](polyfills.md) around the kernel. |
| (model), (model+) | Not run on this release. The cell is that of the release which it is like, under [Runs](#runs). |
| no [n] | **Refused** with `UnsupportedError`, for reason n below. |
| fwd [n] | On the real kernel the forward pass matches, and the backward pass is refused for reason n. |
| on 1 GPU | Real processes, joined by NCCL, that took turns on one GPU. They ran sharded batches and heads, an explicit mesh, and each strategy of context parallelism. |
| - | **Not run**. In the descriptor's rows, the release has no `SequenceDescriptor`. |

Releases whose cells are all alike share a column. The model acts as a Hopper GPU with cuDNN 9.26.
A cell of the real kernel is from the newest [cuDNN that the release ran with](#runs), so it may need
a polyfill where the model does not.
Nothing has run on ROCm, on an A100 or on more than one GPU. The "sharded" rows ran on CPU meshes.
On a GPU, the "all-to-all" and "steps" rows had all ranks in one process, and "A100's route" is the
plan for an A100, forced on a Hopper GPU.
"""
_STRIPPED = """\
These runs used each release's own Python and host code, with its JAX extension compiled from its
source distribution. GPU code that attention on sm90 never loads was stripped from the library, and
its cuBLAS and NCCL imports were made weak. Before 2.9, a CUDA 12 runtime was supplied beside
JAX's CUDA 13. They show nothing about TransformerEngine's other kernels, or about installing it.
"""


def _load(tier, name):
    path = RESULTS / tier / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def _real_runs(version):
    """There is one record for each cuDNN. The oldest comes first."""
    paths = (RESULTS / "gpu").glob(f"{version}-cudnn*.json")
    return sorted((json.loads(path.read_text()) for path in paths), key=lambda x: x["cudnn"])


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _cell(feature, real, modelled, alike):
    for record, form in (real, "GPU{}"), (modelled, "model{}"), (alike, "(model{})"):
        if record and not record["passed"]:
            return "FAILED"
        if record and feature in record["features"]:
            outcome, _, gap = record["features"][feature].partition(" ")
            if outcome not in ("refused", "forward"):
                return f"on {gap}" if gap else form.format("+" * (outcome == "polyfilled"))
            number = [known.name for known in GAPS].index(gap) + 1
            return f"{'no' if outcome == 'refused' else 'fwd'} [{number}]"
    return "-"


def _records(version):
    modelled = _load("cpu", version)
    alike = modelled and modelled.get("represented_by")
    return next(reversed(_real_runs(version)), None), modelled, alike and _load("cpu", alike)


def _features():
    records = {release.version: _records(release.version) for release in RELEASES}
    found = {name for pair in records.values() for x in pair if x for name in x["features"]}
    features = sorted(found - {"model agrees"})
    columns = {v: [_cell(name, *pair) for name in features] for v, pair in records.items()}
    grouped = []
    for cells, group in itertools.groupby(columns, key=columns.get):
        first, *rest = group
        grouped.append([f"{first} to {rest[-1]}" if rest else first, *cells])
    halves = grouped[: len(grouped) // 2], grouped[len(grouped) // 2 :]
    tables = (list(zip(["Feature", *features], *half, strict=True)) for half in halves)
    return "\n".join(_table(header, rows) for header, *rows in tables)


def _outcome(record):
    return "-" if record is None else "passed" if record["passed"] else "FAILED"


def _modelled_run(record):
    if record is None:
        return "-"
    jax = "newest jax" if record["jax"] == "unpinned" else f"jax {record['jax']}"
    if whole := record.get("represented_by"):
        return f"smoke tests {_outcome(record)}, {jax}; like {whole}"
    return f"{_outcome(record)}, {jax}"


def _modelled_runs():
    return ([x.version, _modelled_run(_load("cpu", x.version))] for x in RELEASES)


def _gpu_runs():
    records = [record for release in RELEASES for record in _real_runs(release.version)]
    for record in sorted(records, key=lambda x: x["cudnn"]):
        result = _outcome(record)
        if record["selection"] != "te":
            result += f", `-m '{record['selection']}'`"
        agrees = "-"
        if verdicts := record["features"].get("model agrees"):  # Such as "5 right, 3 wrong".
            agrees = f"on all {sum(map(int, re.findall('[0-9]+', verdicts)))} inputs"
        cudnn = ".".join(map(str, record["cudnn"]))
        machine = f"{record['device']}, jax {record['jax']}"
        yield [cudnn, record["release"], machine, f"`{record['commit']}`", result, agrees]


def render():
    reasons = "".join(f"{n}. {gap.reason}.\n" for n, gap in enumerate(GAPS, 1))
    builds = (
        [f"`{b.version}`", b.behaves_as, b.note, _outcome(_load("builds", b.name))] for b in BUILDS
    )
    return "\n".join(
        [
            _INTRODUCTION,
            "## Features\n",
            _features(),
            "## Reasons for refusal\n",
            reasons,
            "## Runs\n",
            "### The real kernel\n",
            "A run fails if a [trial](trials.md) does. The last column checks the model. Raw\n"
            "TransformerEngine, without te_compat, was given inputs that it gets right and inputs that\n"
            "it gets wrong. On each of them the modelled kernel gave the real kernel's verdict.\n",
            _table(
                ["cuDNN", "Release", "Machine", "Commit", "Result", "Model agrees"], _gpu_runs()
            ),
            _STRIPPED,
            "### The modelled kernel\n",
            "A release without a run of the real kernel rests on these alone.\n",
            _table(["Release", "Result"], _modelled_runs()),
            "## Development builds and ROCm\n",
            "Each row is the smoke tests on **an NVIDIA release's Python under another version\n"
            "string**, with the modelled kernel. They show that no version number misleads te_compat.\n"
            "The ROCm rows use the model of AMD's gate. AMD's own Python has\n"
            "[run over it](modelled-kernel.md#rocm) too, and its kernels have not run.\n",
            _table(["Version string", "Python of", "What is odd", "Result"], builds),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(render())
