"""Hooks that act when a reported metric stops improving."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from numflow._arguments import integer, real
from numflow._memory import Array
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.graph import Graph
from numflow.hooks import metric_names, monitoring
from numflow.hooks.bare import is_closing
from numflow.hooks.evaluator import Evaluator
from numflow.hooks.logger import ReplicaLogger, StepRateLogger, log
from numflow.hooks.run import SessionRunContext
from numflow.hooks.spec import Hook
from numflow.hooks.stopping import Stopper
from numflow.runtime import checkpoints
from numflow.runtime.session import Session

Weights = dict[str, Array]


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
    _slip_step: int | None = None  # When a name much like `monitor` was first reported.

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
        if self._is_slip_for(_promised(session)):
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
        self._heard, self._slip_step = set(), None

    def _require_reports(self, session: Session) -> None:
        """Raises unless `monitor` has been reported in this job, or a built-in hook reports it."""
        names = self._heard | _promised(session)
        if self.monitor not in names and self.best is None and not self._waited:
            known = f"The metrics are {sorted(names, key=str)}" if names else "There are no metrics"
            raise InvalidArgumentError(
                f"{type(self).__name__} watches {self.monitor!r}, which nothing reports. {known}. "
                "Correct the name, or report it with an Evaluator or session.report."
            )

    def _is_slip_for(self, names: Iterable[Any]) -> bool:
        return any(metric_names.is_slip(self.monitor, str(name)) for name in names)

    def _value(self, session: Session, step: int, metrics: dict[str, Any]) -> float | None:
        """The value of `monitor` in a report, if it has one."""
        is_new = not self._heard.issuperset(metrics)
        self._heard.update(metrics)
        if self.monitor not in self._heard:
            if self._slip_step not in (
                None,
                step,
            ):  # The rest of that step's reports lacked it too.
                self._require_reports(session)
            elif is_new and self._is_slip_for(metrics):
                self._slip_step = step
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


def _promised(session: Session) -> set[str]:
    """The metrics that the session's built-in hooks report."""
    names: set[str] = set()
    for hook in monitoring.of(session).hooks:
        if isinstance(hook, Evaluator):
            names.update(hook.metrics)
        elif isinstance(hook, StepRateLogger | ReplicaLogger):
            names.update(hook._reports)
    return names


class EarlyStopping(Watcher, Stopper):
    """Stops when `patience` reports of the metric `monitor` in a row have not improved on the best.

    `mode` is "min" or "max". It may be left out for well-known names, such as `val_loss` and
    `accuracy`. With `restore_best`, the model's variables go back to those of the best report once
    training has stopped, for whatever reason. If it goes on, it does so from the last ones.
    """

    _weights: Weights  # At the best report.
    _trained: Weights | None  # The last weights, while the best ones are in their place.
    _shown: Weights | None = None  # What was put in their place, if that is known.
    _left: tuple[int, Weights] | None = None  # The step and weights from which training went on.
    _before_closing: dict[str, Any] | None  # The state before the report that a stop brought.
    _closing_step: int | None = None
    _reported_at: int | None = None
    _reporter = "caller"  # Of the last report: "hook", "caller" or "caller after a stop".

    def __init__(
        self,
        monitor: str,
        *,
        patience: int = 5,
        mode: str | None = None,
        min_delta: float = 0.0,
        restore_best: bool = True,
    ) -> None:
        super().__init__(monitor, patience, mode, min_delta)
        self.restore_best = restore_best

    def after_session_creation(self, session: Session) -> None:
        super().after_session_creation(session)
        if self._trained is not None:
            self._shown = _weights_of(session)
        if self._waited >= self.patience:
            self._stop()

    def on_metrics(self, session: Session, step: int, metrics: dict[str, Any]) -> None:
        if (value := self._value(session, step, metrics)) is None or self._has_stopped:
            return
        if monitoring.of(session).is_about_best:
            return
        self._catch_up(step)
        if is_closing(session):
            self._before_closing, self._closing_step = self.state_dict(), step
        if not monitoring.of(session).is_callers_report:
            self._reporter = "hook"
        else:
            self._reporter = "caller after a stop" if monitoring.has_stopped(session) else "caller"
        self._reported_at = step
        if self._improves(value, step):
            if self.restore_best:  # Another may have just stopped, and put its own best in place.
                self._weights, self._left = self._trained or _weights_of(session), None
        elif not is_closing(session):
            self._waited += 1
            if self._waited >= self.patience:
                log(f"step {step}: stopping; {self._verdict()}")
                self._stop()
                self.restore(session)

    def end(self, session: Session) -> None:
        super().end(session)
        if self is keeper(session) and not shows_best(session):
            self.restore(session)

    def next_due(self, step: int) -> float | None:
        return None if self._trained is None else 0.0

    def before_session_run(self, run_context: SessionRunContext) -> None:
        """Puts the last weights back for a job that goes on, but for any that have been set."""
        if self._trained is None or not run_context._survey.trains:
            return
        session, last = run_context.session, self._trained
        now = _weights_of(session)
        shown = now if self._shown is None else now | self._shown
        kept = [name for name in now if name in last and _is_same(now[name], shown[name])]
        _set_weights(session, {name: last[name] for name in kept})
        for stopper in self, *_stoppers(session):
            stopper._trained, stopper._shown, stopper._left = None, None, (run_context.step, now)

    def restore(self, session: Session) -> None:
        """Sets the model's variables to those of the best report, if they were kept."""
        self._catch_up(session._engine.step)
        if not (best := self._left[1] if self._left and self.restore_best else self._weights):
            return
        stoppers = self, *_stoppers(session)
        last = next((x._trained for x in stoppers if x._trained is not None), None)
        last = _weights_of(session) if last is None else last
        _set_weights(session, best)
        for stopper in stoppers:  # A later session may have any one of them.
            stopper._trained, stopper._shown = last, best

    def state_dict(self) -> dict[str, Any]:
        own = {"weights": self._weights, "reporter": self._reporter}
        return (self._before_closing or super().state_dict() | own) | {"trained": self._trained}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._weights = state["weights"] if self.restore_best else {}
        self._trained, self._reporter = state["trained"], state.get("reporter", "caller")
        self._shown = self._left = self._before_closing = self._reported_at = None

    def _forget(self) -> None:
        super()._forget()
        self._weights, self._trained, self._reporter = {}, None, "caller"
        self._shown = self._left = self._before_closing = self._reported_at = None

    def _catch_up(self, step: int) -> None:
        """Forgets an earlier stop, and the report that it brought, once training has moved on."""
        if self._before_closing and step != self._closing_step:
            self.load_state_dict(self.state_dict())
        if self._left and step != self._left[0]:
            self._left = None

    def _awaits_report(self, session: Session, is_asked: bool) -> bool:
        """Whether the caller may yet evaluate the last weights, which have to stay until then.

        `is_asked` says that the caller is reading the weights or `should_stop`. That ends the
        wait, unless it is the caller's habit to report after a stop, as in a loop over epochs.
        """
        is_by_hook = self._reporter == "hook" or self.monitor in _promised(session)
        if is_by_hook or self._reported_at == session._engine.step:
            return False
        return self._reporter == "caller after a stop" or not is_asked

    def _verdict(self) -> str:
        if self.best is None:
            return f"{self.monitor} was never finite"
        return f"the best {self.monitor} was {self.best:.6g}, at step {self.best_step}"


