"""What training shows as it goes."""

from __future__ import annotations

import math
from typing import Any

from rich.progress import Progress

import numflow as nf


class Bar(nf.hooks.TriggeredHook):
    def __init__(self, progress: Progress, steps: int) -> None:
        super().__init__(nf.hooks.TimeHookTrigger(0.05))
        self._progress = progress
        self._task = progress.add_task("compiling", total=steps)

    def after_session_creation(self, session: nf.Session) -> None:
        if step := int(session.get(session.graph.global_step)):
            self._progress.update(self._task, completed=step, description="resuming")

    def on_trigger(self, step: int, elapsed: Any, run_result: Any, session: nf.Session) -> None:
        self._progress.update(self._task, completed=step, description="training")


class Curves(nf.hooks.Hook):
    """Keeps each epoch's metrics, prints some of them, and ends a run that has diverged.

    Args:
        lines: How many to print in the course of `epochs`.
        worst: The training loss that counts as having diverged.

    Attributes:
        points: `step`, `train_loss` and the held-out metrics, for each evaluation so far.
    """

    def __init__(
        self, progress: Progress, epochs: int, steps_per_epoch: int, lines: int, worst: float
    ) -> None:
        self._console, self._steps_per_epoch, self._worst = progress.console, steps_per_epoch, worst
        self._steps, self._lines = epochs * steps_per_epoch, lines
        self._train_loss = math.nan
        self.points: list[dict[str, float]] = []

    def on_metrics(self, session: nf.Session, step: int, metrics: dict[str, Any]) -> None:
        if "train_loss" in metrics:
            self._train_loss = metrics["train_loss"]
            if not self._train_loss < self._worst:
                raise nf.errors.NonFiniteError(f"The loss is {self._train_loss:.3g} at step {step}")
        if "val_loss" not in metrics:
            return
        if self.points and self.points[-1]["step"] % self._steps_per_epoch:
            self.points.pop()  # Where a hook ended an earlier part. Early stopping forgets it too.
        before = self.points[-1]["step"] if self.points else 0
        self.points.append({"step": step, "train_loss": self._train_loss, **metrics})
        if step * self._lines // self._steps > before * self._lines // self._steps:
            line = (
                f"step {step:>6}  loss {self._train_loss:.4f}  held out {metrics['val_loss']:.4f}"
            )
            if "val_accuracy" in metrics:
                line += f"  accuracy {metrics['val_accuracy']:.2%}"
            line += f"  epoch {step / self._steps_per_epoch:g}"
            self._console.print(line, highlight=False, soft_wrap=True)

    def state_dict(self) -> dict[str, Any]:
        return {"points": self.points}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.points = state["points"]
