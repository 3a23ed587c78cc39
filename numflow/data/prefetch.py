"""Prefetching a stream: a background thread reads batches, and runs ask for them by number.

A stream's position is its dataset's counter, as for arrays. Going back, after a rewind or a
restore, starts the iterable again and skips to the batch. Runs that do not train may read ahead of
training; every batch in between is then kept, so that training gets them all.

Waking a thread takes longer than a small step. So the buffer is used in two halves: the native loop
takes one *chunk* of batches while the thread makes the next.

The iterable may depend on training, or may use up its source. So by default the thread is more than
`USUAL_PREFETCH` batches ahead only while a loop is sure to take them before a hook or its caller
runs, and never once the iterable has used the session.
"""

from __future__ import annotations

import contextlib
import operator
import queue
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow._arguments import INT64_MAX, integer
from numflow._memory import Array
from numflow.errors import DeadlineExceededError, FailedPreconditionError
from numflow.graph.core import Node, Tensor
from numflow.runtime.accumulators.waits import Wait
from numflow.runtime.host import host_ops
from numflow.runtime.host.streamed import Stream
from numflow.runtime.host.unlocking import call_unlocked

# How many batches before the wanted one stay in the buffer. The test for the last batch asks for
# the next one, and a failed run goes back by one.
_KEPT_BEHIND = 2
CLOSE_SECONDS = 10  # How long closing waits for the user's code to give a batch.
MAX_HELD_BYTES = 256 * 2**20  # The limit on what runs that do not train may read ahead.
BATCH_OVERHEAD_BYTES = 1024  # The memory of Python's objects for one batch.
# Without a `prefetch`, a chunk is what runs have lately consumed in this time. It is also how long
# a loop waits for a whole chunk before it makes do with less.
CHUNK_SECONDS = 0.004
MAX_CHUNK = 128
USUAL_PREFETCH = 2  # Without a `prefetch`, more batches than these are made only while
MAX_EXTRA_BYTES = 8 * 2**20  # the buffer holds less than this.
_shape_of = operator.attrgetter("shape")
_FLAGS = np.array(False), np.array(True)


class Epoch(NamedTuple):
    """One pass over a stream."""

    number: int
    start: int  # The number of its first batch.


class BufferedBatch(NamedTuple):
    """A batch in the buffer."""

    epoch: Epoch
    arrays: list[Array]
    bytes_before: int  # The memory of the earlier batches that its producer has made.
    alike_from: int  # The number of the batch since which the shapes have not changed.


class StartPoint(NamedTuple):
    """Where a producer thread begins to read.

    Attributes:
        epoch: The first epoch that it reads.
        first: The number of the first batch that is wanted.
        rows: The size that the earlier batches had, if it is known and did not vary.
    """

    epoch: Epoch
    first: int
    rows: int | None


def rows_in(arrays: list[Array]) -> int:
    """Returns the number of rows in a batch."""
    return len(arrays[0]) if arrays[0].ndim else 1


# Yields, for each batch, its epoch and a function that makes its arrays. Skipped ones are not made.
ReadBatches = Callable[[StartPoint], Generator[tuple[Epoch, Callable[[], list[Array]]], None, None]]


