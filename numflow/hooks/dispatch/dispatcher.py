"""The life of a monitored session's hooks: opening, loops, recovery from failures, and closing."""

from __future__ import annotations

import time
from typing import Any

from numflow.errors import CancelledError, UnavailableError
from numflow.hooks import plateau
from numflow.hooks.dispatch import lookahead
from numflow.hooks.dispatch.hook_list import HookList
from numflow.hooks.dispatch.runner import HookedRunner
from numflow.hooks.logger import log
from numflow.hooks.stopping import SessionStopAtStep
from numflow.hooks.support.bare import BareSession, MonitoredState, StateTracker
from numflow.runtime.engine import Engine
from numflow.runtime.executable import EndOfData
from numflow.runtime.loop import Loop

RETRY_PAUSES = 0.0, 0.05, 0.2, 0.5, 2.0  # In seconds, for failures with no progress between them.


class HookDispatcher(StateTracker):
    """The delegate of a monitored session, which calls the hooks on the session's behalf.

    Attributes:
        hooks: The session's hooks.
        bare: The session that the hooks are given.
        runner: Makes the runs.
    """

    def __init__(self, engine: Engine, hooks: HookList) -> None:
        state = MonitoredState([x.hook for x in hooks.adapters], self._on_report)
        super().__init__(engine, state, by_hook=False)
        self.hooks, self.bare = hooks, BareSession(engine, state)
        self.runner = HookedRunner(hooks, self.bare)
        self._failures, self._furthest_failure = 0, -1
        self._checked_loop: Loop | None = None

    def open(self) -> None:
        """Restores any checkpoint and starts the hooks. If that fails, it closes the session."""
        if self.hooks.has_savers:
            self.runner.ctrl_c.install()
        try:
            try:
                self.hooks.open(self.bare)
            except UnavailableError as error:
                self.recover(error)
        except BaseException as error:
            self.finish(error)
            raise

    def advance(self, loop: Loop) -> None:
        if loop is not self._checked_loop:
            self._checked_loop = loop
            self.runner.has_trained |= _trains(loop)
            if lookahead.is_endless(loop) and not self.engine.stops.count:
                self.hooks.require_reports(self.bare)
        try:
            self.runner.advance(loop)
        except StopIteration as error:
            if error is not self.runner.exhausted:
                if _trains(loop):
                    raise
                loop.limit = loop.done  # A loop that only evaluates ends with its data.
        except CancelledError:
            self.after_cancel()
            raise
        except UnavailableError as error:
            step = self.engine.step
            self.recover(error)
            loop.go_back(step - self.engine.step)

    def data_ended(self, error: EndOfData) -> None:
        if self.runner.only_predicts() or error.is_training_data:
            error.is_callers = True
            self.state.ended.add(error.dataset)
            self.state.ended_at = self.engine.step

    def after_restore(self) -> None:
        super().after_restore()
        for hook in self.state.hooks:
            if isinstance(hook, SessionStopAtStep):  # The step may be short of the last one again.
                hook.after_session_creation(self.bare)

    def after_cancel(self) -> None:
        """Lets a saver act, if it was SIGTERM that cancelled a wait. Savers act in `next_due`."""
        if not self.engine.is_closed:
            self.hooks.due_times(self.engine.step)

    def restore_best(self, is_reading: bool = False) -> None:
        """As `HookList.restore_best`, if the session is open and has an `EarlyStopping`."""
        if self.hooks.has_stoppers:
            with self.engine.lock:
                if not self.engine.is_closed:
                    self.hooks.restore_best(self.bare, is_reading)

    def recover(self, error: UnavailableError) -> None:
        """Goes back to the newest checkpoint, if there is one, and starts the hooks again.

        It raises the error once several attempts in a row have reached no later step.
        """
        while True:
            if self.engine.step > self._furthest_failure:
                self._failures, self._furthest_failure = 0, self.engine.step
            if self._failures == len(RETRY_PAUSES):
                error.add_note(f"  and {len(RETRY_PAUSES)} attempts to recover got no further")
                self._failures = 0
                raise error
            log(f"step {self.engine.step}: recovering from {error!r}")
            time.sleep(RETRY_PAUSES[self._failures])
            self._failures += 1
            try:
                return self.hooks.open(self.bare)
            except UnavailableError as again:
                error = again

    def finish(self, error: BaseException | None) -> None:
        """Calls each hook's `end`, or `on_error` if there is an `error`, and closes the engine."""
        self.runner.ctrl_c.uninstall()
        with self.engine.lock:
            if self.state.is_closing:
                return
            self.state.is_closing = True
            with self.bare:
                self.hooks.close(self.bare, error)

    def _on_report(self, metrics: dict[str, Any]) -> None:
        hooks, bare = self.hooks, self.bare
        self.state.is_about_best = hooks.has_stoppers and plateau.best_weights_are_in_place(bare)
        for hook in hooks.adapters:  # Each hook gets its own dict, to keep or change.
            hook.call("on_metrics", bare, self.engine.step, dict(metrics))


def _trains(loop: Loop) -> bool:
    return any(run.effects.trains for run in loop.runs)
