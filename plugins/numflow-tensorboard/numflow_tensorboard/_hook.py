"""The `TensorBoard` hook, which decides what to write and when."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import numflow as nf
from numflow.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numflow_tensorboard._writer import EventWriter


class TensorBoard(nf.hooks.TensorLogger):
    """Writes the graph, the loss and reported metrics: numbers as curves, arrays as histograms.

    Args:
        directory: The run's directory, made if need be. If it has another job's events, this job's
            go to a folder in it that is named by the job's id.
        every: The number of steps between records of the loss.
        histograms: Whether to add a histogram of each trainable variable.
        trace: Whether to trace the recorded steps, for the time and memory of the graph's nodes.
        trigger: Any trigger, in place of `every`.
        tensors: A dict from tags to tensors or their names, written in place of the loss.

    Attributes:
        path: The directory of the session's job, once it has trained or reported.
    """

    path: Path | None = None

    def __init__(
        self,
        directory: str | os.PathLike[str] = "logs",
        *,
        every: int = 100,
        histograms: bool = False,
        trace: bool = False,
        trigger: nf.hooks.HookTrigger | None = None,
        tensors: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise InvalidArgumentError(f"directory must be a path, not {directory!r}.")
        if "://" in str(directory):  # Path would take it for a local directory named "gs:".
            raise InvalidArgumentError(f"TensorBoard needs a local directory, not {directory!r}.")
        for name, flag in ("histograms", histograms), ("trace", trace):
            if not isinstance(flag, bool):
                raise InvalidArgumentError(f"{name} must be True or False, not {flag!r}.")
        if not isinstance(every, int | np.integer) or every < 1:
            raise InvalidArgumentError(f"every must be a positive integer, not {every!r}.")
        trigger = nf.hooks.StepHookTrigger(every) if trigger is None else trigger
        super().__init__(tensors, trigger)
        self._directory = Path(directory)
        self._traces = trace
        self._writes_variables = histograms
        self._writer: EventWriter | None = None
        self._graph: Any = None

    def begin(self, graph: nf.Graph) -> None:
        super().begin(graph)
        self._writer, self._graph, self.path = None, None, None
        self._root = self._directory.expanduser().absolute()
        if self._writes_variables:
            variables = {f"variables/{v.name}": v for v in graph.variables if v.trainable}
            self.fetches = variables | self.fetches
        for tag, x in self.fetches.items():
            if not isinstance(x, nf.Tensor):
                raise InvalidArgumentError(f"TensorBoard writes tensors, but {tag!r} is {x!r}.")
        # The declared shape decides, so a last batch of one row makes no histogram a scalar.
        self._scalars = {t for t, x in self.fetches.items() if all(n == 1 for n in x.shape)}

    def after_session_creation(self, session: nf.Session) -> None:
        with self._explaining():
            self._root.mkdir(parents=True, exist_ok=True)
        if self._graph is None:
            self._graph = nf.timeline.graph_def(session.graph)
        self._is_training = False

    def next_due(self, step: int) -> int | float | None:
        """When the trigger is due, or else the next step if the run has to be prepared.

        The run has to be prepared at the first step, and whenever it has points of later steps.
        """
        if self._is_training and self._writer and self._writer.last_step <= step:
            return super().next_due(step)
        return step + 1

    def before_session_run(
        self, run_context: nf.hooks.SessionRunContext
    ) -> nf.hooks.SessionRunArgs | None:
        if (args := super().before_session_run(run_context)) is None:  # The step will not advance.
            return None
        with self._explaining():
            self._writer_for(run_context.session, run_context.step).train_from(run_context.step)
        self._is_training = True
        return nf.hooks.SessionRunArgs(args.fetches, want_metadata=self._traces)

    def on_trigger(
        self,
        step: int,
        elapsed: tuple[float, int] | None,
        run_result: nf.hooks.SessionRunResult,
        session: nf.Session,
    ) -> None:
        values = run_result.values.items()
        arrays = {t: np.reshape(x, () if t in self._scalars else -1) for t, x in values}
        self._write(session, step, arrays, run_result.run_metadata)

    def on_metrics(self, session: nf.Session, step: int, metrics: dict[str, Any]) -> None:
        tagged = {f"reported/{t}" if t in self.fetches else t: v for t, v in metrics.items()}
        self._write(session, step, {tag: _numbers_or_text(x) for tag, x in tagged.items()})

    def end(self, session: nf.Session) -> None:
        super().end(session)
        if self._writer is None:  # A session that only builds a graph still shows it.
            with self._explaining():
                self._writer_for(session, int(session.get(session.graph.global_step)))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_writer": None, "_graph": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickles. In the pickles of version 0.1.0, `_writes_loss` means `tensors=None`."""
        vars(self).update(state | ({"tensors": None} if state.get("_writes_loss") else {}))

    def _explaining(self) -> contextlib.AbstractContextManager[None]:
        return nf.files.explaining(f"write events to {self.path or self._root}")

    def _writer_for(self, session: nf.Session, step: int) -> EventWriter:
        """The writer of the session's job, which a restore may have changed."""
        # tensorboard is imported late, because every session imports this module.
        from numflow_tensorboard._writer import EventWriter

        job = session.job
        if self._writer is None or self._writer.job != job.id:
            graph = nf.timeline.graph_def(session.graph) if self._graph is None else self._graph
            self._writer = EventWriter(self._root, job, step, graph)
            self.path = self._writer.directory
        return self._writer

    def _write(
        self, session: nf.Session, step: int, values: Mapping[str, Any], trace: Any = None
    ) -> None:
        with self._explaining():
            if values:
                self._writer_for(session, step).add_summaries(step, values)
            if trace is not None:
                self._writer_for(session, step).add_trace(step, trace)


def _numbers_or_text(value: Any) -> Any:
    """`value` as a numeric array if it is one, or else as text."""
    with contextlib.suppress(ValueError):  # A ragged list.
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    return str(value)
