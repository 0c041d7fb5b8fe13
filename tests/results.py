"""Writes the record of a run. The support page cites those of the real kernel."""

import dataclasses
import json
import subprocess

from harness.environment import current
from matrix import ROOT


def _commit():
    """With "-dirty" after it if a tracked file has changed. None outside a git checkout."""
    command = "git", "describe", "--always", "--dirty", "--exclude=*"
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


class Recorder:
    """Gathers what the tests that passed gave to `record_property`.

    - ``"model_agrees"``: on how many ``right`` and ``wrong`` inputs both kernels agreed.
    - ``"ranks"``: the ``count`` of real processes, and of the ``gpus`` that they ran on.
    - Any other name is a feature's. It was ``served`` as "native" or "polyfilled", or else was
      "refused" or ran only "forward", for the reason that ``gap`` names.
    """

    def __init__(self, path):
        self.path, self.features, self.ranks, self.model_agrees = path, {}, [], None

    def pytest_runtest_logreport(self, report):
        if report.when != "call" or not report.passed:
            return
        for name, value in report.user_properties:
            if name == "model_agrees":
                self.model_agrees = value
            elif name == "ranks":
                self.ranks.append(value)
            else:
                self.features[name] = value

    def pytest_sessionfinish(self, session, exitstatus):
        if hasattr(session.config, "workerinput"):
            return
        record = dataclasses.asdict(current) | {
            "release": str(current.release),
            "version": str(current.version),
            "selection": session.config.getoption("markexpr"),
            "passed": exitstatus == 0,
            "commit": session.config.getoption("--commit") or _commit(),
            "model_agrees": self.model_agrees,
            "ranks": sorted(self.ranks, key=lambda ranks: ranks["count"]),
            "features": dict(sorted(self.features.items())),
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(record, indent=1) + "\n")
