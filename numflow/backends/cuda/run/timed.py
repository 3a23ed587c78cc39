"""A program that times each kernel with two events, which are nodes of its captured graph."""

from __future__ import annotations

from collections.abc import Iterator

from numflow import _system
from numflow.backends.cuda.codegen.jobs import GridJob
from numflow.backends.cuda.driver import Handle
from numflow.backends.cuda.run.program import CapturedRun, CudaProgram
from numflow.backends.timings import Span, Timing
from numflow.graph.dtypes import INT64


class TimedRun(CapturedRun):
    """A captured run with an event before and after each kernel.

    Attributes:
        events: For each kernel of the run, in order, the events before and after it.
    """

    def graphs(self, count: int) -> Iterator[Handle]:
        if not self._graphs:
            kernels = range(sum(map(len, self._levels)))
            self.events = [(self._queue.timer(), self._queue.timer()) for _ in kernels]
            self._graphs[1] = self._queue.capture(self._levels, self.events)
        yield from [self._graphs[1]] * count


class TimedCudaProgram(CudaProgram):
    """A program that times the usual kernels, on the usual two streams."""

    _run_type = TimedRun

    def launch(
        self, skip: int, runs: int, updates: int, step: int, seconds: float
    ) -> tuple[int, int, int, int]:
        result = super().launch(skip, runs, updates, step, seconds)
        self._ended = _system.clock_ns()
        return result

    def timings(self) -> list[Timing]:
        """The kernels of the last run, on the host's clock.

        Events tell only the time between them, so the last event is put where the host woke up.
        """
        captured, queue = self._last, self._device.queue
        assert isinstance(captured, TimedRun)
        first = captured.events[0][0]
        times = [[queue.nanoseconds(first, event) for event in pair] for pair in captured.events]
        origin = self._ended - max(end for _, end in times)
        places = [
            (number % 2, jobs)
            for level in captured.kernels.contents()
            for number, jobs in enumerate(level)
        ]
        return [
            Timing(
                captured.kernels.calls_of(job for job in jobs if self._has_run(job, captured)),
                [Span(origin + start, origin + end, stream)],
            )
            for (start, end), (stream, jobs) in zip(times, places, strict=True)
        ]

    def _has_run(self, job: GridJob, captured: CapturedRun) -> bool:
        """Whether the job ran. A kernel skips one whose predicate is false; cuBLAS skips none."""
        places = ((x.place + x.offset * INT64.itemsize, value) for x, value in job.when)
        return job.method == "gemm" or all(
            self._device.download(captured.arena.value + at, (), INT64) == value
            for at, value in places
        )
