"""The base class of hooks that watch a reported metric."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from numflow._arguments import integer, real
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph
from numflow.hooks.logger import RunLoss
from numflow.hooks.spec import Hook
from numflow.hooks.support import metric_names
from numflow.hooks.support.status import SessionStatus
from numflow.runtime.session import Session

# A metric that this many evaluations have lacked is taken to be one that is never reported.
MAX_MISSED_EVALUATIONS = 5


class Watcher(Hook):
    """Counts the reports of `monitor` since it last improved by more than `min_delta`.

    A report that is made only because training has stopped must not reach a checkpoint: an unbroken
    run has no such report, and a resumed one has to match it.

    Attributes:
        best: The best value so far, or `None`.
        best_step: The step at which that was reported.
    """

    best: float | None
    best_step: int | None
    _waited: int  # The number of reports since the best.
    _heard: set[str]  # The names of all metrics that have been reported.
    _rounds: set[int]  # The steps of the evaluations that lacked `monitor`.
    _slip_step: int | None  # The step at which a name much like `monitor` was first reported.
    _is_run_loss: bool | None = None  # Whether the reports that count come from a `LossLogger`.
    _has_acted = False  # Whether those reports have changed training, or a file.

    def __init__(self, monitor: str, patience: int, mode: str | None, min_delta: float) -> None:
        if not isinstance(monitor, str):
            raise InvalidArgumentError(f"monitor is the name of a metric, not {monitor!r}.")
        self.monitor, self.mode = monitor, metric_names.mode_for(monitor, mode)
        self.patience = integer("patience", patience, 1)
        self.min_delta = real("min_delta", min_delta)
        self._forget()

    def begin(self, graph: Graph) -> None:
        self._forget()

    def after_session_creation(self, session: Session) -> None:
        super().after_session_creation(session)
        if self._is_misspelling_of(SessionStatus(session).declared_metrics):
            self._require_reports(session)

    def before_loop(self, session: Session, is_endless: bool) -> None:
        """Refuses a metric that no hook can report, since the caller now cannot either."""
        if is_endless and not _undeclared_reporters(session):
            self._require_reports(session)

    def end(self, session: Session) -> None:
        if self._heard or SessionStatus(session).has_stepped:
            self._require_reports(session)

    def state_dict(self) -> dict[str, Any]:
        """The state for a checkpoint: the best value so far, and the number of reports since."""
        state = {"best": self.best, "best_step": self.best_step, "waited": self._waited}
        return state | ({"run_loss": {"has_acted": self._has_acted}} if self._is_run_loss else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state that `state_dict` returned."""
        self.best, self.best_step, self._waited = state["best"], state["best_step"], state["waited"]
        is_blank = self.best is None and not self._waited
        self._is_run_loss = None if is_blank else "run_loss" in state
        self._has_acted = "run_loss" in state and state["run_loss"]["has_acted"]

    @property
    def _title(self) -> str:
        return type(self).__name__

    def _forget(self) -> None:
        self.best, self.best_step, self._waited = None, None, 0
        self._heard, self._rounds, self._slip_step = set(), set(), None
        self._is_run_loss, self._has_acted = None, False

    def _forget_run_losses(self, session: Session) -> None:
        """Starts afresh, since the program has turned out to report `monitor` itself."""
        if self._has_acted:
            raise InvalidArgumentError(
                f"{self._title} watches {self.monitor!r}, and has acted on a LossLogger's reports "
                "of it before your program's first. Use LossLogger(report=False), or rename your "
                "metric."
            )
        self.best, self.best_step, self._waited = None, None, 0

    def _require_reports(self, session: Session) -> None:
        """Raises unless `monitor` has been reported in this job, or some hook declares it."""
        names = self._heard | SessionStatus(session).declared_metrics
        if self.monitor not in names and self.best is None and not self._waited:
            known = f"The metrics are {sorted(names, key=str)}" if names else "There are no metrics"
            raise InvalidArgumentError(
                f"{self._title} watches {self.monitor!r}, which nothing reports. {known}. "
                "Correct the name, or report it with an Evaluator or session.report. If it is only "
                "reported seldom, report it once before training."
            )

    def _is_misspelling_of(self, names: Iterable[Any]) -> bool:
        return any(metric_names.is_misspelling(self.monitor, str(name)) for name in names)

    def _watched_value(self, session: Session, step: int, metrics: dict[str, Any]) -> float | None:
        """The value of `monitor` in a report, or `None` if the report lacks it.

        The program's own metric replaces a `LossLogger`'s of the same name.
        Raises if the reports so far show that `monitor` is misspelt or is never reported.
        """
        is_new = not self._heard.issuperset(metrics)
        self._heard.update(metrics)
        if self.monitor not in self._heard:
            if is_new and self._slip_step is None and self._is_misspelling_of(metrics):
                self._slip_step = step
            if len(self._rounds) < MAX_MISSED_EVALUATIONS and _is_evaluation(session, metrics):
                self._rounds.add(step)
            # Wait for the next step, since a later report of this step may yet have `monitor`.
            is_overdue = len(self._rounds) == MAX_MISSED_EVALUATIONS and step not in self._rounds
            if self._slip_step not in (None, step) or (is_overdue and _all_fired(session)):
                self._require_reports(session)
        if self.monitor not in metrics:
            return None
        is_run_loss = isinstance(metrics[self.monitor], RunLoss)
        if is_run_loss and self._is_run_loss is False:
            return None
        if self._is_run_loss and not is_run_loss:
            self._forget_run_losses(session)
        self._is_run_loss = is_run_loss
        value = np.asarray(metrics[self.monitor])
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise InvalidArgumentError(f"The metric {self.monitor!r} is {value!r}, not a number.")
        return float(value.item())

    def _record_if_best(self, value: float, step: int) -> bool:
        """Records `value` if it is the best so far, and says whether it is. NaN never is."""
        sign = 1 if self.mode == "min" else -1
        if sign * value < (math.inf if self.best is None else sign * self.best - self.min_delta):
            self.best, self.best_step, self._waited = value, step, 0
            return True
        return False


def _is_evaluation(session: Session, metrics: dict[str, Any]) -> bool:
    """Whether a report is on held-out data. Others, such as a batch's loss, come more often."""
    hooks = (x for x in SessionStatus(session).hooks if getattr(x, "reports_held_out", False))
    return any(metrics.keys() == set(hook.declared_metrics) for hook in hooks) or any(
        metric_names.is_held_out(str(name)) for name in metrics
    )


def _undeclared_reporters(session: Session) -> list[Any]:
    """The hooks that may report metrics whose names are not known in advance."""
    hooks = SessionStatus(session).hooks
    return [hook for hook in hooks if not getattr(hook, "declares_all_metrics", False)]


def _all_fired(session: Session) -> bool:
    """Whether each triggered hook that may report other metrics has had a chance to."""
    return all(getattr(hook, "latest_firing", True) for hook in _undeclared_reporters(session))
