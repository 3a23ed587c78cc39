"""The child processes in which checks run."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CORES = os.sched_getaffinity(0)
RESULT_MARK = "result: "  # Starts a line of a child's output that holds its result so far, in JSON.


class Process:
    """A Python process with a process group of its own, whose output goes to the file `log`."""

    def __init__(self, arguments, environment, log):
        self._log, self._has_ended = log, False
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", *map(str, arguments)],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self.pid = self._process.pid

    def poll(self):
        """The exit status, or `None` while it runs."""
        return self._process.poll()

    def wait_until(self, deadline):
        """Returns the exit status, or `None` if the process had to be killed at `deadline`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        status = self.poll()
        self.kill()
        return status

    def kill(self):
        """Ends the process and all that it started. One stuck in a driver is not waited for."""
        if not self._has_ended:
            self._has_ended = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.1)

    def output(self):
        """All that it printed, but for its results."""
        return "".join(line for line in self._lines() if not line.startswith(RESULT_MARK))

    def last_result(self):
        results = [x for x in self._lines() if x.startswith(RESULT_MARK) and x.endswith("\n")]
        return json.loads(results[-1].removeprefix(RESULT_MARK)) if results else {}

    def _lines(self):
        return self._log.read_text("utf-8", "replace").splitlines(keepends=True)


class Processes(contextlib.ExitStack):
    """Starts children that share a kernel cache and import numflow from this checkout.

    `gpu` is "real", "stand-in" or `None`. Leaving the block kills the children that still run.
    """

    def __init__(self, scratch, cache, gpu):
        super().__init__()
        self.scratch, self._cache, self._gpu = scratch, (cache or scratch).resolve(), gpu
        self._started = 0
        paths = [ROOT, ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "TMPDIR": str(scratch),
            "NUMFLOW_CACHE_DIR": str(self._cache / "numflow"),
            "NUMFLOW_PROGRESS": "0",
            "NUMFLOW_TEST_GPU": "1" if gpu == "real" else "",
            "HYPOTHESIS_PROFILE": "hardware",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Or each child would compile the checkout again.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # An image may have many, and slow ones.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Many processes share the GPU's memory.
        }

    def start(self, *arguments):
        self._started += 1
        process = Process(arguments, self._environment, self.scratch / f"{self._started}.log")
        self.callback(process.kill)
        return process

    def start_timing(self, kind, name, seconds):
        """Starts timings.py, which only compiles if `seconds` is 0."""
        flags = ["--stand-in"] if self._gpu == "stand-in" and kind != "cpu" else []
        return self.start("-m", "hardware_checks.timings", kind, name, seconds, self._cache, *flags)
