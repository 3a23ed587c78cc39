"""A program that times each kernel with two events, which are nodes of its captured graph."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from numflow import _system
from numflow.backends.cuda.codegen.jobs import GridJob
from numflow.backends.cuda.driver import Handle, Piece
from numflow.backends.cuda.run.program import CapturedRun, CudaProgram
from numflow.backends.timings import Span, Timing


class TimedRun(CapturedRun):
    """A captured run with an event before and after each kernel.

    Attributes:
        events: For each level that the last run launched, the events around each of its kernels.
            In a loop, they hold the times of the last step.
    """

    @functools.cached_property
    def _timers(self) -> list[list[tuple[Handle, Handle]]]:
        timer = self._queue.timer
        return [[(timer(), timer()) for _ in level] for level in self._levels]

    def graphs(self, count: int) -> Iterable[Piece]:
        self.events: dict[int, list[tuple[Handle, Handle]]] = {}
        if self._has_loops:
            return super().graphs(count)
        return self._span(range(len(self._levels))) * count

    def _piece(self, levels: range) -> Handle:
        self.events |= {i: self._timers[i] for i in levels}
        if levels not in self._pieces:
            timers = [pair for i in levels for pair in self._timers[i]]
            self._pieces[levels] = self._queue.capture([self._levels[i] for i in levels], timers)
        return self._pieces[levels]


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
        levels, contents = sorted(captured.events), [*captured.kernels.contents()]
        pairs = [pair for i in levels for pair in captured.events[i]]
        times = [[queue.nanoseconds(pairs[0][0], event) for event in pair] for pair in pairs]
        origin = self._ended - max(end for _, end in times)
        places = [(number % 2, jobs) for i in levels for number, jobs in enumerate(contents[i])]
        return [
            Timing(
                captured.kernels.calls_of(job for job in jobs if self._has_run(job, captured)),
                [Span(origin + start, origin + end, stream)],
            )
            for (start, end), (stream, jobs) in zip(times, places, strict=True)
        ]

    def _has_run(self, job: GridJob, captured: CapturedRun) -> bool:
        """Whether the job ran. A kernel skips one whose predicate is false; cuBLAS skips none."""
        return job.method == "gemm" or captured.holds(job.when)
