"""Hooks that end training."""

from __future__ import annotations

import time
from typing import Any

from numflow._arguments import integer, real
from numflow.errors import FailedPreconditionError
from numflow.graph.core import Graph
from numflow.hooks.run import SessionRunContext, SessionRunResult
from numflow.hooks.spec import Hook
from numflow.hooks.support import lookup
from numflow.hooks.support.status import SessionStatus
from numflow.hooks.triggered import Elapsed, TriggeredHook
from numflow.hooks.triggers import HookTrigger, StepHookTrigger
from numflow.runtime.session import Session


class Stopper(Hook):
    """The base class of hooks whose decision to stop follows from their state.

    If a restore or a recovery takes that state back, the hook withdraws its stop request.
    """

    defers_ctrl_c = True
    _session: Session | None = None
    _has_stopped = False

    def after_session_creation(self, session: Session) -> None:
        other = self._session
        if other is not None and other is not session and not SessionStatus(other).is_closed:
            raise FailedPreconditionError(
                f"This {type(self).__name__} serves a session that is still open."
            )
        session.clear_stop(by=self)
        self._session, self._has_stopped = session, False
        if self._is_out_of_patience():
            self._stop()

    def after_restore(self, session: Session, step: int) -> None:
        if self._has_stopped and not self._is_out_of_patience():
            session.clear_stop(by=self)
            self._has_stopped = False

    def after_clear_stop(self, session: Session) -> None:
        if self._has_stopped:
            self._has_stopped = False
            self._renew_patience()

    def _is_out_of_patience(self) -> bool:
        raise NotImplementedError

    def _renew_patience(self) -> None:
        raise NotImplementedError

    def _stop(self) -> None:
        if self._session is not None:
            self._has_stopped = True
            self._session.request_stop(by=self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}


class StopAtStep(Hook):
    """Stops when the global step reaches `last_step`. If it is there already, nothing trains.

    Several open sessions, such as those of workers, may share one.
    """

    declares_all_metrics = defers_ctrl_c = True

    def __init__(self, last_step: int) -> None:
        self.last_step = integer("last_step", last_step)

    def after_session_creation(self, session: Session) -> None:
        sessions = vars(self).setdefault("_sessions", {})
        sessions[session] = None
        SessionStatus(session).call_on_close(lambda: sessions.pop(session, None))
        self.after_restore(session, SessionStatus(session).step)

    def after_restore(self, session: Session, step: int) -> None:
        if step < self.last_step:
            session.clear_stop(by=self)
        else:
            session.request_stop(by=self)

    def stops_at(self) -> int:
        return self.last_step

    def next_due(self, step: int) -> int:
        # The check is made here, and not only after runs, because the step can be set between runs.
        if step >= self.last_step:
            for session in list(vars(self).get("_sessions", ())):
                if SessionStatus(session).step == step:
                    session.request_stop(by=self)
        return self.last_step

    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        if run_context.current_step >= self.last_step:
            run_context.session.request_stop(by=self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_sessions"}


class StopAfterSeconds(Hook):
    """Stops after the first training run that starts `seconds` after the session opened."""

    declares_all_metrics = defers_ctrl_c = True

    def __init__(self, seconds: float) -> None:
        self.seconds = real("seconds", seconds)
        self._deadline: float | None = None

    def begin(self, graph: Graph) -> None:
        self._deadline = time.monotonic() + self.seconds

    def after_clear_stop(self, session: Session) -> None:
        if self._deadline is None:
            self.begin(session.graph)

    def next_due(self, step: int) -> float | None:
        return self._deadline

    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        if run_context.trains:
            self._deadline = None
            run_context.request_stop()


class StopOnLossChange(Stopper, TriggeredHook):
    """Stops once the loss has stayed level from one firing to the next, `patience` times in a row.

    The loss is level if it changes by at most `absolute` + `relative` * |the earlier loss|. `loss`
    is by default that of the graph's optimizer. A batch's loss is noisy: with batches, use
    `EarlyStopping`.
    """

    declares_all_metrics = True
    state_key = ("loss",)
    _previous: float | None  # The loss at the last firing.
    _level: int  # How many firings in a row have found the loss level.

    def __init__(
        self,
        trigger: HookTrigger = StepHookTrigger(100),  # noqa: B008 (it is immutable)
        *,
        absolute: float = 0.0,
        relative: float = 1e-4,
        patience: int = 3,
        loss: Any = None,
    ) -> None:
        super().__init__(trigger, trigger_at_end=False)
        self.absolute, self.relative = real("absolute", absolute), real("relative", relative)
        self.patience, self.loss = integer("patience", patience, 1), loss
        self.load_state_dict({"previous": None, "level": 0})

    def begin(self, graph: Graph) -> None:
        self.fetches = lookup.loss(self, graph, self.loss)
        self.load_state_dict({"previous": None, "level": 0})

    def _is_out_of_patience(self) -> bool:
        return self._level >= self.patience

    def _renew_patience(self) -> None:
        self._level = 0

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        old, self._previous = self._previous, run_result.values.item()
        is_level = old is not None and (
            abs(self._previous - old) <= self.absolute + self.relative * abs(old) < float("inf")
        )
        self._level = self._level + 1 if is_level else 0
        if self._level >= self.patience:
            self._stop()

    def state_dict(self) -> dict[str, Any]:
        """The state for a checkpoint: the last loss, and for how many firings it has been level."""
        return {"previous": self._previous, "level": self._level}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state that `state_dict` returned."""
        self._previous, self._level = state["previous"], state["level"]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"loss": lookup.as_names(self.loss), "fetches": None}
