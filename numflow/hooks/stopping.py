"""Hooks that end training."""

from __future__ import annotations

from typing import Any

from numflow._arguments import integer
from numflow.hooks.run import SessionRunContext, SessionRunResult
from numflow.hooks.spec import Hook
from numflow.runtime.session import Session


class StopAtStep(Hook):
    """Stops when the global step reaches `last_step`. If it is there already, nothing trains."""

    def __init__(self, last_step: int) -> None:
        self.last_step = integer("last_step", last_step)
        self._session: Session | None = None

    def after_session_creation(self, session: Session) -> None:
        self._session = session
        self.next_due(int(session.get(session.graph.global_step)))

    def next_due(self, step: int) -> int:
        # Checked whenever it is asked, because the step can also be set between runs.
        if step >= self.last_step and self._session is not None:
            self._session.request_stop()
            self._session = None  # Another request would end an evaluation that is under way.
        return self.last_step

    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        self.next_due(int(run_context.session.get(run_context.session.graph.global_step)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}
