"""Hooks that act when a reported metric stops improving."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from numflow._arguments import integer, real
from numflow._memory import Array
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.graph import Graph
from numflow.hooks.bare import is_closing
from numflow.hooks.logger import log
from numflow.hooks.run import SessionRunContext
from numflow.hooks.spec import Hook
from numflow.hooks.stopping import Stopper
from numflow.runtime import checkpoints
from numflow.runtime.session import Session


class _Watcher(Hook):
    """Counts the reports of `monitor` since it last improved by more than `min_delta`.

    A report made while the session closes must not reach a checkpoint: an unbroken run has no such
    report, and a resumed one has to match it.

    Attributes:
        best: The best value so far, or `None`.
        best_step: The step at which that was reported.
    """

    best: float | None
    best_step: int | None
    _waited: int

    def __init__(self, monitor: str, patience: int, mode: str, min_delta: float) -> None:
        if not isinstance(monitor, str):
            raise InvalidArgumentError(f"monitor is the name of a metric, not {monitor!r}.")
        if mode not in ("min", "max"):
            raise InvalidArgumentError(f"mode must be 'min' or 'max', not {mode!r}.")
        self.monitor, self.mode = monitor, mode
        self.patience = integer("patience", patience, 1)
        self.min_delta = real("min_delta", min_delta)
        self._forget()

    def begin(self, graph: Graph) -> None:
        self._forget()

    def end(self, session: Session) -> None:
        is_unheard = self.monitor not in self._heard and self.best is None and not self._waited
        if is_unheard and (self._heard or session._engine.step):
            warnings.warn(
                f"{type(self).__name__} waited for {self.monitor!r}, which nothing reported. "
                f"The metrics were {sorted(self._heard, key=str)}.",
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint: the best value so far, and how long it has stood."""
        return {"best": self.best, "best_step": self.best_step, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from what `state_dict` gave."""
        self.best, self.best_step, self._waited = state["best"], state["best_step"], state["waited"]

    def _forget(self) -> None:
        self.best, self.best_step, self._waited, self._heard = None, None, 0, set[str]()

    def _value(self, metrics: dict[str, Any]) -> float | None:
        self._heard.update(metrics)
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


class EarlyStopping(_Watcher, Stopper):
    """Stops when `patience` reports of the metric `monitor` in a row have not improved on the best.

    With `restore_best`, the model's variables go back to what they were at the best report: at once
    if this hook stops training, and otherwise when the session ends.
    """

    _weights: dict[str, Array]
    _trained: dict[str, Array] | None  # What the best weights took the place of, at the end.
    _before_closing: dict[str, Any] | None

    def __init__(
        self,
        monitor: str,
        *,
        patience: int = 5,
        mode: str = "min",
        min_delta: float = 0.0,
        restore_best: bool = True,
    ) -> None:
        super().__init__(monitor, patience, mode, min_delta)
        self.restore_best = restore_best

    def after_session_creation(self, session: Session) -> None:
        super().after_session_creation(session)
        if self._waited >= self.patience:
            self._stop()

    def on_metrics(self, session: Session, step: int, metrics: dict[str, Any]) -> None:
        if (value := self._value(metrics)) is None or self._has_stopped:
            return
        if is_closing(session):
            self._before_closing = self.state_dict()
        if self._improves(value, step):
            if self.restore_best:
                self._weights = _weights_of(session)
        elif not is_closing(session):
            self._waited += 1
            if self._waited >= self.patience:
                log(f"step {step}: stopping; {self._verdict()}")
                self._stop()
                self.restore(session)

    def end(self, session: Session) -> None:
        super().end(session)
        if self._weights and not self._has_stopped and self._trained is None:
            self._trained = _weights_of(session)
            self.restore(session)

    def next_due(self, step: int) -> float | None:
        return None if self._trained is None else 0.0

    def before_session_run(self, run_context: SessionRunContext) -> None:
        """A job that ended with the best weights, and now goes on, does so from its last ones."""
        if self._trained is not None and run_context._survey.trains:
            _set_weights(run_context.session, self._trained)
            self._trained = None

    def restore(self, session: Session) -> None:
        """Sets the model's variables to those of the best report, if they were kept."""
        _set_weights(session, self._weights)

    def state_dict(self) -> dict[str, Any]:
        state = self._before_closing or super().state_dict() | {"weights": self._weights}
        return state | {"trained": self._trained}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._weights = state["weights"] if self.restore_best else {}
        self._trained = state["trained"]

    def _forget(self) -> None:
        super()._forget()
        self._weights, self._before_closing, self._trained = {}, None, None

    def _verdict(self) -> str:
        if self.best is None:
            return f"{self.monitor} was never finite"
        return f"the best {self.monitor} was {self.best:.6g}, at step {self.best_step}"


def _weights_of(session: Session) -> dict[str, Array]:
    return {v.name: session.get(v) for v in checkpoints.weights(session.graph)}


def _set_weights(session: Session, weights: dict[str, Array]) -> None:
    session.set({v: weights[v.name] for v in session.graph.variables if v.name in weights})


class ReduceOnPlateau(_Watcher):
    """Multiplies `lr_scale` by `factor` when `patience` reports in a row have not improved.

    It never goes below `min_scale`. All of the graph's optimizers are scaled.
    """

    def __init__(
        self,
        monitor: str,
        *,
        factor: float = 0.1,
        patience: int = 5,
        mode: str = "min",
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
        if (value := self._value(metrics)) is None or is_closing(session):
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
