"""A cycle of runs, replayed from captured graphs until a limit."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from numflow._arguments import INT64_MAX
from numflow._memory import Array, Blame
from numflow.backends.cuda.codegen import user_call
from numflow.backends.cuda.driver import Handle
from numflow.backends.cuda.run.batch_sizes import Forecast
from numflow.backends.cuda.run.launches import Control, Run
from numflow.backends.interface import TIME_SLICE_SECONDS, Exit
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.cycle import Turn
from numflow.compiler.plan import Space, View
from numflow.errors import UnavailableError
from numflow.graph.dtypes import INT64, DType
from numflow.graph.tensor import Tensor
from numflow.ops.control import custom

if TYPE_CHECKING:
    from numflow.backends.cuda.device import CudaDevice

# The work queued at once. It is a quarter of the most allowed, because it goes by past timings.
QUEUE_SECONDS = 0.025
_MAX_QUEUED_RUNS = 4096
_RUNS_PER_GRAPH = 16, 4, 1
_MAX_GRAPH_LEVELS = 256  # With this many, a graph's own launch no longer counts.
_LEVELS_PER_PIECE = 8  # Of a slow run. Ctrl-C waits for one piece.


class Variant:
    """A run that is ready on the GPU. It keeps the memory that its graphs refer to.

    Attributes:
        seconds: A guess at its time. The first is so long that it is queued alone.
    """

    def __init__(self, device: CudaDevice, turn: Turn, sizes: Sizes, feeds: list[int]) -> None:
        self.run, self.seconds = Run(turn, sizes), TIME_SLICE_SECONDS
        self.choice = list(turn.variants).index(sizes)
        self._queue, blame = device.queue, turn.variants[sizes].blame_largest
        self.arena = device.arena_for(self.run.places.size, blame)
        self.quotes = device.queue.gpu.allocate(2 * INT64.itemsize * len(self.run.checks), blame)
        self.reset_quotes()

        def address(view: View) -> int:
            if view.space is Space.ARENA:
                return int(self.arena.value + view.place)
            return feeds[view.place] if view.space is Space.FEED else device.address(view)

        self._levels = self.run.levels(address, device.control.value, self.quotes.value)
        self._queue.prepare(self._levels)
        self._graphs: dict[int, Handle] = {}
        self._pieces: list[Handle] = []

    @property
    def is_slow(self) -> bool:
        """Whether a run, such as a long scan, may keep Ctrl-C waiting. It is queued alone."""
        return self.seconds >= TIME_SLICE_SECONDS

    def reset_quotes(self) -> None:
        self._queue.upload(self.quotes.value, np.full(2 * len(self.run.checks), INT64_MAX))

    def graphs(self, count: int) -> Iterator[Handle]:
        """The graphs for `count` runs. A slow run is cut into pieces, of which the last commits."""
        starts = range(0, self.run.first_commit + 1, _LEVELS_PER_PIECE)
        if self.is_slow and len(starts) > 1:
            self._pieces = self._pieces or [
                self._queue.capture(self._levels[start:stop])
                for start, stop in itertools.pairwise([*starts, len(self._levels)])
            ]
            yield from self._pieces * count
            return
        for runs in _RUNS_PER_GRAPH:
            if count >= runs and (runs == 1 or runs * len(self._levels) <= _MAX_GRAPH_LEVELS):
                if runs not in self._graphs:
                    self._graphs[runs] = self._queue.capture(self._levels * runs)
                yield from [self._graphs[runs]] * (count // runs)
                count %= runs


class Program:
    """`base.Program` describes its public methods."""

    _variant_type = Variant

    def __init__(
        self, device: CudaDevice, turns: Sequence[Turn], feeds: Sequence[tuple[Sizes, DType, Blame]]
    ) -> None:
        self._device, self._turns = device, turns
        self._feed_memory, self._feeds = device.feeds_for(feeds)
        self._forecast = Forecast(turns, device.word)
        self._variants: dict[tuple[int, Sizes], Variant] = {}
        self._latest: dict[int, Variant] = {}  # For each turn.
        self._last: Variant | None = None
        self._unbound: Sizes = ()
        self._fault: tuple[Tensor, int, int] | None = None
        self._advances = False
        self._tables: dict[int, Array] = {}  # By id.

    def load(self) -> None:
        """Makes ready the bindings that are new."""
        for number, turn in enumerate(self._turns):
            for sizes in turn.variants:
                if (number, sizes) not in self._variants:
                    variant = self._variant_type(self._device, turn, sizes, self._feeds)
                    self._variants[number, sizes] = self._latest[number] = variant
                    self._advances |= "global_step" in variant.run.writes
                    self._tables |= {id(array): array for array in variant.run.tables}

    def feed(self, arrays: Sequence[Array]) -> None:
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
            room = runs - runs_done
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
        return exit_, runs_done, updates_done, self._last.choice if self._last else 0

    def fault(self) -> tuple[Tensor, int, int]:
        assert self._fault is not None
        if cause := user_call.exception(*self._fault[:2]):
            raise custom.failure(self._fault[0], cause)
        return self._fault

    def results(self, views: tuple[View, ...]) -> list[Any]:
        if any(turn.prelude and views is turn.prelude.fetches for turn in self._turns):
            return list(self._unbound)
        assert self._last is not None
        start, download = self._last.arena.value, self._device.download
        return [
            download(start + x.place + x.offset * x.dtype.itemsize, x.shape, x.dtype)[()]
            for x in self._last.run.fetches
        ]

    def _batch(
        self, position: int, room: int, seconds: float, may_guess: bool
    ) -> list[tuple[Variant, int]]:
        """What to queue next, and how often. It is empty if the next batch sizes are not bound."""
        order = self._forecast.order
        latest = self._latest.get(order[position % len(order)])
        # A skipped run's cuBLAS calls would overwrite the results of the one before it.
        room = 1 if self._turns[0].plan.fetches else room
        if room == 1 and may_guess and latest:
            return [(latest, 1)]
        batch: list[tuple[Variant, int]] = []
        seconds = min(seconds, QUEUE_SECONDS)
        for turn, sizes, count in self._forecast.stretches(position, min(room, _MAX_QUEUED_RUNS)):
            if (variant := self._variants.get((turn, sizes))) is None:
                self._unbound = sizes
                break
            fitting = min(count, max(int(seconds / variant.seconds), 0 if batch else 1))
            if fitting:
                batch.append((variant, fitting))
                self._latest[turn] = variant
            if fitting < count:
                break
            seconds -= fitting * variant.seconds
        return batch

    def _replay(self, batch: list[tuple[Variant, int]], updates: int, step: int) -> list[int]:
        """Returns the words of `Control` once all is done."""
        graphs = [graph for variant, count in batch for graph in variant.graphs(count)]
        start = time.perf_counter()
        limits = min(updates, INT64_MAX), min(step, INT64_MAX)
        settings = *limits, 0, 0, 0, 0, Control.NO_FAULT
        try:
            words = self._device.replay(graphs, settings, batch[0][0].is_slow)
        except BaseException:  # Such as Ctrl-C, after a failed check that nobody will report.
            with contextlib.suppress(UnavailableError):
                for variant in {variant for variant, _ in batch}:
                    variant.reset_quotes()
            raise
        seconds, left = time.perf_counter() - start, words[Control.RUNS]
        if left == sum(count for _, count in batch):
            scale = seconds / sum(variant.seconds * count for variant, count in batch)
            for variant in {variant for variant, _ in batch}:
                variant.seconds *= scale
        for self._last, count in batch:  # It ends as the one that was stopped, or else the last.
            if (left := left - count) < 0:
                break
        if Control.OTHER_SIZES < (number := words[Control.FAULT]) < Control.NO_FAULT:
            assert self._last is not None
            address = self._last.quotes.value + 2 * number * INT64.itemsize
            value, limit = self._device.download(address, (2,), INT64).tolist()
            self._fault = self._last.run.checks[number], value, limit
            self._last.reset_quotes()
        return words
