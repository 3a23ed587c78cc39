"""The chief: the caller's own session, which calls the hooks and has others make its updates.

Rounds take the place of the native loop, and go on until some hook is due. Then the session fetches
all state from the servers, so that hooks and checkpoints find it as in any other session.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Sequence
from typing import Any, cast

from numflow._arguments import INT64_MAX
from numflow._memory import Array
from numflow.compiler.passes.lower import Request
from numflow.distributed import ctrl_c
from numflow.distributed.coordinator import Progress, Rounds
from numflow.distributed.setup import Parts
from numflow.errors import CancelledError, NumflowError
from numflow.graph.tensor import Tensor
from numflow.hooks.dispatch import interrupts, sigterm
from numflow.hooks.dispatch.bare import BareSession, Training
from numflow.hooks.dispatch.monitored import MonitoredSession
from numflow.runtime.engine import Engine
from numflow.runtime.loop import Loop
from numflow.runtime.session import Session

# The state is fetched at least this often. It is what a dead server costs a job with no checkpoint.
_STRETCH_SECONDS = 30.0


class _Over(Exception):
    """Too few workers have anything left to give."""


class _RemoteLoop(Loop):
    def __init__(self, engine: Engine, parts: Parts, rounds: Rounds, progress: Progress) -> None:
        turns = ((Request(parts.graph, (), (parts.compute,)), 1),)
        super().__init__(engine, turns, {}, None, False)
        self._parts, self._rounds, self._progress = parts, rounds, progress

    def run_once(
        self, request: Request, arrays: Sequence[Array], options: Any, metadata: Any = None
    ) -> list[Any]:
        """Hooks' fetches are computed here, from worker 0's batch and the old variables."""
        engine, parts, results = self.engine, self._parts, []
        fed = zip(request.feeds, arrays, strict=True)
        self._rounds.push(engine, self._progress)
        if not self._rounds.advance({x.name: array for x, array in fed if x in parts.nodes}):
            raise _Over
        own = request._replace(targets=tuple(x for x in request.targets if x is not parts.compute))
        with ctrl_c.postponed():
            values = self._pull()
            if own.fetches or own.targets or metadata is not None:
                draws = engine.survey(own).draws - engine.graph._trained
                results = engine.run(own._replace(draws=draws), arrays, options, metadata)
            engine.store(values)
        return results

    def run_natively(
        self, max_step: int = INT64_MAX, seconds: float = _STRETCH_SECONDS, runs: int = INT64_MAX
    ) -> None:
        rounds, end = self._rounds, time.monotonic() + min(seconds, _STRETCH_SECONDS)
        rounds.push(self.engine, self._progress)
        try:
            while (goes_on := rounds.advance({})) and rounds.step < max_step:
                if self.is_over or sigterm.has_arrived or time.monotonic() >= end:
                    break
        except CancelledError:
            self._catch_up()  # After SIGTERM, a saver is next.
            raise
        except KeyboardInterrupt as error:
            if not interrupts.cut_off(error):
                with contextlib.suppress(NumflowError):  # Then the older copy is saved.
                    self._catch_up()
            raise
        self._catch_up()
        if not goes_on:
            raise _Over

    def _catch_up(self) -> None:
        if self._rounds.step != self.engine.step:
            with ctrl_c.postponed():
                self.engine.store(self._pull())

    def _pull(self) -> dict[Tensor, Array]:
        values, position = self._rounds.pull(self._progress)
        self._parts.go_to(self.engine, position)
        return values


def lead(parts: Parts, rounds: Rounds, hooks: Iterable[Any], plugins: bool) -> Session:
    """Trains to the end, and returns a session without hooks that has the result."""
    graph = parts.graph
    graph._resources[path := graph._paths.claim("workers")] = Progress()
    with MonitoredSession(graph, hooks, plugins=plugins) as session:
        engine = session._engine
        progress = cast(Progress, engine.resource(path))
        loop = _RemoteLoop(engine, parts, rounds, progress)
        with contextlib.suppress(_Over):
            while not loop.is_over:
                with engine.lock:
                    engine.catch_up()
                    session._continue(loop)  # After a dead server, it restores a checkpoint.
                loop.give_way()
        session._training.is_closing = True  # The hooks end, but the variables stay.
        with engine.lock:
            session._roster.close(session._bare, None)
    engine.stop_requests = 0
    result = BareSession(engine, Training(lambda metrics: None))
    result._belongs_to_hooks = False
    return result
