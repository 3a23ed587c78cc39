"""The chief: the caller's own session, which calls the hooks while others make its updates.

Rounds on the workers and servers take the place of the native loop, and go on until some hook is
due. Then the session fetches all state from the servers, so that hooks and checkpoints find it as
in any other session.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Sequence
from typing import Any, cast

from numflow._arguments import INT64_MAX
from numflow._memory import Array
from numflow.compiler.request import Request
from numflow.declarations.freezing import Freezing
from numflow.declarations.resources import Resources
from numflow.declarations.training import Trained
from numflow.distributed import ctrl_c
from numflow.distributed.coordinator import Coordinator, WorkerProgress
from numflow.distributed.split_graph import SplitGraph
from numflow.errors import CancelledError, FailedPreconditionError, NumflowError
from numflow.graph.core import Tensor, contents
from numflow.hooks.dispatch.remote import RemoteSession
from numflow.hooks.support import interrupts, sigterm
from numflow.runtime.engine import Engine
from numflow.runtime.loop import Loop
from numflow.runtime.prepared import PreparedRun
from numflow.runtime.session import Session

# The state is fetched at least this often. A dead server costs a job with no checkpoint this much.
_PULL_SECONDS = 30.0


class _WorkersExhausted(Exception):
    """Too few workers have data left or want to go on."""


class _RemoteLoop(Loop):
    """A loop in which each step is a round of the coordinator."""

    def __init__(
        self, engine: Engine, split: SplitGraph, coordinator: Coordinator, progress: WorkerProgress
    ) -> None:
        entries = ((Request(split.graph, (), (split.step.compute,)), 1),)
        super().__init__(engine, entries, {}, None, False)
        self._split, self._coordinator, self._progress = split, coordinator, progress

    def run_once(
        self, run: PreparedRun, arrays: Sequence[Array], options: Any, metadata: Any = None
    ) -> list[Any]:
        """Makes one step. Hooks' fetches come from worker 0's batch and the old variables."""
        engine, split, request, results = self.engine, self._split, run.request, []
        fed = zip(request.feeds, arrays, strict=True)
        self._push()
        if not self._coordinator.advance({x.name: array for x, array in fed if x in split.nodes}):
            raise _WorkersExhausted
        targets = tuple(x for x in request.targets if x is not split.step.compute)
        own = request._replace(targets=targets)
        with ctrl_c.postponed():
            values = self._pull()
            if own.fetches or own.targets or metadata is not None:
                draws = engine.plans.prepare(own).effects.draws - Trained.of(engine.graph).nodes
                results = engine.run(own._replace(draws=draws), arrays, options, metadata)
            engine.state.store(values)
        return results

    def run_natively(
        self, max_step: int = INT64_MAX, seconds: float = _PULL_SECONDS, runs: int = INT64_MAX
    ) -> None:
        """Makes steps until `max_step` or the time is up, and then fetches the state."""
        coordinator, end = self._coordinator, time.monotonic() + min(seconds, _PULL_SECONDS)
        self._push()
        try:
            while (goes_on := coordinator.advance({})) and coordinator.step < max_step:
                if self.is_over or sigterm.has_arrived or time.monotonic() >= end:
                    break
        except CancelledError:
            self._catch_up()  # After SIGTERM, a saver is about to save the state.
            raise
        except KeyboardInterrupt as error:
            if not interrupts.cut_off(error):
                with contextlib.suppress(NumflowError):  # If this fails, the older copy is saved.
                    self._catch_up()
            raise
        self._catch_up()
        if not goes_on:
            raise _WorkersExhausted

    def _push(self) -> None:
        """Sends the session's state out. Workers start each step with no micro-batch held."""
        Freezing.of(self._split.graph).note_run([self._split.step.original])
        if any(self.engine.state.read(x) for x in self._split.step.window_totals):
            raise FailedPreconditionError(
                "The checkpoint was saved in the middle of Accumulate's window, and workers cannot "
                "take over the micro-batches that it holds. Resume it without workers until the "
                "next update, or run the optimizer's flush there, and save it again."
            )
        self._coordinator.push(self.engine, self._progress)

    def _catch_up(self) -> None:
        if self._coordinator.step != self.engine.step:
            with ctrl_c.postponed():
                self.engine.state.store(self._pull())

    def _pull(self) -> dict[Tensor, Array]:
        """Moves the session to worker 0's position, and returns the variables for it to store."""
        values, position = self._coordinator.pull(self._progress)
        self._split.go_to(self.engine, position)
        return values


def lead(
    split: SplitGraph, coordinator: Coordinator, hooks: Iterable[Any], plugins: bool
) -> Session:
    """Trains to the end, and returns a session without hooks that has the result."""
    graph = split.graph
    Resources.of(graph).declare(path := contents(graph).claim_path("workers"), WorkerProgress())
    split.step.report_from(path)
    with RemoteSession(graph, hooks, plugins=plugins) as session:
        progress = cast(WorkerProgress, session.engine.resource(path))
        with contextlib.suppress(_WorkersExhausted):
            session.drive(_RemoteLoop(session.engine, split, coordinator, progress))
        return session.end_hooks()
