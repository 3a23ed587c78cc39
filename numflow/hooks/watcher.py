"""The base of hooks that watch a reported metric."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from numflow._arguments import integer, real
from numflow.errors import InvalidArgumentError
from numflow.graph.graph import Graph
from numflow.hooks import metric_names
from numflow.hooks.dispatch import monitoring
from numflow.hooks.evaluator import Evaluator
from numflow.hooks.logger import ReplicaLogger, StepRateLogger
from numflow.hooks.spec import Hook
from numflow.hooks.triggered import TriggeredHook
from numflow.runtime.session import Session

ROUNDS = 5  # A metric that this many evaluations have lacked is taken to be one that never comes.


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
    _waited: int
    _heard: set[str]
    _rounds: set[int]  # The steps of the evaluations that lacked `monitor`.
    _slip_step: int | None  # When a name much like `monitor` was first reported.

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
        if self._is_slip_for(promised(session)):
            self._require_reports(session)

    def end(self, session: Session) -> None:
        if self._heard or monitoring.of(session).last_feeds is not None:
            self._require_reports(session)

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint: the best value so far, and how long it has stood."""
        return {"best": self.best, "best_step": self.best_step, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from what `state_dict` gave."""
        self.best, self.best_step, self._waited = state["best"], state["best_step"], state["waited"]

    def _forget(self) -> None:
        self.best, self.best_step, self._waited = None, None, 0
        self._heard, self._rounds, self._slip_step = set(), set(), None

    def _require_reports(self, session: Session) -> None:
        """Raises unless `monitor` has been reported in this job, or a built-in hook reports it."""
        names = self._heard | promised(session)
        if self.monitor not in names and self.best is None and not self._waited:
            known = f"The metrics are {sorted(names, key=str)}" if names else "There are no metrics"
            raise InvalidArgumentError(
                f"{type(self).__name__} watches {self.monitor!r}, which nothing reports. {known}. "
                "Correct the name, or report it with an Evaluator or session.report. If it is only "
                "reported seldom, report it once before training."
            )

    def _is_slip_for(self, names: Iterable[Any]) -> bool:
        return any(metric_names.is_slip(self.monitor, str(name)) for name in names)

    def _value(self, session: Session, step: int, metrics: dict[str, Any]) -> float | None:
        """The value of `monitor` in a report, if it has one."""
        is_new = not self._heard.issuperset(metrics)
        self._heard.update(metrics)
        if self.monitor not in self._heard:
            if is_new and self._slip_step is None and self._is_slip_for(metrics):
                self._slip_step = step
            if len(self._rounds) < ROUNDS and _is_evaluation(session, metrics):
                self._rounds.add(step)
            # A later report of the same step may yet have it.
            has_missed_rounds = len(self._rounds) == ROUNDS and step not in self._rounds
            if self._slip_step not in (None, step) or (has_missed_rounds and _all_fired(session)):
                self._require_reports(session)
        if self.monitor not in metrics:
            return None
        value = np.asarray(metrics[self.monitor])
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise InvalidArgumentError(f"The metric {self.monitor!r} is {value!r}, not a number.")
        return float(value.item())

    def _improves(self, value: float, step: int) -> bool:
        """Takes `value` as the best if it is. NaN never is."""
        sign = 1 if self.mode == "min" else -1
        if sign * value < (math.inf if self.best is None else sign * self.best - self.min_delta):
            self.best, self.best_step, self._waited = value, step, 0
            return True
        return False


def _is_evaluation(session: Session, metrics: dict[str, Any]) -> bool:
    """Whether a report is on held-out data. Others, such as a batch's loss, are more frequent."""
    evaluators = (hook for hook in monitoring.of(session).hooks if isinstance(hook, Evaluator))
    return any(metrics.keys() == hook.metrics.keys() for hook in evaluators) or any(
        metric_names.is_held_out(str(name)) for name in metrics
    )


def _all_fired(session: Session) -> bool:
    """Whether each triggered hook that is not built in has had a chance to report."""
    return all(
        hook._last is not None or is_built_in(hook)
        for hook in monitoring.of(session).hooks
        if isinstance(hook, TriggeredHook)
    )


def is_built_in(hook: object) -> bool:
    return type(hook).__module__.startswith(f"{__package__}.")


def promised(session: Session) -> set[str]:
    """The metrics that the session's built-in hooks report."""
    names: set[str] = set()
    for hook in monitoring.of(session).hooks:
        if isinstance(hook, Evaluator):
            names.update(hook.metrics)
        elif isinstance(hook, StepRateLogger | ReplicaLogger):
            names.update(hook._reports)
    return names
