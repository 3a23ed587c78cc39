"""The life of a monitored session's hooks: opening, loops, recovery from failures, and closing."""

from __future__ import annotations

import time
from typing import Any

from numflow.errors import CancelledError, UnavailableError
from numflow.hooks.dispatch import lookahead
from numflow.hooks.dispatch.hook_list import HookList
from numflow.hooks.dispatch.manager import Call
from numflow.hooks.dispatch.runner import HookedRunner
from numflow.hooks.logger import log
from numflow.hooks.support.bare import BareSession, MonitoredState, StateTracker, has_stopped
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
        state = MonitoredState(
            [x.hook for x in hooks.adapters],
            hooks.manager,
            self._on_report,
            lambda spec: hooks.manager.call(spec, session=self.bare),
            self._announce_restore,
            hooks.manager.complete_calls,
        )
        super().__init__(engine, state, by_hook=False)
        self.hooks, self.bare = hooks, BareSession(engine, state)
        self.runner = HookedRunner(hooks, self.bare)
        self.watches_stops = "while_stopped" in hooks.manager.implemented
        self._failures, self._furthest_failure = 0, -1
        self._checked_loop: Loop | None = None
        self._is_starting = self._has_restored = False

    def open(self) -> None:
        """Starts the hooks. If that fails, it closes the session."""
        if self.hooks.saves_on_ctrl_c:
            self.runner.ctrl_c.install()
        try:
            try:
                self.start_hooks()
            except UnavailableError as error:
                self.recover(error)
        except BaseException as error:
            self.finish(error)
            raise

    def start_hooks(self, has_restored: bool = False) -> None:
        """Calls `after_session_creation`, and then `after_restore` if there has been a restore."""
        self._is_starting, self._has_restored = True, has_restored
        try:
            self.state.call_hooks("after_session_creation")
        finally:
            self._is_starting = False
            self.hooks.due_times.forget()
        if self._has_restored:
            self._announce_restore()

    def advance(self, loop: Loop) -> None:
        if loop is not self._checked_loop:
            self._checked_loop = loop
            self.runner.has_trained |= _trains(loop)
            is_endless = lookahead.is_endless(loop)
            self.hooks.manager.call("before_loop", session=self.bare, is_endless=is_endless)
        try:
            self.runner.advance(loop)
        except StopIteration as error:
            if error is not self.state.exhausted:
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

    def after_cancel(self) -> None:
        """Lets a saver act, if it was SIGTERM that cancelled a wait. Savers act in `next_due`."""
        if not self.engine.is_closed:
            self.hooks.due_times.ask(self.engine.step)

    def announce_stop(self, cause: str = "stop") -> None:
        """Calls `while_stopped`, if training has stopped and the session is open."""
        if self.watches_stops:
            with self.engine.lock:
                is_open = not (self.engine.is_closed or self.state.is_closing)
                if is_open and has_stopped(self.bare):
                    self.hooks.manager.call("while_stopped", session=self.bare, cause=cause)

    def recover(self, error: UnavailableError) -> None:
        """Starts the hooks again, at which a saver goes back to its newest checkpoint.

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
                return self.start_hooks()
            except UnavailableError as again:
                error = again

    def finish(self, error: BaseException | None) -> None:
        """Calls each hook's `end`, or `on_error` if there is an `error`, and closes the engine."""
        self.runner.ctrl_c.uninstall()
        with self.engine.lock:
            if not self.state.is_closing:
                with self.bare:
                    self.end_hooks(error)

    def end_hooks(self, error: BaseException | None) -> None:
        """Calls each hook's `end` or `on_error`, and then what the hooks have left to clean up."""
        self.state.is_closing = True
        with self.state.clean_up:
            if not self.engine.is_closed:
                self.hooks.close(self.bare, error)

    def _announce_restore(self) -> None:
        self._has_restored = True
        # While the hooks are starting, some have yet to open their files. `start_hooks` tells them.
        if not self._is_starting:
            self.hooks.manager.call("after_restore", session=self.bare, step=self.engine.step)
            self.hooks.due_times.forget()

    def _on_report(self, metrics: dict[str, Any]) -> None:
        state, manager = self.state, self.hooks.manager
        arguments = {"session": self.bare, "step": self.engine.step, "metrics": metrics}
        outer, state.is_about_best = state.is_about_best, False
        try:  # Each hook gets its own dict, to keep or change.
            manager.make(Call(manager.caller("on_metrics"), arguments, lambda hook: dict(metrics)))
        finally:
            state.is_about_best = outer


def _trains(loop: Loop) -> bool:
    return any(run.effects.trains for run in loop.runs)
