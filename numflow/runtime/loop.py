"""The progress of one call of `Session.loop`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from numflow._arguments import INT64_MAX, integer
from numflow._memory import Array
from numflow.backends.interface import TIME_SLICE_SECONDS
from numflow.compiler.passes.lower import Request
from numflow.errors import InvalidArgumentError
from numflow.graph.node import explain
from numflow.graph.tensor import Tensor
from numflow.runtime.engine import Engine, Turns
from numflow.runtime.executable import EndOfData

# Python's locks are not fair: without a pause, a loop would take its lock again before a waiting
# thread had woken.
_GIVE_WAY_SECONDS = 2e-4


class Loop:
    """A loop's place in its cycle of runs, and its count of what it has done.

    Attributes:
        done: Updates, if the loop can advance the global step, or else runs.
        advance: The most that one of its runs adds to the step; `None` if that is not known.
        draws: Those of its own data, whose end is the loop's end.
    """

    def __init__(
        self,
        engine: Engine,
        turns: Turns,
        feeds: dict[Tensor, Array],
        steps: int | None,
        in_hook: bool,
    ) -> None:
        if in_hook:
            turns = tuple((request._replace(by_hook=True), repeat) for request, repeat in turns)
        self.engine, self.turns, self.feeds = engine, turns, feeds
        self.has_limit = steps is not None
        self.limit = INT64_MAX if steps is None else integer("steps", steps)
        self.requests = [request for request, repeat in turns for _ in range(repeat)]
        surveys = [engine.survey(request) for request, _ in turns]
        self.surveys = [
            s for s, (_, repeat) in zip(surveys, turns, strict=True) for _ in range(repeat)
        ]
        cuts = [engine.parts_of(request) for request, _ in turns] if engine.graph._resources else []
        calls = [node for parts in cuts for part in parts for node in part.calls]
        self._has_host_ops = bool(calls)
        self._is_replica = any(node.attrs.get("sets_step") for node in calls)
        advances = [survey.advance for survey in surveys]
        self.advance = None if None in advances else max(filter(None, advances), default=0)
        # A loop that trains on a dataset must not end quietly because its test data did.
        datasets = {draw for draw, _ in engine.graph._readers.values()} & engine.graph._trained
        self._trained = frozenset().union(*(survey.advancing & datasets for survey in surveys))
        self.draws = self._trained or frozenset().union(*(survey.draws for survey in surveys))
        if self.advance != 0 and (step := engine.graph.global_step) in feeds:
            raise InvalidArgumentError(explain(step, "cannot be fed to a loop that counts by it"))
        # A stop ends the loops that it finds running, and training for good. A hook's last
        # evaluation comes after the stop, and may still keep its totals in variables.
        trains = self.advance != 0 if in_hook else any(survey.trains for survey in surveys)
        self._stops_ignored = 0 if trains else engine.stop_requests
        self._keeps_place = trains and len(self.requests) > 1  # In its cycle, for checkpoints.
        self.position = self.done = 0
        self._resume_cycle()
        self._gave_way = time.monotonic()

    @property
    def is_over(self) -> bool:
        return self.done >= self.limit or self.engine.stop_requests > self._stops_ignored

    def ends_with(self, error: EndOfData) -> bool:
        """Whether `error` is the end of the loop's own data."""
        return error.dataset in self.draws and not (error.is_side and self._trained)

    def count(self, runs: int, updates: int) -> None:
        self.done += runs if self.advance == 0 else updates
        if len(self.requests) > 1:
            self.position = (self.position + runs) % len(self.requests)
            if self._keeps_place:
                goes_on = self.done < self.limit
                self.engine.cycle = (len(self.requests), self.position) if goes_on else None

    def go_back(self, steps: int) -> None:
        """The session has gone back to a checkpoint, and `steps` are to be made again."""
        if steps and self.advance:
            self.done -= steps // self.advance
            self.position = 0
        self._resume_cycle()

    def _resume_cycle(self) -> None:
        if self._keeps_place and self.engine.cycle_to_resume:
            (length, position), self.engine.cycle_to_resume = self.engine.cycle_to_resume, None
            self.position = position if length == len(self.requests) else 0

    def run_once(
        self, request: Request, arrays: Sequence[Array], options: Any, metadata: Any = None
    ) -> list[Any]:
        """The next run, as `request`, to which hooks may have added."""
        engine = self.engine
        # A worker that was late catches up on several updates at once.
        before = engine.shared_updates if self._is_replica else engine.device.step
        results = engine.run(request, arrays, options, metadata, self._stops_ignored)
        self.count(
            1, engine.shared_updates - before if self._is_replica else engine.device.step != before
        )
        return results

    def run_natively(
        self, max_step: int = INT64_MAX, seconds: float = TIME_SLICE_SECONDS, runs: int = INT64_MAX
    ) -> None:
        """From one to `runs` runs, until the step reaches `max_step` or the time is up."""
        arrays, left = list(self.feeds.values()), self.limit - self.done
        if self._has_host_ops:
            self.run_once(self.requests[self.position], arrays, None)
            return
        max_runs = left if self.advance == 0 else runs
        executable = self.engine.executable(self.turns, arrays)
        seconds = min(seconds, TIME_SLICE_SECONDS)
        runs, updates, _ = executable.launch(
            arrays, self.position, max_runs, left, max_step, seconds
        )
        self.count(runs, updates)

    def give_way(self) -> None:
        """Called without the lock, between the parts of the loop."""
        if time.monotonic() - self._gave_way >= TIME_SLICE_SECONDS:
            time.sleep(_GIVE_WAY_SECONDS)
            self._gave_way = time.monotonic()
