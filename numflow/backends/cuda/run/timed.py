"""A program that times each kernel with two events, which are nodes of its captured graph."""

from __future__ import annotations

from collections.abc import Iterator

from numflow import _system
from numflow.backends.cuda.codegen.jobs import Job
from numflow.backends.cuda.driver import Handle
from numflow.backends.cuda.run.program import Program, Variant
from numflow.backends.timings import Span, Timing
from numflow.graph.dtypes import INT64


class TimedVariant(Variant):
    """Attributes:
    events: For each kernel of the run, in order, the events before and after it.
    """

    def graphs(self, count: int) -> Iterator[Handle]:
        if not self._graphs:
            kernels = range(sum(map(len, self._levels)))
            self.events = [(self._queue.timer(), self._queue.timer()) for _ in kernels]
            self._graphs[1] = self._queue.capture(self._levels, self.events)
        yield from [self._graphs[1]] * count


class TimedProgram(Program):
    """The same kernels on the same two streams."""

    _variant_type = TimedVariant

    def launch(
        self, skip: int, runs: int, updates: int, step: int, seconds: float
    ) -> tuple[int, int, int, int]:
        result = super().launch(skip, runs, updates, step, seconds)
        self._ended = _system.clock_ns()
        return result

    def timings(self) -> list[Timing]:
        """Events tell only the time between them, so the last is put at the host's wake-up."""
        variant, queue = self._last, self._device.queue
        assert isinstance(variant, TimedVariant)
        first = variant.events[0][0]
        times = [[queue.nanoseconds(first, event) for event in pair] for pair in variant.events]
        origin = self._ended - max(end for _, end in times)
        places = [
            (number % 2, jobs)
            for level in variant.run.contents()
            for number, jobs in enumerate(level)
        ]
        return [
            Timing(
                variant.run.calls_of(job for job in jobs if self._has_run(job, variant)),
                [Span(origin + start, origin + end, stream)],
            )
            for (start, end), (stream, jobs) in zip(times, places, strict=True)
        ]

    def _has_run(self, job: Job, variant: Variant) -> bool:
        """A kernel skips a job whose predicate is false. cuBLAS skips nothing."""
        places = ((x.place + x.offset * INT64.itemsize, value) for x, value in job.when)
        return job.method == "gemm" or all(
            self._device.download(variant.arena.value + at, (), INT64) == value
            for at, value in places
        )
