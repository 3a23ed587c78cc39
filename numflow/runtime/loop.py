"""The progress of one call of `Session.loop`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from numflow._arguments import INT64_MAX, integer
from numflow._memory import Array
from numflow.backends.interface import TIME_SLICE_SECONDS
from numflow.declarations.readers import Readers
from numflow.declarations.training import Trained
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor
from numflow.graph.walk import explain
from numflow.runtime.engine import Engine
from numflow.runtime.executable import EndOfData, FailedCheck
from numflow.runtime.host.host_ops import HostRun
from numflow.runtime.host.streamed import StreamedCycle
from numflow.runtime.plan_cache import LoopRequests
from numflow.runtime.prepared import PreparedRun

# Python's locks are not fair: without a pause, a loop would take its lock again before a waiting
# thread had woken.
_GIVE_WAY_SECONDS = 2e-4


class Loop:
    """A loop's position in its cycle of runs, and its count of what it has done.

    Attributes:
        runs: The prepared run at each position of the cycle.
        done: The number of updates, if the loop can advance the global step, or else of runs.
        mark: The global step and `done` before the latest runs.
        limit: The value of `done` at which the loop ends.
        advance: The most that one of its runs adds to the step; `None` if that is not known.
        draws: The draws of the loop's own data, whose end is the loop's end.
    """

    def __init__(
        self,
        engine: Engine,
        cycle: LoopRequests,
        feeds: dict[Tensor, Array],
        steps: int | None,
        in_hook: bool,
    ) -> None:
        if in_hook:
            cycle = tuple((request._replace(by_hook=True), repeat) for request, repeat in cycle)
        self.engine, self.cycle, self.feeds = engine, cycle, feeds
        self.has_limit = steps is not None
        self.limit = INT64_MAX if steps is None else integer("steps", steps)
        self.runs: list[PreparedRun] = []
        effects, calls = [], []
        for request, repeat in cycle:
            self.runs += [run := engine.plans.prepare(request)] * repeat
            effects.append(run.effects)
            calls += [node for part in engine.plans.parts(run) for node in part.calls]
        self._has_host_ops = bool(calls)
        self._streamed: StreamedCycle | None = None
        self._streamed_from: list[PreparedRun] = []  # The prepared runs that it was made of.
        self._has_windows = any(effect.conditions for effect in effects)
        self._is_replica = any(node.attrs.get("sets_step") for node in calls)
        advances = [effect.advance for effect in effects]
        self.advance = None if None in advances else max(filter(None, advances), default=0)
        # A loop that trains on a dataset must not end quietly because its test data did.
        datasets = Readers.of(engine.graph).draws & Trained.of(engine.graph).nodes
        self._trained = frozenset().union(*(effect.advancing & datasets for effect in effects))
        self.draws = self._trained or frozenset().union(*(effect.draws for effect in effects))
        if self.advance != 0 and (step := engine.graph.global_step) in feeds:
            raise InvalidArgumentError(explain(step, "cannot be fed to a loop that counts by it"))
        # A stop ends the loops that are running, and all later training. A hook's last
        # evaluation comes after the stop, and may still keep its totals in variables.
        trains = self.advance != 0 if in_hook else any(effect.trains for effect in effects)
        self._stops_ignored = 0 if trains else engine.stops.count
        # Checkpoints hold the position of a training loop in its cycle.
        self._records_position = trains and len(self.runs) > 1
        self.position = self.done = 0
        self.mark = engine.step, 0
        self._resume_cycle()
        self._gave_way = time.monotonic()

    @property
    def is_over(self) -> bool:
        return self.done >= self.limit or self.engine.stops.count > self._stops_ignored

    def next_run(self) -> PreparedRun:
        """Returns the prepared run at the loop's position."""
        run = self.runs[self.position] = self.engine.plans.refresh(self.runs[self.position])
        return run

    def ends_with(self, error: EndOfData) -> bool:
        """Whether `error` is the end of the loop's own data."""
        return error.dataset in self.draws and not (error.is_side and self._trained)

    def count(self, runs: int, updates: int) -> None:
        """Records that the loop has made `runs` more runs, of which `updates` changed the step."""
        self.done += runs if self.advance == 0 else updates
        if len(self.runs) > 1:
            self.position = (self.position + runs) % len(self.runs)
            if self._records_position:
                goes_on = self.done < self.limit
                self.engine.cycle.record(len(self.runs), self.position if goes_on else None)

    def go_back(self, steps: int) -> None:
        """Takes `steps` off the count, after the session has gone back to a checkpoint."""
        if steps and self.advance:
            self.done -= steps // self.advance
            self.position = 0
        self._resume_cycle()

    def follow_rollback(self) -> None:
        """Counts on from a snapshot that a hook has restored, so as to end at the same step."""
        if self.advance:
            step, done = self.mark
            self.done = done + (self.engine.step - step) // self.advance
        if self._records_position:
            self.position = 0
            self._resume_cycle()

    def _resume_cycle(self) -> None:
        if self._records_position:
            position = self.engine.cycle.take_restored(len(self.runs))
            self.position = self.position if position is None else position

    def run_once(
        self, run: PreparedRun, arrays: Sequence[Array], options: Any, metadata: Any = None
    ) -> list[Any]:
        """Makes the loop's next run as `run`, which is `next_run()` with what hooks have added."""
        engine = self.engine
        before = self._updates_received() if self._is_replica else engine.device.step
        results = engine.execute(run, arrays, options, metadata, self._stops_ignored)
        if self._is_replica:  # A worker that was late catches up on several updates at once.
            self.count(1, self._updates_received() - before)
        else:
            self.count(1, engine.device.step != before)
        return results

    def _updates_received(self) -> int:
        return sum(resource.updates_received for resource in self.engine.resources.values())

    def run_natively(
        self, max_step: int = INT64_MAX, seconds: float = TIME_SLICE_SECONDS, runs: int = INT64_MAX
    ) -> None:
        """Makes from one to `runs` runs, until the step reaches `max_step` or the time is up."""
        # After a rollback to before the loop's start, `done` is negative.
        self.engine.catch_up()  # A hook's `next_due` may have changed the graph.
        arrays, left = list(self.feeds.values()), min(self.limit - self.done, INT64_MAX)
        max_runs, requests = left if self.advance == 0 else runs, self.cycle
        fed, queues, streamed = arrays, list[list[Array]](), None
        if self._has_host_ops:
            steps = max(min(left, (max_step - self.engine.step) // (self.advance or 1)), 1)
            if self.advance and not self._has_windows:  # Ask for no more batches than are needed.
                max_runs = min(max_runs, steps * len(self.runs))
            streamed = self._filled_streams(max_runs, min(steps, max_runs))
            if not streamed or not (queues := streamed.queues(self.position, max_runs)):
                self.run_once(self.next_run(), arrays, None)
                return
            max_runs, requests = len(queues[0]), streamed.requests
            fed = [*arrays, *(queue[0] for queue in queues)]
        executable = self.engine.plans.executable(requests, fed)
        seconds = min(seconds, TIME_SLICE_SECONDS)
        try:
            try:
                runs, updates, _ = executable.launch(
                    fed, self.position, max_runs, left, max_step, seconds, queues
                )
            finally:
                if streamed:
                    streamed.note_consumed()
        except FailedCheck as failure:
            self.count(failure.runs, failure.updates)
            step = self.engine.step
            self.engine.skip_or_raise(failure.check, self.next_run(), arrays, self._stops_ignored)
            runs, updates = 1, self.engine.step != step
        self.count(runs, updates)

    def _filled_streams(self, most: int, sure: int) -> StreamedCycle | None:
        """Waits briefly for batches, as `StreamedCycle.fill`, and returns `_streamed_cycle()`."""
        if streamed := self._streamed_cycle():
            stops, run = self.engine.stops, HostRun(self.engine, self.cycle[0][0], None, None)
            try:
                stops.watch(run.canceller, self._stops_ignored)
                streamed.fill(run, self.position, most, sure)
            finally:
                stops.unwatch(run.canceller)
        return self._streamed_cycle()  # The graph may have grown during the wait.

    def _streamed_cycle(self) -> StreamedCycle | None:
        """The cycle with streams' batches as feeds, or `None` if it has other host ops."""
        if not self._streamed_from or not all(run.is_current for run in self._streamed_from):
            plans = self.engine.plans
            prepared = [plans.prepare(request) for request, _ in self.cycle]
            runs = [(*x, plans.parts(run)) for x, run in zip(self.cycle, prepared, strict=True)]
            reading = {bool(parts[0].ahead) for _, _, parts in runs if parts}
            self._streamed = StreamedCycle(self.engine, runs) if reading == {True} else None
            self._streamed_from = prepared
        return self._streamed

    def give_way(self) -> None:
        """Lets other threads have the engine's lock now and then. Call it without the lock."""
        if time.monotonic() - self._gave_way >= TIME_SLICE_SECONDS:
            time.sleep(_GIVE_WAY_SECONDS)
            self._gave_way = time.monotonic()
