"""The `Pruner` hook, which connects a reported metric to an Optuna trial."""

from __future__ import annotations

from typing import Any

import numpy as np
import optuna

import numflow as nf
from numflow.errors import CancelledError, InvalidArgumentError


class Pruned(optuna.TrialPruned, CancelledError):  # type: ignore[misc]
    """Ends a trial. As a `CancelledError`, it tells other hooks that training has not failed."""


class Pruner(nf.hooks.Hook):
    """Passes each report of `monitor` to `trial`, and raises `optuna.TrialPruned` when told to.

    Args:
        trial: The trial that the objective was given. With `None`, reports go nowhere.
        monitor: The name of a reported metric, in the study's direction.

    Attributes:
        value: The latest value of `monitor`, or `None` before the first.
    """

    def __init__(self, trial: optuna.trial.BaseTrial | None, monitor: str) -> None:
        if not isinstance(monitor, str):
            raise InvalidArgumentError(f"monitor is the name of a metric, not {monitor!r}.")
        self.monitor = monitor
        self.follow(trial)

    def follow(self, trial: optuna.trial.BaseTrial | None) -> None:
        """Passes later reports to `trial`, in place of the trial so far."""
        if not isinstance(trial, optuna.trial.BaseTrial | None):
            raise InvalidArgumentError(f"Pruner needs an Optuna trial, not {trial!r}.")
        self.trial = trial
        self._steps: set[int] = set()  # Optuna takes one value for each step of a trial.
        self._forget()

    def begin(self, graph: nf.Graph) -> None:
        self._forget()

    @nf.hookimpl(trylast=True)  # The other hooks get the report that ends the trial.
    def on_metrics(self, session: nf.Session, step: int, metrics: dict[str, Any]) -> None:
        self._heard.update(map(str, metrics))
        if self.monitor not in metrics:
            return
        value = np.asarray(metrics[self.monitor])
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise InvalidArgumentError(f"The metric {self.monitor!r} is {value!r}, not a number.")
        self.value: float | None = float(value.item())
        if self.trial is not None and step not in self._steps:
            self._steps.add(step)
            self.trial.report(self.value, step)
            if self.trial.should_prune():
                raise Pruned(f"{self.monitor} was {self.value:.6g} at step {step}.")

    @nf.hookimpl(trylast=True)  # The other hooks may report as they end.
    def end(self, session: nf.Session) -> None:
        """Raises if the trial has trained with no report of `monitor`."""
        if self.trial is None or self.value is not None or self.monitor in self._heard:
            return
        if session.get(session.graph.global_step):
            known = f"The metrics are {sorted(self._heard)}" if self._heard else "There are none"
            raise InvalidArgumentError(
                f"Pruner watches the metric {self.monitor!r}, which nothing has reported. {known}. "
                "Correct the name, or report it with an Evaluator or session.report."
            )

    def state_dict(self) -> dict[str, Any]:
        """The state for a checkpoint: the latest value."""
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state that `state_dict` returned."""
        self.value = state["value"]

    def _forget(self) -> None:
        self.value = None
        self._heard: set[str] = set()
