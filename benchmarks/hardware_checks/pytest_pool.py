"""Runs tests in one pytest process for each core, which is how their kernels compile in parallel.

All processes collect the same tests, and each takes those that no other has claimed. A process
ends at its first failure and another takes its place, because a kernel's fault spoils the GPU's
context for the rest of the process. So a crash or a hang costs only the test that it struck.
"""

import hashlib
import json
import os
import tempfile
import time
from pathlib import Path

from hardware_checks.processes import CORES

MAX_WORKERS = 16
TEST_SECONDS = 120  # A test that takes longer is taken to hang.
_ALL_CLAIMED = 0  # The exit status of a worker that found nothing more to do.


def run(selection, processes, report, deadline):
    """Adds to `report` the result of each test that the pytest arguments `selection` choose."""
    folder = Path(tempfile.mkdtemp(dir=processes.scratch))
    arguments = ["-m", "pytest", "-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    arguments += ["-p", "hardware_checks.pytest_worker", f"--claims={folder}", *selection]
    arguments += ["-p", "hypothesispytest", "-p", "numflow.testing.fixtures"]
    workers = [processes.start(*arguments) for _ in range(min(len(CORES), MAX_WORKERS))]
    reported = set()
    while workers:
        time.sleep(0.1)
        is_late = time.monotonic() >= deadline
        statuses = {worker: worker.poll() for worker in workers}  # Before reading what they wrote.
        claims = _claims(folder)
        for worker, status in statuses.items():
            own = [claim for claim in claims if claim["pid"] == worker.pid]
            unfinished = [claim for claim in own if claim["status"] == "running"]
            hangs = any(time.time() - claim["start"] > TEST_SECONDS for claim in unfinished)
            if status is None and not is_late and not hangs:
                continue
            worker.kill()
            workers.remove(worker)
            for claim in unfinished:
                claim["status"] = "timed out" if status is None else "crashed"
                claim["output"], claim["seconds"] = worker.output(), time.time() - claim["start"]
                write_json(claim_file(folder, claim["name"]), claim)
            if status == _ALL_CLAIMED and not unfinished:
                continue
            if own and not is_late:
                workers.append(processes.start(*arguments))
            elif not own and status is not None and "pytest" not in reported:
                reported.add("pytest")
                report.add("pytest", "crashed", "It could not start.", output=worker.output())
        for claim in claims:
            if claim["status"] != "running" and claim["name"] not in reported:
                reported.add(claim["name"])
                output = claim.get("output", "")
                report.add(claim["name"], claim["status"], seconds=claim["seconds"], output=output)
    listing = folder / "collected"
    names = json.loads(listing.read_text()) if listing.exists() else ["pytest"]
    for name in names:
        if name not in reported:
            report.add(name, "not run")


def _claims(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def claim_file(folder, name):
    """The file that says which process has claimed the test `name`, and later how it ended."""
    return folder / f"{hashlib.sha256(name.encode()).hexdigest()}.json"


def write_json(path, value):
    """Replaces `path` in one step, so that a reader never finds half of it."""
    draft = path.with_suffix(f".{os.getpid()}.part")
    draft.write_text(json.dumps(value))
    draft.replace(path)