class _Producer(threading.Thread):
    """The thread that reads the iterable and buffers the batches from `floor` to `ceiling`.

    It shares no lock with the runs that wait for it. It starts reading only after the producer
    `before` has ended. Batches past `needed` are made only within `MAX_EXTRA_BYTES`.

    Attributes:
        made: The number of the first batch that has not been made.
        is_full: Whether the thread waits because the buffer has too many bytes.
        batch_bytes: The memory of the latest batch.
    """

    def __init__(self, source: ReadBatches, start: StartPoint, before: _Producer | None) -> None:
        super().__init__(name="numflow-prefetch", daemon=True)
        self.batches: dict[int, BufferedBatch] = {}
        self.floor = max(start.first - _KEPT_BEHIND, start.epoch.start)
        self.made = self.needed = self.ceiling = self.floor
        self.is_full, self.batch_bytes = False, BATCH_OVERHEAD_BYTES
        self.waits: set[Wait] = set()
        self.error: BaseException | None = None
        self.is_done = self.is_stopped = self.has_reported = False
        self._source, self._start, self._before = source, start, before
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            if self._before:  # The user's iterables may share a file or a connection.
                self._before.join()
                self._before = None
            with contextlib.closing(self._source(self._start)) as batches:
                self._buffer(batches)
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._wake_readers()

    def _buffer(self, batches: Iterator[tuple[Epoch, Callable[[], list[Array]]]]) -> None:
        number, total, alike_from = self._start.epoch.start, 0, 0
        shapes: list[tuple[int, ...]] = []
        while self._may_make(number, total) and (found := next(batches, None)):
            if number >= self.floor:
                arrays = found[1]()
                if shapes != (shapes := list(map(_shape_of, arrays))):
                    self.batch_bytes = BATCH_OVERHEAD_BYTES + sum(x.nbytes for x in arrays)
                    alike_from = number
                self.batches[number] = BufferedBatch(found[0], arrays, total, alike_from)
                self.made, total = number + 1, total + self.batch_bytes
                if self.waits:
                    self._wake_readers(number)
            number += 1

    def can_answer(self, number: int) -> bool:
        """Whether this producer has batch `number`, or will give it or say that there is none."""
        is_lost = not self.is_alive() and not self.is_done  # Threads do not survive a `fork()`.
        is_spent = (self.has_reported or is_lost) and number not in self.batches
        return number >= self.floor and not (self.is_stopped or is_spent)

    def drop_below(self, floor: int) -> None:
        old, self.floor = self.floor, max(floor, self.floor)
        for number in range(old, floor):
            self.batches.pop(number, None)

    def allow(self, needed: int, ceiling: int) -> None:
        """Moves the end of the buffer's range forward, and wakes the thread."""
        self.needed, self.ceiling = max(needed, self.needed), max(ceiling, self.ceiling)
        self.is_full = False
        if not self.is_done and self._wakeups.empty():
            self._wakeups.put(None)

    def stop(self) -> None:
        self.is_stopped = True
        self._wakeups.put(None)
        self._wake_readers()

    def _may_make(self, number: int, total: int) -> bool:
        """Waits until batch `number`, after `total` bytes, has room. Returns False if stopped."""
        while number > self.needed and not self.is_stopped:
            if number <= self.ceiling:
                oldest = self.batches.get(self.floor)
                if oldest is None or total - oldest.bytes_before < MAX_EXTRA_BYTES:
                    break
                self.is_full = True
                self._wake_readers()
            self._wakeups.get()
        return not self.is_stopped

    def _wake_readers(self, made: int = INT64_MAX) -> None:
        for wait in self.waits.copy():
            if wait.goal <= made:
                wait.wake()


