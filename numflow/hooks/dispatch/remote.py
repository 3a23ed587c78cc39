"""A monitored session whose updates are made by other processes."""

from __future__ import annotations

from numflow.hooks.dispatch.bare import BareSession, Training
from numflow.hooks.dispatch.monitored import MonitoredSession
from numflow.runtime.engine import Engine
from numflow.runtime.loop import Loop
from numflow.runtime.session import Session


class RemoteSession(MonitoredSession):
    """The monitored session of a distributed job's chief, or of one of its workers.

    The chief calls `drive` and then `end_hooks`. A worker calls `resume` before each run, and
    `finish` when the job ends.
    """

    @property
    def engine(self) -> Engine:
        """The engine, into which the caller copies the state that other processes have made."""
        return self._engine

    def drive(self, loop: Loop) -> None:
        """Calls the hooks around the updates that `loop` makes, until the loop is over.

        `loop.run_once` makes an update for which some hook is due, and `loop.run_natively` makes
        the updates in between. Each must leave the new state in the engine. If either raises
        `UnavailableError`, the session goes back to its newest checkpoint and carries on.
        """
        while not loop.is_over:
            with self._engine.lock:
                self._engine.catch_up()
                self._continue(loop)
            loop.give_way()

    def end_hooks(self) -> Session:
        """Calls each hook's `end`, and returns a session without hooks that keeps the state."""
        with self._engine.lock:
            self._training.is_closing = True  # From now on, `close` leaves the engine open.
            self._roster.close(self._bare, None)
            self._engine.stop_requests = 0
        result = BareSession(self._engine, Training(lambda metrics: None))
        result._belongs_to_hooks = False
        return result

    def resume(self, has_gone_back: bool) -> None:
        """Notes that the step and the data positions have been set from another process.

        If the step `has_gone_back`, the hooks start afresh, as they do after any recovery.
        """
        with self._engine.lock:
            if has_gone_back:
                self._roster.open(self._bare)
            self._training.ended.clear()

    def finish(self, error: BaseException | None) -> None:
        """Closes the session. Each hook gets `on_error` if there is an `error`, or else `end`."""
        self._finish(error)
