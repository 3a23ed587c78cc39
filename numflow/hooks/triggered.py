"""The base class of hooks that act whenever a trigger fires."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from numflow.errors import InvalidArgumentError
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.spec import Hook, hookimpl
from numflow.hooks.support import lookup
from numflow.hooks.support.status import SessionStatus
from numflow.hooks.support.task_scope import Task
from numflow.hooks.triggers import HookTrigger, NoHookTrigger, StepHookTrigger
from numflow.runtime.session import Session

Elapsed = tuple[float, int] | None


class TriggeredHook(Hook):
    """Calls `on_trigger` with the values of `fetches` whenever `trigger` fires.

    With `trigger_at_end` it also fires when the session ends, unless the last step just fired or no
    step ran. That is one more run, on the final variables, the last batch and the last feeds, which
    writes nothing.

    If `fetches` need the placeholders of another optimizer than a run's, the firing waits for the
    next run that can compute them. If a run computes only some items of a dict, the hook fires
    again for the items of other tasks that have trained since the last firing.

    Attributes:
        fetches: What the hook needs from the run. Set it in `__init__` or in `begin`.
    """

    fetches: Any = None
    declares_all_metrics = True
    # The next four attributes matter only in a graph with several tasks.
    _is_skipped = False  # The current run cannot compute `fetches`.
    _is_owed = False  # The trigger has fired on a run that could not compute `fetches`.
    _missed: frozenset[Any] = frozenset()  # The keys of `fetches` that await other tasks' runs.
    _triggered_at = 0  # The step at which the trigger last fired.

    def __init__(self, trigger: HookTrigger, trigger_at_end: bool = True) -> None:
        if not isinstance(trigger, HookTrigger):
            raise InvalidArgumentError(
                f"Expected a trigger, such as StepHookTrigger(100), not {trigger!r}."
            )
        self.trigger, self.trigger_at_end = trigger, trigger_at_end
        self._reset_for_session()

    @property
    def due_depends_on(self) -> str | None:  # type: ignore[override]
        """`"trigger"`, unless a subclass or a trigger of another kind decides when it is due."""
        is_plain = getattr(self.next_due, "__func__", None) is TriggeredHook.next_due
        is_by_step = type(getattr(self, "trigger", None)) in (StepHookTrigger, NoHookTrigger)
        return "trigger" if is_plain and is_by_step else None

    @property
    def latest_firing(self) -> tuple[float, int] | None:
        """The `time.monotonic` and the step of the last firing, or `None` before the first."""
        return self._last

    def fetches_for(self, task: Task) -> Any:
        """The part of `fetches` to take from a run of `task`, or `None` to wait for another run."""
        return self.fetches if task.can_fetch(self.fetches) else None

    def on_first_trigger(self, run_context: SessionRunContext) -> None:
        """Called once, before the run that first fires."""

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        """Called after a run that fires, with the global step after it.

        `elapsed` is `None` the first time, and later (seconds, steps) since the last firing.
        """

    def next_due(self, step: int) -> int | float | None:
        if self._is_owed or self._missed:
            return step + 1
        return self.trigger.next_due(step, self._last and self._last[0])

    def before_session_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        if run_context.max_advance == 0:
            return None
        if not self._is_announced:
            self._call_on_first_trigger(run_context)
        return SessionRunArgs(self.fetches)

    def narrow_run_args(
        self, run_context: SessionRunContext, run_args: SessionRunArgs
    ) -> SessionRunArgs | None:
        self._is_skipped, task = False, run_context.task
        if task is None or run_args.fetches is None or run_args.fetches is not self.fetches:
            return None
        own = self.fetches_for(task)
        self._is_skipped = own is None
        return dataclasses.replace(run_args, fetches=own)

    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        session, step, missed = run_context.session, run_context.current_step, self._missed
        # The step may even be lower, if an earlier hook has rolled the session back.
        if step <= run_context.step or run_context.max_advance == 0:
            return
        if missed:
            self._missed = frozenset()  # So that `next_due` says whether the trigger fires.
        due = self.next_due(run_context.step)
        if due is not None and (time.monotonic() if isinstance(due, float) else step) >= due:
            has_other_tasks = run_context.task is not None
            self._is_owed = has_other_tasks and self._is_skipped
            if self._is_owed:
                return
            if has_other_tasks and isinstance(run_result.values, dict):
                self._missed = self._recent_keys(session).difference(run_result.values)
                self._triggered_at = step
            self._fire(step, run_result, session)
        elif missed:
            self._missed = missed.difference(run_result.values or ())
            if self._missed != missed:
                self._fire(step, run_result, session)

    def after_last_step(self, session: Session) -> None:
        self._fire_at_end(session)

    def end(self, session: Session) -> None:
        self._fire_at_end(session)

    def __getstate__(self) -> dict[str, Any]:
        """The state to pickle, with the tensors in `fetches` replaced by their names."""
        return vars(self) | {"fetches": lookup.as_names(self.fetches)}

    # These three have their own names, so a subclass can override the hookspecs without `super()`.
    @hookimpl(specname="begin", tryfirst=True)
    def _reset_for_session(self) -> None:
        """Prepares the hook for a new session."""
        self._is_announced = False
        self.forget_firings()

    @hookimpl(specname="after_restore", tryfirst=True)
    def _forget_undone_firings(self, step: int) -> None:
        if self._last and self._last[1] > step:
            self.forget_firings()

    @hookimpl(specname="after_session_creation", tryfirst=True)
    def forget_firings(self) -> None:
        """Makes the next firing count as the first, as it does in a new or recovered session."""
        self._last: tuple[float, int] | None = None  # The time and step of the last firing.
        self._is_owed, self._missed, self._triggered_at = False, frozenset(), 0

    def _recent_keys(self, session: Session) -> frozenset[Any]:
        """The keys of `fetches` that belong to the runs made since the trigger last fired."""
        parts = map(self.fetches_for, SessionStatus(session).tasks_since(self._triggered_at))
        return frozenset(key for part in parts if isinstance(part, dict) for key in part)

    def _fire_at_end(self, session: Session) -> None:
        """Makes the final firing, unless it is turned off, no step ran or the last step fired."""
        if not self.trigger_at_end:
            return
        status = SessionStatus(session)
        step, feeds, fetches = status.step, status.last_feeds, self.fetches
        if feeds is None or (self._last and self._last[1] == step):
            return
        task = None if fetches is None else status.last_task
        if task is not None and (fetches := self.fetches_for(task)) is None:
            return
        if not self._is_announced:
            context = SessionRunContext(SessionRunArgs(feeds=feeds), session, step)
            context.trains, context.max_advance = False, 0
            self._call_on_first_trigger(context)
        values = status.fetch_on_last_batch(fetches)
        self._fire(step, SessionRunResult(values), session)

    def _call_on_first_trigger(self, run_context: SessionRunContext) -> None:
        self._is_announced = True
        self.on_first_trigger(run_context)

    def _fire(self, step: int, run_result: SessionRunResult, session: Session) -> None:
        now, last = time.monotonic(), self._last
        self._last = now, step
        self.on_trigger(step, last and (now - last[0], step - last[1]), run_result, session)