class Prefetcher(Stream):
    """One session's access to a stream. Its callers hold `lock`, which is the engine's."""

    def __init__(
        self, lock: threading.RLock, draw: Node, source: ReadBatches, prefetch: int | None
    ) -> None:
        self._lock = lock
        self._draw, self._source, self._prefetch = draw, source, prefetch
        self._counter = draw.inputs[0]
        self._producer: _Producer | None = None
        self._stop: Callable[[], Any] = lambda: None
        self._epoch = Epoch(0, 0)  # A recent epoch, so that a resume need not read earlier ones.
        self._sizes = set[int]()  # Up to two batch sizes seen, leaving out epochs' last batches.
        self._follows_training = False  # Whether the iterable has used the session.
        self._awaited: list[int] = []  # The numbers of the batches that runs now need.
        self._chunk = max((prefetch or 0) // 2, 1)
        self._last_refill = 0, 0.0  # The number of the batch that was wanted then, and the time.

    def batch(self, run: host_ops.HostRun, number: int) -> BufferedBatch | None:
        """Waits for batch `number` and returns it, or `None` if the stream has ended.

        An error from the iterable is raised here, and the next call starts the iterable again.
        """
        producer = self._await(run, number)
        if number not in producer.batches and producer.error:
            # An error that only a side run has seen is kept, since training must see it too.
            producer.has_reported |= self._draw in run.advanced
            raise producer.error
        if (batch := producer.batches.get(number)) and self._draw in run.advanced:
            self._note_size(producer, number)
        return batch

    def is_last(self, run: host_ops.HostRun, number: int, of_epoch: bool) -> bool:
        """Whether batch `number` is the last, of the stream or of its epoch.

        An error in making the next batch is left for the run that needs that batch.
        """
        batch, producer = self.batch(run, number), self._await(run, number + 1)
        if (following := producer.batches.get(number + 1)) is None:
            return producer.error is None
        return of_epoch and batch is not None and following.epoch != batch.epoch

    def fill(self, run: host_ops.HostRun, number: int, most: int, sure: int) -> None:
        if (producer := self._producer) is None or not producer.can_answer(number):
            return
        self._move(producer, number, sure)
        last = min(number + min(most, self._chunk) - 1, producer.ceiling)
        is_coming = last >= producer.made and not producer.is_done
        if last > number and is_coming and not self._follows_training:
            _wait(run, producer, last, CHUNK_SECONDS)

    def ready(self, nodes: Sequence[Tensor], number: int, most: int) -> list[list[Array]]:
        producer = self._producer
        if not producer or not producer.can_answer(number):
            return [[] for _ in nodes]
        # Whether a batch is the last is known once the next is made. Single runs meet the end.
        flags = any("column" not in node.attrs for node in nodes)
        stop = min(number + min(most, self._chunk), producer.made - flags)
        batches = producer.batches
        while stop > number and (changed := batches[stop - 1].alike_from) > number:
            stop = changed
        chunk = [batches[each] for each in range(number, stop)]

        def results(attrs: Mapping[str, Any]) -> list[Array]:
            if (column := attrs.get("column")) is not None:
                return [batch.arrays[column] for batch in chunk]
            if not attrs["of_epoch"]:
                return [_FLAGS[False]] * len(chunk)
            return [_FLAGS[batches[n + 1].epoch != batches[n].epoch] for n in range(number, stop)]

        return [results(node.attrs) for node in nodes]

    def note_consumed(self, first: int, stop: int) -> None:
        assert self._producer is not None
        self._note_size(self._producer, first)
        self._note_size(self._producer, stop - 1)  # Those in between have the same shapes.
        self._producer.drop_below(min([stop - 1, *self._awaited]) - _KEPT_BEHIND)
        self._note_epoch(self._producer)

    def state_dict(self) -> dict[str, Any]:
        return self._epoch._asdict() | {"sizes": sorted(self._sizes)}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        self._epoch = Epoch(*(integer(f"An epoch's {key}", state[key]) for key in Epoch._fields))
        self._sizes = {integer("A batch size", size) for size in state.get("sizes", ())}

    def note_use(self) -> None:
        self._follows_training |= self._producer is threading.current_thread()

    def note_write(self, values: Mapping[Tensor, Any]) -> None:
        if self._counter in values:
            self._stop()

    def close(self) -> None:
        self._stop()
        if self._producer is None or self._producer is threading.current_thread():
            return
        # The user's generator may be waiting for the session.
        call_unlocked(self._lock, self._producer.join, CLOSE_SECONDS)
        if self._producer.is_alive():  # Python cannot interrupt a thread.
            warnings.warn(
                f"Closing waited {CLOSE_SECONDS} s for the dataset {self._draw.attrs['path']!r}, "
                "whose iterable is blocked. It will be closed when it next yields.",
                stacklevel=2,
            )

    def _await(self, run: host_ops.HostRun, number: int) -> _Producer:
        """Waits until a producer has batch `number` or has ended before it, and returns it."""
        wanted, consumes = [number], self._draw in run.advanced
        if not consumes:
            wanted.append(max(int(run.engine.state.read(self._counter)) - 1, 0))
            self._require_room(wanted[1], number)
        self._awaited += wanted
        try:
            while True:
                producer = self._producer_for(number)
                self._move(producer, number)
                if number in producer.batches or producer.is_done:
                    break
                _wait(run, producer, number)
        finally:
            for each in wanted:
                self._awaited.remove(each)
        if consumes:
            self._note_epoch(producer)
        return producer

    def _move(self, producer: _Producer, number: int, sure: int = 1) -> None:
        """Drops the batches that batch `number` leaves behind, and asks for more if few remain.

        `sure` is as in `Stream.fill`.
        """
        producer.drop_below(min([number, *self._awaited]) - _KEPT_BEHIND)
        is_low = producer.ceiling - number <= self._chunk
        if self._prefetch is not None:
            if is_low:
                producer.allow(number + self._prefetch, number + self._prefetch)
        elif is_low:
            (before, then), now = self._last_refill, time.monotonic()
            if number != before:
                lately = int((number - before) * CHUNK_SECONDS / max(now - then, 1e-9))
                fitting = (MAX_EXTRA_BYTES // producer.batch_bytes - _KEPT_BEHIND - 1) // 2
                self._chunk = max(min(lately, fitting, 2 * self._chunk, MAX_CHUNK), 1)
                self._last_refill = number, now
            extra = 0 if self._follows_training else min(2 * self._chunk - USUAL_PREFETCH, sure - 1)
            producer.allow(number + USUAL_PREFETCH, number + USUAL_PREFETCH + max(extra, 0))
        elif producer.is_full or number >= producer.made:
            producer.allow(number + USUAL_PREFETCH, 0)

    def _note_epoch(self, producer: _Producer) -> None:
        if oldest := producer.batches.get(producer.floor):
            self._epoch = oldest.epoch

    def _note_size(self, producer: _Producer, number: int) -> None:
        """Records, when batch `number` is consumed, the size of a batch that ends no epoch."""
        if number == 0:
            self._sizes.clear()
        batch = producer.batches[number]
        full = batch if number == batch.epoch.start else producer.batches.get(number - 1)
        if full and len(self._sizes) < 2:
            self._sizes.add(rows_in(full.arrays))

    def _require_room(self, trained: int, number: int) -> None:
        """Refuses batch `number` if it cannot be kept for training, which is at batch `trained`."""
        batches = self._producer.batches if self._producer else {}
        first, last = batches.get(trained), batches.get(number - 1)
        if number > trained and self._prefetch == 0:
            cause = "prefetch=0 forbids reading ahead of training"
        elif first and last and last.bytes_before - first.bytes_before > MAX_HELD_BYTES:
            cause = f"{number - trained:,} batches are already held, the most that fit the buffer"
        else:
            return
        raise FailedPreconditionError(
            f"A run that does not train needs the next batch of {self._draw.attrs['path']!r}, "
            f"which would have to be held for training, but {cause}. Evaluate on a second "
            f"Dataset.from_iterable, or feed the batch.\n  built at {self._draw.origin}"
        )

    def _producer_for(self, number: int) -> _Producer:
        """Returns the current producer, or starts a new one if it cannot give batch `number`."""
        old = self._producer
        if old and old.can_answer(number):
            return old
        self._stop()
        first = min(self._awaited)
        epoch = self._epoch if self._epoch.start <= first else Epoch(0, 0)
        rows = min(self._sizes) if len(self._sizes) == 1 else None
        producer = _Producer(self._source, StartPoint(epoch, first, rows), old)
        self._stop = weakref.finalize(self, producer.stop)  # Also for a session never closed.
        producer.start()
        self._producer, self._last_refill = producer, (first, 0.0)
        if self._prefetch is None:
            self._chunk = 1
        return producer


def _wait(
    run: host_ops.HostRun, producer: _Producer, number: int, patience: float | None = None
) -> None:
    """Waits for batch `number` without the engine's lock, until a timeout or a cancellation.

    With `patience`, it gives up quietly after so many seconds, or when the buffer is full.
    """
    wait = Wait(is_take=False, goal=number)

    def block(timeout: float | None) -> None:
        start = time.monotonic()
        while not (number in producer.batches or producer.is_done or producer.is_stopped):
            if error := wait.error or run.canceller.error:
                raise error
            left = None if timeout is None else timeout - (time.monotonic() - start)
            if patience and (producer.is_full or (left or 0) <= 0):
                return
            if left is not None and left <= 0:
                raise DeadlineExceededError(f"Batch {number} did not come within {timeout} s.")
            wait.sleep(left)

    try:
        producer.waits.add(wait)
        run.canceller.waits.add(wait)
        run.wait(patience, block)
    finally:
        producer.waits.discard(wait)
        run.canceller.waits.discard(wait)
