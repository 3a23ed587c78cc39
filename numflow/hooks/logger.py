"""Hooks that log tensors, the loss, the step rate and workers' counts."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.core import Graph, Tensor
from numflow.hooks.run import SessionRunResult
from numflow.hooks.spec import Hook, hookimpl
from numflow.hooks.support import lookup
from numflow.hooks.support.status import GraphStatus, SessionStatus
from numflow.hooks.support.task_scope import Task
from numflow.hooks.triggered import Elapsed, TriggeredHook
from numflow.hooks.triggers import HookTrigger, StepHookTrigger
from numflow.runtime import requests
from numflow.runtime.session import Session

_EDGE = 3  # How many entries are shown at each end of a long axis.

_logger = logging.getLogger("numflow")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def log(line: str) -> None:
    """Logs at INFO under the logger `numflow`, or to standard error if logging is not set up."""
    if not _logger.isEnabledFor(logging.INFO):
        return
    if _logger.hasHandlers():  # `Logger.info` is avoided: it spends time searching the stack.
        _logger.handle(
            _logger.makeRecord(_logger.name, logging.INFO, __file__, 0, "%s", (line,), None)
        )
    else:
        print(line, file=sys.stderr, flush=True)


def one_line(values: Mapping[str, Any]) -> str:
    """`values` as `tag = value, ...`, with long arrays abridged."""
    return ", ".join(f"{tag} = {_format_array(np.asarray(value))}" for tag, value in values.items())


def _format_array(array: Any) -> str:
    """Abridges an array as NumPy does. NumPy's own code takes as long as ten small steps."""
    if array.ndim == 0:
        return f"{array.item():.6g}" if array.dtype.kind == "f" else str(array.item())
    if len(array) <= 2 * _EDGE:
        return f"[{', '.join(map(_format_array, array))}]"
    return f"{_format_array(array[:_EDGE])[:-1]}, ..., {_format_array(array[-_EDGE:])[1:]}"


