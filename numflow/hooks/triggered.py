"""The base of hooks that do something now and then."""

from __future__ import annotations

import time
from typing import Any

from numflow.errors import InvalidArgumentError
from numflow.graph.tensor import Tensor
from numflow.hooks import lookup, monitoring
from numflow.hooks.bare import BareSession
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.spec import Hook
from numflow.hooks.triggers import HookTrigger
from numflow.hooks.updates import Updates
from numflow.runtime.session import Session

Elapsed = tuple[float, int] | None


class TriggeredHook(Hook):
    """Calls `on_trigger` with the values of `fetches` whenever `trigger` fires.

    With `trigger_at_end` it also fires when the session ends, unless the last step just fired or no
    step ran. That is one more run, on the final variables, the last batch and the last feeds, which
    writes nothing.

    If `fetches` need the placeholders of another optimizer than a run's, the firing waits for the
    next run that can compute them.

    Attributes:
        fetches: What the hook needs from the run. Set it in `__init__` or in `begin`.
    """

    fetches: Any = None
    _is_owed = False  # Whether it has had to pass over a run that fired its trigger.

    def __init__(self, trigger: HookTrigger, trigger_at_end: bool = True) -> None:
        if not isinstance(trigger, HookTrigger):
            raise InvalidArgumentError(
                f"Expected a trigger, such as StepHookTrigger(100), not {trigger!r}."
            )
        self.trigger, self.trigger_at_end = trigger, trigger_at_end
        self._reset()

    def on_first_trigger(self, run_context: SessionRunContext) -> None:
        """Called once, before the run that first fires."""

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        """Called after a run that fires, with the global step after it.

        `elapsed` is `None` the first time, and later (seconds, steps) since the last firing.
        """

    def next_due(self, step: int) -> int | float | None:
        if self._is_owed:
            return step + 1
        return self.trigger.next_due(step, self._last and self._last[0])

    def before_session_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        if run_context._survey.advance == 0:
            return None
        self._announce(run_context)
        return SessionRunArgs(self.fetches)

    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        step, due = run_context.session._engine.step, self.next_due(run_context.step)
        if due is None or step == run_context.step or run_context._survey.advance == 0:
            return
        if (time.monotonic() if isinstance(due, float) else step) >= due:
            self._is_owed = id(self) in run_context._passed_over
            if not self._is_owed:
                self._fire(step, run_result, run_context.session)

    def end(self, session: Session) -> None:
        self._fire_at_end(session)

    def __getstate__(self) -> dict[str, Any]:
        """Tensors in `fetches` travel as their names."""
        return vars(self) | {"fetches": lookup.as_names(self.fetches)}

    def _reset(self) -> None:
        """Each session calls this itself, so that a subclass has no `super()` call to forget."""
        self._last: tuple[float, int] | None = None  # The time and step of the last firing.
        self._is_announced = self._is_owed = False

    def _fetches_for(self, updates: Updates, fed: frozenset[Tensor]) -> Any:
        """The part of `fetches` that belongs to a run with `updates`, or `None` if none does."""
        return None if updates.lacks_inputs(self.fetches, fed) else self.fetches

    def _fire_at_end(self, session: Session) -> None:
        if not self.trigger_at_end or not isinstance(session, BareSession):
            return
        step, state = session._engine.step, monitoring.of(session)
        feeds, fetches = state.last_feeds, self.fetches
        if feeds is None or (self._last and self._last[1] == step):
            return
        if fetches is not None and state.last_request is not None:
            updates = state.updates(state.last_request)
            if (fetches := self._fetches_for(updates, frozenset(feeds))) is None:
                return
        self._announce(SessionRunContext(SessionRunArgs(feeds=feeds), session, step))
        self._fire(step, SessionRunResult(session._replay(fetches)), session)

    def _announce(self, run_context: SessionRunContext) -> None:
        if not self._is_announced:
            self._is_announced = True
            self.on_first_trigger(run_context)

    def _fire(self, step: int, run_result: SessionRunResult, session: Session) -> None:
        now, last = time.monotonic(), self._last
        self._last = now, step
        self.on_trigger(step, last and (now - last[0], step - last[1]), run_result, session)
