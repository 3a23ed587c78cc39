"""Running a cycle of runs on a GPU, by replaying captured CUDA graphs until a limit."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from numflow._arguments import INT64_MAX
from numflow._memory import Array, ErrorContext
from numflow.backends.cuda.codegen import user_call
from numflow.backends.cuda.driver import Handle, Piece
from numflow.backends.cuda.run.batch_sizes import BatchSizeForecast
from numflow.backends.cuda.run.host_calls import HostCall
from numflow.backends.cuda.run.launches import Control, RunKernels
from numflow.backends.cuda.run.memory import CudaMemory
from numflow.backends.cuda.run.temporaries import HostLoop
from numflow.backends.interface import TIME_SLICE_SECONDS, Exit, Fault
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.plan import Space, Value, View
from numflow.errors import UnavailableError
from numflow.graph.dtypes import INT64, DType

# How much work is queued at once: a quarter of a time slice, because past timings may mislead.
QUEUE_SECONDS = 0.025
_MAX_QUEUED_RUNS = 4096
_RUNS_PER_GRAPH = 16, 4, 1
_MAX_GRAPH_LEVELS = 256  # With this many levels, a graph's launch cost is negligible.
_LEVELS_PER_PIECE = 8  # A slow run is cut into pieces of this size. Ctrl-C waits for one piece.


class CapturedRun:
    """A run for given batch sizes, ready on the GPU. It keeps the memory that its graphs refer to.

    Attributes:
        seconds: An estimate of the run's time. It starts so high that the first is queued alone.
        fault_values: For each check, the two words that its error message quotes.
    """

    def __init__(
        self, device: CudaMemory, entry: LoopEntry, sizes: Sizes, feeds: list[int]
    ) -> None:
        self.kernels, self.seconds = RunKernels(entry, sizes), TIME_SLICE_SECONDS
        self.choice = list(entry.variants).index(sizes)
        self._queue, in_context = device.queue, entry.largest(entry.variants[sizes])
        self.arena = device.arena_for(self.kernels.places.size, in_context)
        self.fault_values = device.queue.gpu.allocate(
            2 * INT64.itemsize * len(self.kernels.checks), in_context
        )
        self.reset_fault_values()

        def address(view: View) -> int:
            if view.space is Space.ARENA:
                return int(self.arena.value + view.place)
            return feeds[view.place] if view.space is Space.FEED else device.address(view)

        self._levels = self.kernels.levels(address, device.control.value, self.fault_values.value)
        self._queue.prepare(self._levels)
        self._graphs: dict[int, Handle] = {}
        self._pieces: dict[range, Handle] = {}  # By their levels.
        self._device, self._has_loops = device, any(self.kernels.loops)
        self._on_host: dict[int, list[HostCall]] = {}  # By the number of the level after them.
        go = device.control.value + Control.GO * INT64.itemsize
        for number, job, node in self.kernels.on_host():
            call = HostCall(job, node, device.queue, address, go)
            self._on_host.setdefault(number + 1, []).append(call)

    @property
    def is_slow(self) -> bool:
        """Whether a run, such as a long scan, may keep Ctrl-C waiting, and is queued alone."""
        return self.seconds >= TIME_SLICE_SECONDS

    def reset_fault_values(self) -> None:
        self._queue.upload(
            self.fault_values.value, np.full(2 * len(self.kernels.checks), INT64_MAX)
        )

    def graphs(self, count: int) -> Iterable[Piece]:
        """The graphs for `count` runs. A slow run is cut into pieces, of which the last commits.

        Launch each before taking the next: in a run with loops, its results decide what follows.
        """
        if self._has_loops:
            return (graph for _ in range(count) for graph in self._driven())
        starts = range(0, self.kernels.first_commit + 1, _LEVELS_PER_PIECE)
        if self._on_host or (self.is_slow and len(starts) > 1):
            cuts = itertools.pairwise([*starts, len(self._levels)])
            return [piece for cut in cuts for piece in self._span(range(*cut))] * count
        return [*self._whole_runs(count)]

    def _whole_runs(self, count: int) -> Iterator[Handle]:
        for runs in _RUNS_PER_GRAPH:
            if count >= runs and (runs == 1 or runs * len(self._levels) <= _MAX_GRAPH_LEVELS):
                if runs not in self._graphs:
                    self._graphs[runs] = self._queue.capture(self._levels * runs)
                yield from [self._graphs[runs]] * (count // runs)
                count %= runs

    def _span(self, levels: range) -> list[Piece]:
        """The graph for `levels`, or its parts with the host's calls between them."""
        stops = sorted({levels.stop, *(stop for stop in self._on_host if stop - 1 in levels)})
        pieces: list[Piece] = []
        for start, stop in itertools.pairwise([levels.start, *stops]):
            pieces += [self._piece(range(start, stop))] if any(self._levels[start:stop]) else []
            pieces += self._on_host.get(stop, ())
        return pieces

    def _piece(self, levels: range) -> Handle:
        if levels not in self._pieces:
            self._pieces[levels] = self._queue.capture(self._levels[levels.start : levels.stop])
        return self._pieces[levels]

    def _driven(self) -> Iterator[Piece]:
        """The pieces of one run, as the host follows its branches and loops."""
        device, loops = self._device, self.kernels.loops
        deadline = device.timeout and time.monotonic() + device.timeout

        def pieces(levels: Iterable[int], depth: int) -> Iterator[Piece]:
            for inner, group in itertools.groupby(levels, lambda i: loops[i][depth : depth + 1]):
                own = [*group]
                if not inner:
                    yield from self._span(range(own[0], own[-1] + 1))
                    continue
                for _ in range(inner[0].most):
                    if not self._goes_on(inner[0]):
                        break
                    if inner[0].most == INT64_MAX:
                        device.require_time(deadline)
                    yield from pieces(own, depth + 1)

        return pieces(range(len(loops)), 0)

    def _goes_on(self, loop: HostLoop) -> bool:
        """Waits for the GPU. The flags of a run that has failed or is skipped mean nothing."""
        words = self._device.download(self._device.control.value, (Control.WORDS,), INT64)
        is_running = words[Control.GO] and words[Control.FAULT] == Control.NO_FAULT
        return bool(is_running) and self.holds(loop.when)

    def holds(self, when: Iterable[tuple[View, int]]) -> bool:
        """Whether each flag in the arena now has its value."""
        places = ((x.place + x.offset * INT64.itemsize, value) for x, value in when)
        return all(self._device.download(self.arena.value + at, (), INT64) == n for at, n in places)