class TensorLogger(TriggeredHook):
    """Logs `tensors`, a dict from tags to tensors or their names, whenever `trigger` fires.

    `formatter` turns the dict from tags to values into the line. The default gives the step, the
    time since the last line, and the values. A run leaves out the tensors that need another
    optimizer's placeholders.

    If `tensors` is `None`, each run logs the loss that it minimises. Its tag is `loss`, or if the
    graph has several, `loss/0`, `loss/1` and so on.
    """

    declares_all_metrics = defers_ctrl_c = True

    def __init_subclass__(cls, **options: Any) -> None:
        # A logger that listens to reports, as a `Recorder` does, is taken to make none of its own.
        if cls.on_metrics is not Hook.on_metrics and "declares_all_metrics" not in vars(cls):
            cls.declares_all_metrics = True
        super().__init_subclass__(**options)

    def __init__(
        self,
        tensors: Mapping[str, Any] | None,
        trigger: HookTrigger = StepHookTrigger(1),  # noqa: B008 (it is immutable)
        trigger_at_end: bool = True,
        formatter: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        super().__init__(trigger, trigger_at_end)
        if formatter is not None and not callable(formatter):
            raise InvalidArgumentError(f"formatter must be a function, not {formatter!r}.")
        self.tensors = None if tensors is None else lookup.tagged(self, tensors)
        self.formatter = formatter

    def begin(self, graph: Graph) -> None:
        tensors = GraphStatus(graph).losses if self.tensors is None else self.tensors
        self.fetches = {tag: requests.find(graph, item) for tag, item in tensors.items()}

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        if self.formatter:
            log(self.formatter(run_result.values))
            return
        since = "    N/A    " if elapsed is None else f"{elapsed[0]:9.3f} s"
        log(f"step {step} ({since}) {one_line(run_result.values)}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tensors": lookup.as_names(self.tensors), "fetches": None}

    def fetches_for(self, task: Task) -> Any:
        if not (isinstance(self.fetches, dict) and self.fetches):
            return super().fetches_for(task)
        others = task.other_losses if self.tensors is None else frozenset()
        return {
            tag: x
            for tag, x in self.fetches.items()
            if not (isinstance(x, Tensor) and x in others) and task.can_fetch(x)
        } or None


class RunLoss(float):
    """A loss that a `LossLogger` reports, which listeners can tell from a metric of that name."""

    __slots__ = ()


class LossLogger(TensorLogger):
    """Logs `loss`, or by default the loss that each run minimises, and reports it if `report`.

    Under `Accumulate` that is the weighted mean over the update's micro-batches. The metric has
    the tag in the log, unless an `Evaluator` or an earlier `LossLogger` reports that name.
    """

    reports_metrics = declares_all_metrics = report = True
    _trained: frozenset[str] = frozenset()  # The tags that have been logged in this session.

    def __init__(
        self,
        trigger: HookTrigger = StepHookTrigger(100),  # noqa: B008
        trigger_at_end: bool = True,
        *,
        loss: Any = None,
        report: bool = True,
    ) -> None:
        super().__init__(None if loss is None else {"loss": loss}, trigger, trigger_at_end)
        self.report = report

    def begin(self, graph: Graph) -> None:
        given = self.tensors and self.tensors["loss"]
        if given is None and len(losses := GraphStatus(graph).losses) > 1:
            self.tensors, self.fetches = None, losses
        else:
            self.fetches = {"loss": lookup.loss(self, graph, given)}
        self.declared_metrics, self._trained = (), frozenset()

    @hookimpl(specname="after_session_creation", tryfirst=True)
    def _choose_metrics(self, session: Session) -> None:
        """Decides which names to report, before the hooks that watch a metric check their own."""
        hooks = SessionStatus(session).hooks
        names = [*self.fetches] if self.report else []
        # A graph may have several losses only because a notebook's cell was run twice.
        if self.report and any(getattr(x, "monitor", None) == "loss" for x in hooks):
            names.append("loss")
        taken: set[str] = set()
        for other in (x for x in hooks if x is not self):
            metrics = getattr(other, "metrics", None)
            taken.update(getattr(other, "declared_metrics", ()))
            taken.update(metrics if isinstance(metrics, dict) else ())
        self.declared_metrics = tuple(name for name in dict.fromkeys(names) if name not in taken)

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        super().on_trigger(step, elapsed, run_result, session)
        values = dict(run_result.values)
        if "loss" in self.declared_metrics and "loss" not in values:
            self._trained = self._trained.union(values)
            if len(self._trained) > 1:
                raise InvalidArgumentError(
                    f"A hook watches 'loss', but the session trains on {sorted(self._trained)}. "
                    "Watch one of those."
                )
            [values["loss"]] = values.values()
        if metrics := {x: RunLoss(values[x].item()) for x in self.declared_metrics if x in values}:
            session.report(metrics)


class StepRateLogger(TriggeredHook):
    """Logs and reports `steps_per_second`, the steps a second since its last firing.

    The first firing only starts the clock, so that compiling is not counted.
    """

    reports_metrics = declares_all_metrics = defers_ctrl_c = True
    declared_metrics = ("steps_per_second",)

    def __init__(
        self,
        trigger: HookTrigger = StepHookTrigger(100),  # noqa: B008
        trigger_at_end: bool = True,
    ) -> None:
        super().__init__(trigger, trigger_at_end)

    def after_restore(self, session: Session, step: int) -> None:
        self.forget_firings()  # The steps up to a later checkpoint were not made here.

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        if elapsed and elapsed[0] > 0:
            rate = {"steps_per_second": elapsed[1] / elapsed[0]}
            log(f"step {step}: {one_line(rate)}")
            session.report(rate)


class ReplicaLogger(TriggeredHook):
    """Logs and reports how many workers' gradients `SyncReplicas` has accepted and dropped.

    The metrics are `gradients_accepted` and `gradients_dropped`, for all workers so far, and
    `own_gradients_dropped`.
    """

    reports_metrics = declares_all_metrics = defers_ctrl_c = True
    declared_metrics = "gradients_accepted", "gradients_dropped", "own_gradients_dropped"

    def __init__(
        self,
        trigger: HookTrigger = StepHookTrigger(100),  # noqa: B008
        trigger_at_end: bool = True,
    ) -> None:
        super().__init__(trigger, trigger_at_end)

    def begin(self, graph: Graph) -> None:
        if not GraphStatus(graph).has_workers:
            raise FailedPreconditionError("ReplicaLogger needs a graph that uses SyncReplicas.")

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        numbers = SessionStatus(session).gradient_counts
        counts = dict(zip(self.declared_metrics, numbers, strict=True))
        log(f"step {step}: {one_line(counts)}")
        session.report(counts)
