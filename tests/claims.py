"""``pytest -p tests.claims`` fails a run that does not bear out the support page.

Each `te` session runs with it, so the page needs no record of those sessions.
"""

import pytest

from harness.environment import current
from matrix import coverage, features


def pytest_configure(config):
    config.pluginmanager.register(Witness())


class Witness:
    def __init__(self):
        self.outcomes, self.objections = [], []

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.outcomes += report.user_properties

    def pytest_sessionfinish(self, session, exitstatus):
        if exitstatus != pytest.ExitCode.OK or hasattr(session.config, "workerinput"):
            return
        release = str(current.release)
        is_whole = release not in coverage.REPRESENTED_BY
        self.objections = features.objections(release, current.cudnn, self.outcomes, is_whole)
        if self.objections:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.objections:
            terminalreporter.section("the support page is not borne out", red=True)
            for line in *self.objections, "Mend the code, or matrix/features.py and `nox -s docs`.":
                terminalreporter.write_line(line)
