"""The base class of hooks that pass the loss and reported metrics to a file, screen or service."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from numflow._arguments import integer
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, Tensor
from numflow.hooks.logger import RunLoss, TensorLogger
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.triggered import Elapsed
from numflow.hooks.triggers import HookTrigger, StepHookTrigger
from numflow.runtime.session import Session


class Recorder(TensorLogger):
    """Gathers the loss and all reported metrics, and gives them to `record`.

    A subclass defines `record`, and if it needs them, `train_from` and `close`.

    Args:
        tensors: A dict from tags to tensors or their names, gathered in place of the loss.
        trigger: When to gather them. They are also gathered at the end.
        every: A number of steps, for when there is no `trigger`.

    Attributes:
        takes_arrays: Whether `tensors` may be arrays, and a reported array of one number stays
            an array.
    """

    takes_arrays: ClassVar[bool] = False
    # The latest step that was recorded or trained from, or `None` until `train_from` is called.
    _latest: int | None = None

    def __init__(
        self,
        tensors: Mapping[str, Any] | None = None,
        trigger: HookTrigger | None = None,
        *,
        every: int = 100,
    ) -> None:
        steps = integer("every", every, 1)
        super().__init__(tensors, StepHookTrigger(steps) if trigger is None else trigger)

    def record(self, session: Session, step: int, values: dict[str, Any]) -> None:
        """Called with the values of `step` by tag, after each firing and each report.

        A single number is a Python int or float; anything else is as it was fetched or reported.
        A reported metric that has the tag of a tensor gets `reported/` in front.
        """

    def train_from(self, session: Session, step: int) -> None:
        """Called before the first training run, and before the first after the step has gone back.

        Whatever was recorded after `step`, in this session or an earlier one of the same job,
        belongs to an abandoned course of training. Those steps are about to be recorded again.
        """

    def close(self, session: Session, error: BaseException | None) -> None:
        """Called when the session closes, after the last firing, with the error that ended it."""

    def begin(self, graph: Graph) -> None:
        super().begin(graph)
        self._latest, kind = None, "tensors" if self.takes_arrays else "scalars"
        for tag, x in self.fetches.items():
            if not (isinstance(x, Tensor) and (self.takes_arrays or _is_scalar(x))):
                name = type(self).__name__
                raise InvalidArgumentError(f"{name} records {kind}, but {tag!r} is {x!r}.")

    def after_restore(self, session: Session, step: int) -> None:
        self._latest = None

    def next_due(self, step: int) -> int | float | None:
        if self._latest is None or self._latest > step:
            return step + 1  # For `train_from`.
        return super().next_due(step)

    def before_session_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        args, step = super().before_session_run(run_context), run_context.step
        if args and (self._latest is None or self._latest > step):
            self.train_from(run_context.session, step)
            self._latest = step
        return args

    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        # An earlier hook's report on this run must not look like a step that has gone back.
        if (latest := self._latest) is not None:
            self._latest = min(latest, run_context.step)
        super().after_session_run(run_context, run_result)
        if latest is not None and self._latest is not None:
            self._latest = max(latest, self._latest)

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        # The declared shape decides, so that a last batch of one row is still an array.
        values = run_result.values.items()
        found = {tag: _as_number(x) if _is_scalar(self.fetches[tag]) else x for tag, x in values}
        self._record(session, step, found)

    def on_metrics(self, session: Session, step: int, metrics: dict[str, Any]) -> None:
        found = {}
        for tag, x in metrics.items():
            if isinstance(x, RunLoss) and (self.tensors is None or tag in self.fetches):
                continue  # The recorder gathers the loss itself.
            is_array = self.takes_arrays and getattr(x, "ndim", 0) > 0
            key = f"reported/{tag}" if tag in self.fetches else tag
            found[key] = x if is_array else _as_number(x)
        self._record(session, step, found)

    def end(self, session: Session) -> None:
        try:
            super().end(session)
        except BaseException as error:
            self.close(session, error)
            raise
        self.close(session, None)

    def on_error(self, session: Session, error: BaseException) -> None:
        self.close(session, error)

    def _record(self, session: Session, step: int, values: dict[Any, Any]) -> None:
        if self._latest is not None:
            self._latest = max(self._latest, step)
        if values:
            self.record(session, step, {str(tag): value for tag, value in values.items()})


def _is_scalar(x: Tensor) -> bool:
    return all(size == 1 for size in x.shape)


def _as_number(value: Any) -> Any:
    """`value` as a Python number if it is a single number, or else unchanged."""
    if isinstance(value, list | tuple):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        return value
    # Convert through text, so that a float32 of 0.1 does not become 0.10000000149011612.
    return float(str(array.flat[0])) if array.dtype.kind == "f" else int(array.flat[0])