def _stoppers(session: Session) -> list[EarlyStopping]:
    return [hook for hook in monitoring.of(session).hooks if isinstance(hook, EarlyStopping)]


def keeper(session: Session) -> EarlyStopping | None:
    """The hook that chooses the weights: the one that stopped training, or else the last listed."""
    found = [stopper for stopper in reversed(_stoppers(session)) if stopper.restore_best]
    return max(found, key=lambda x: (x._has_stopped, bool(x._weights)), default=None)


def shows_best(session: Session) -> bool:
    """Whether the best weights are in the place of the last ones."""
    return any(stopper._trained is not None for stopper in _stoppers(session))


def _weights_of(session: Session) -> Weights:
    return {v.name: session.get(v) for v in checkpoints.weights(session.graph)}


def _set_weights(session: Session, weights: Weights) -> None:
    session.set({v: weights[v.name] for v in session.graph.variables if v.name in weights})


def _is_same(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=True)


class ReduceOnPlateau(Watcher):
    """Multiplies `lr_scale` by `factor` when `patience` reports in a row have not improved.

    It never goes below `min_scale`. All of the graph's optimizers are scaled. `mode` is as for
    `EarlyStopping`.
    """

    def __init__(
        self,
        monitor: str,
        *,
        factor: float = 0.1,
        patience: int = 5,
        mode: str | None = None,
        min_delta: float = 0.0,
        min_scale: float = 0.0,
    ) -> None:
        super().__init__(monitor, patience, mode, min_delta)
        self.factor, self.min_scale = real("factor", factor, below=1), real("min_scale", min_scale)

    def begin(self, graph: Graph) -> None:
        super().begin(graph)
        if not graph.optimizers:
            raise FailedPreconditionError("ReduceOnPlateau needs a graph with an optimizer.")

    def on_metrics(self, session: Session, step: int, metrics: dict[str, Any]) -> None:
        value = self._value(session, step, metrics)
        if value is None or is_closing(session) or monitoring.of(session).is_about_best:
            return
        if self._improves(value, step):
            return
        self._waited += 1
        if self._waited >= self.patience:
            self._waited = 0
            for scale in dict.fromkeys(o.lr_scale for o in session.graph.optimizers):
                if (old := session.get(scale)) > self.min_scale:
                    session.set({scale: (new := max(old * self.factor, self.min_scale))})
                    log(f"step {step}: {self.monitor} has levelled off; {scale.name} = {new:.6g}")
