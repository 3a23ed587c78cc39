"""What a hook can learn about its session, and ask of it, beyond the methods of `Session`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pluggy

from numflow.hooks.support import bare
from numflow.runtime.session import Session, engine_of


class SessionStatus:
    """A live view of the monitored session behind `session`, for hooks.

    For a session without hooks it describes one that has none, so a test may call a hook by hand.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._state = session, bare.state_of(session)

    @property
    def hooks(self) -> list[Any]:
        """The session's hooks: those listed, then the installed plugins that take part."""
        return list(self._state.hooks)

    @property
    def plugin_manager(self) -> pluggy.PluginManager | None:
        """The manager that calls the hooks, for pluggy's tracing and call monitoring."""
        return self._state.manager

    @property
    def step(self) -> int:
        """The global step."""
        return engine_of(self._session).step

    @property
    def has_stepped(self) -> bool:
        """Whether the session has made a step since it opened or was last restored."""
        return self._state.last_feeds is not None

    @property
    def has_stopped(self) -> bool:
        """Whether a stop was requested, or the training data ran out at the present step."""
        return bare.has_stopped(self._session)

    @property
    def is_closing(self) -> bool:
        """Whether `after_last_step`, `end` or `on_error` is being called.

        An unbroken run has no such call at this step, so keep its effects out of `state_dict`.
        """
        return self._state.is_closing

    @property
    def is_callers_report(self) -> bool:
        """Whether the report under way comes from the user's program, and not from a hook."""
        return self._state.is_callers_report

    @property
    def is_about_best(self) -> bool:
        """Whether the report under way is about weights that a hook has put in place of the last.

        Such a hook sets it, in an `on_metrics` that is marked `tryfirst`.
        """
        return self._state.is_about_best

    @is_about_best.setter
    def is_about_best(self, value: bool) -> None:
        self._state.is_about_best = value

    def fetch_on_last_batch(self, fetches: Any) -> Any:
        """Computes `fetches` on the batch and the feeds of the last step, and writes nothing."""
        return bare.fetch_on_last_batch(self._session, fetches)

    def announce_last_step(self) -> None:
        """Calls each hook's `after_last_step`. Call it before you replace the last weights."""
        state, was_closing = self._state, self._state.is_closing
        state.is_closing = True
        try:
            state.call_hooks("after_last_step")
        finally:
            state.is_closing = was_closing

    def complete_calls(self) -> None:
        """Lets the later hooks hear of the current run and report now, as `session.save` does."""
        self._state.complete_calls()

    def call_on_close(self, function: Callable[[], object]) -> None:
        """Has `function` called after the last `end` or `on_error`, however the session closes."""
        self._state.clean_up.callback(function)
