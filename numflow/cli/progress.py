"""What `numflow train` shows while it trains: a progress bar, and lines of metrics."""

from __future__ import annotations

from typing import Any

from rich.progress import MofNCompleteColumn, Progress

from numflow.hooks import TimeHookTrigger, TriggeredHook
from numflow.runtime.session import Session
from numflow.tabular.training_run import Point


class TrainingDisplay(TriggeredHook):
    """A hook that draws the bar, which is on the screen during `with display.progress:`.

    Args:
        lines: How many lines of metrics to print in the course of `epochs`.
        seconds: The time between two updates of the bar.
    """

    def __init__(self, epochs: int, steps_per_epoch: int, lines: int, seconds: float) -> None:
        super().__init__(TimeHookTrigger(seconds))
        self._steps, self._steps_per_epoch = epochs * steps_per_epoch, steps_per_epoch
        self._lines, self._has_started = lines, False
        self.progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn())
        self._task = self.progress.add_task("compiling", total=self._steps)

    def after_session_creation(self, session: Session) -> None:
        if step := int(session.get(session.graph.global_step)):
            self.progress.update(self._task, completed=step, description="resuming")
        if step or self._has_started:  # The hook is called again after each recovery.
            epoch = step / self._steps_per_epoch
            self.progress.console.print(f"Resuming at epoch {epoch:g}.", highlight=False)
        self._has_started = True

    def on_trigger(self, step: int, elapsed: Any, run_result: Any, session: Session) -> None:
        self.progress.update(self._task, completed=step, description="training")

    def show_metrics(self, points: list[Point]) -> None:
        """Prints the newest evaluation, if a line has fallen due since the one before it."""
        point, before = points[-1], points[-2]["step"] if len(points) > 1 else 0
        step = point["step"]
        if step * self._lines // self._steps <= before * self._lines // self._steps:
            return
        line = f"step {step:>6}  loss {point['train_loss']:.4f}  held out {point['val_loss']:.4f}"
        if "val_accuracy" in point:
            line += f"  accuracy {point['val_accuracy']:.2%}"
        line += f"  epoch {step / self._steps_per_epoch:g}"
        self.progress.console.print(line, highlight=False, soft_wrap=True)
