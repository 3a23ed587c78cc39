"""The pytest plugin of the processes in pytest_pool.py."""

import os
import time
from pathlib import Path

import pytest

from hardware_checks.pytest_pool import claim_file, write_json


def pytest_addoption(parser):
    parser.addoption("--claims", type=Path, help="the folder that the pool's processes share")


def pytest_configure(config):
    config.pluginmanager.register(Worker(config.getoption("claims")))


class Worker:
    """Runs the tests that it can claim, until one fails, and writes down how each ended."""

    def __init__(self, folder):
        self._folder, self._reports = folder, []

    def pytest_collectreport(self, report):
        # A module that cannot be imported may hold tests of the selection.
        if report.failed and (claim := self._claim(report.nodeid)):
            self._finish(claim, "failed", report.longreprtext)

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def pytest_runtestloop(self, session):
        if not session.items:
            pytest.exit("No test was selected.", pytest.ExitCode.NO_TESTS_COLLECTED)
        write_json(self._folder / "collected", [item.nodeid for item in session.items])
        for item in session.items:
            if not (claim := self._claim(item.nodeid)):
                continue
            self._reports.clear()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            outcomes = {report.outcome for report in self._reports}
            status = next(x for x in ("failed", "skipped", "passed") if x in outcomes)
            self._finish(claim, status, "".join(report.longreprtext for report in self._reports))
            if status == "failed":
                pytest.exit("A test failed.", pytest.ExitCode.TESTS_FAILED)
        pytest.exit("All tests are claimed.", pytest.ExitCode.OK)

    def _claim(self, name):
        """A new claim on the test `name`, or `None` if another process was first."""
        path = claim_file(self._folder, name)
        try:
            path.with_suffix(".claimed").touch(exist_ok=False)
        except FileExistsError:
            return None
        claim = {"name": name, "pid": os.getpid(), "start": time.time(), "status": "running"}
        write_json(path, claim)
        return claim

    def _finish(self, claim, status, output):
        claim |= {"status": status, "output": output, "seconds": time.time() - claim["start"]}
        write_json(claim_file(self._folder, claim["name"]), claim)
