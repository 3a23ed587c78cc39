"""A monitored session whose updates are made by other processes."""

from __future__ import annotations

from numflow.errors import InvalidArgumentError
from numflow.hooks.dispatch.dispatcher import HookDispatcher
from numflow.hooks.dispatch.monitored import MonitoredSession
from numflow.runtime.engine import Engine
from numflow.runtime.loop import Loop
from numflow.runtime.session import Session, SessionDelegate, attach


class RemoteSession(MonitoredSession):
    """The monitored session of a distributed job's chief, or of one of its workers.

    The chief calls `drive` and then `end_hooks`. A worker calls `resume` before each run, and
    `finish` when the job ends.
    """

    def _set_up(self, dispatcher: HookDispatcher) -> None:
        # A remote step cannot be made again if a fetch that nobody asked for fails after it.
        dispatcher.runner.expected_fetches = None
        if dispatcher.engine.step_targets:
            names = [x.name for x in dispatcher.hooks.adapters if "step_targets" in x.specs]
            raise InvalidArgumentError(
                f"The step targets of {', '.join(names)} cannot join updates that parameter "
                "servers make. Leave that out, or train on threads with SyncReplicas."
            )

    @property
    def engine(self) -> Engine:
        """The engine, into which the caller copies the state that other processes have made."""
        return self._dispatcher.engine

    def drive(self, loop: Loop) -> None:
        """Calls the hooks around the updates that `loop` makes, until the loop is over.

        `loop.run_once` makes an update for which some hook is due, and `loop.run_natively` makes
        the updates in between. Each must leave the new state in the engine. If either raises
        `UnavailableError`, the session goes back to its newest checkpoint and carries on.
        """
        while not loop.is_over:
            with self.engine.lock:
                self.engine.catch_up()
                self._dispatcher.advance(loop)
            loop.give_way()

    def end_hooks(self) -> Session:
        """Calls each hook's `end`, and returns a session without hooks that keeps the state."""
        dispatcher = self._dispatcher
        with self.engine.lock:
            dispatcher.end_hooks(None)  # From now on, `close` leaves the engine open.
            self.engine.stops.withdraw_all()
        result = Session.__new__(Session)
        attach(result, self.engine, SessionDelegate())
        return result

    def resume(self, has_gone_back: bool) -> None:
        """Notes that the step and the data positions have been set from another process.

        If the step `has_gone_back`, the hooks start afresh, as they do after any recovery.
        """
        dispatcher = self._dispatcher
        with self.engine.lock:
            if has_gone_back:
                dispatcher.start_hooks(has_restored=True)
            dispatcher.state.ended.clear()

    def finish(self, error: BaseException | None) -> None:
        """Closes the session. Each hook gets `on_error` if there is an `error`, or else `end`."""
        self._dispatcher.finish(error)