class CudaProgram:
    """A program on a GPU. `interface.Program` describes its public methods."""

    _run_type = CapturedRun

    def __init__(
        self,
        device: CudaMemory,
        entries: Sequence[LoopEntry],
        feeds: Sequence[tuple[Sizes, DType, ErrorContext]],
    ) -> None:
        self._device, self._entries = device, entries
        self._feed_memory, self._feeds = device.feeds_for(feeds)
        self._forecast = BatchSizeForecast(entries, device.word)
        self._captured: dict[tuple[int, Sizes], CapturedRun] = {}
        self._latest: dict[int, CapturedRun] = {}  # For each loop entry.
        self._last: CapturedRun | None = None
        self._unbound: Sizes = ()
        self._fault: tuple[Value, int, int] | None = None
        self._advances = False
        self._queues: list[tuple[int, Sequence[Array]]] = []  # With their feeds' addresses.
        self._tables: dict[int, Array] = {}  # By id.

    def load(self) -> None:
        """Prepares a `CapturedRun` for each binding that does not have one yet."""
        for number, entry in enumerate(self._entries):
            for sizes in entry.variants:
                if (number, sizes) not in self._captured:
                    captured = self._run_type(self._device, entry, sizes, self._feeds)
                    self._captured[number, sizes] = self._latest[number] = captured
                    self._advances |= "global_step" in captured.kernels.writes
                    self._tables |= {id(array): array for array in captured.kernels.tables}

    def feed(self, arrays: Sequence[Array], queues: Sequence[Sequence[Array]] = ()) -> None:
        self._queues = list(zip(reversed(self._feeds), reversed(queues), strict=False))
        for address, array in zip(self._feeds, arrays, strict=True):
            self._device.upload(address, array)

    def launch(
        self, skip: int, runs: int, updates: int, step: int, seconds: float
    ) -> tuple[int, int, int, int]:
        device, deadline = self._device, time.perf_counter() + seconds
        for array in self._tables.values():  # The CPU reads a dataset in place, and sees changes.
            device.copy_of(array).refresh(device.upload)
        runs_done = updates_done = 0
        exit_, may_guess = Exit.RUNNING, True
        while exit_ is Exit.RUNNING:
            room = 1 if self._queues else runs - runs_done
            for address, queue in self._queues if runs_done else ():
                device.upload(address, queue[runs_done])
            if self._advances or device.step >= step:  # No run makes more than one update.
                room = min(room, updates - updates_done, max(step - device.step, 1))
            batch = self._batch(skip + runs_done, room, deadline - time.perf_counter(), may_guess)
            if not batch:
                exit_ = Exit.UNBOUND
                break
            words = self._replay(batch, updates - updates_done, step)
            runs_done += words[Control.RUNS]
            updates_done += words[Control.UPDATES]
            assert may_guess or words[Control.RUNS] or words[Control.FAULT] != Control.OTHER_SIZES
            may_guess = words[Control.FAULT] != Control.OTHER_SIZES
            is_over = runs_done >= runs or updates_done >= updates or device.step >= step
            if may_guess and words[Control.FAULT] != Control.NO_FAULT:
                exit_ = Exit.FAULT
            elif runs_done and is_over:
                exit_ = Exit.LIMIT
            elif runs_done and time.perf_counter() >= deadline:
                exit_ = Exit.TIME
        self._queues = []
        return exit_, runs_done, updates_done, self._last.choice if self._last else 0

    def fault(self) -> Fault:
        assert self._fault is not None
        return Fault(*self._fault, user_call.exception(*self._fault[:2]))

    def results(self, views: tuple[View, ...]) -> list[Any]:
        if any(entry.prelude and views is entry.prelude.fetches for entry in self._entries):
            return list(self._unbound)
        assert self._last is not None
        start, download = self._last.arena.value, self._device.download
        return [
            download(start + x.place + x.offset * x.dtype.itemsize, x.shape, x.dtype)[()]
            for x in self._last.kernels.fetches
        ]

    def _batch(
        self, position: int, room: int, seconds: float, may_guess: bool
    ) -> list[tuple[CapturedRun, int]]:
        """Chooses the runs to queue, with their repeats: none if the next sizes are not bound."""
        order = self._forecast.order
        latest = self._latest.get(order[position % len(order)])
        # A skipped run's cuBLAS calls would overwrite the results of the one before it.
        room = 1 if self._entries[0].plan.fetches else room
        if room == 1 and may_guess and latest:
            return [(latest, 1)]
        batch: list[tuple[CapturedRun, int]] = []
        seconds = min(seconds, QUEUE_SECONDS)
        for entry, sizes, count in self._forecast.stretches(position, min(room, _MAX_QUEUED_RUNS)):
            if (captured := self._captured.get((entry, sizes))) is None:
                self._unbound = sizes
                break
            fitting = min(count, max(int(seconds / captured.seconds), 0 if batch else 1))
            if fitting:
                batch.append((captured, fitting))
                self._latest[entry] = captured
            if fitting < count:
                break
            seconds -= fitting * captured.seconds
        return batch

    def _replay(self, batch: list[tuple[CapturedRun, int]], updates: int, step: int) -> list[int]:
        """Queues `batch`, waits for it, updates the time estimates, and returns `Control`."""
        graphs = itertools.chain(*(captured.graphs(count) for captured, count in batch))
        start = time.perf_counter()
        limits = min(updates, INT64_MAX), min(step, INT64_MAX)
        settings = *limits, 0, 0, 0, 0, Control.NO_FAULT
        try:
            words = self._device.replay(graphs, settings, batch[0][0].is_slow)
        except BaseException:  # Such as Ctrl-C, after a failed check that nobody will report.
            with contextlib.suppress(UnavailableError):
                for captured in {captured for captured, _ in batch}:
                    captured.reset_fault_values()
            raise
        seconds, left = time.perf_counter() - start, words[Control.RUNS]
        if left == sum(count for _, count in batch):
            scale = seconds / sum(captured.seconds * count for captured, count in batch)
            for captured in {captured for captured, _ in batch}:
                captured.seconds *= scale
        for self._last, count in batch:  # Finds the run that was stopped, or else the last.
            if (left := left - count) < 0:
                break
        if Control.OTHER_SIZES < (number := words[Control.FAULT]) < Control.NO_FAULT:
            assert self._last is not None
            address = self._last.fault_values.value + 2 * number * INT64.itemsize
            value, limit = self._device.download(address, (2,), INT64).tolist()
            self._fault = self._last.kernels.checks[number], value, limit
            self._last.reset_fault_values()
        return words
