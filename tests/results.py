"""Records what a run showed about each feature, for the support table."""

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
    def __init__(self, path):
        self.path, self.features = path, {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.features.update(report.user_properties)

    def pytest_sessionfinish(self, session, exitstatus):
        if hasattr(session.config, "workerinput"):
            return
        record = dataclasses.asdict(current) | {
            "release": str(current.release),
            "version": str(current.version),
            "selection": session.config.getoption("markexpr"),
            "represented_by": session.config.getoption("--represented-by"),
            "passed": exitstatus == 0,
            "features": dict(sorted(self.features.items())),
        }
        if current.kernel == "real":
            record["commit"] = session.config.getoption("--commit") or _commit()
        if session.config.getoption("--unpinned-jax"):
            record["jax"] = "unpinned"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(record, indent=1) + "\n")
