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


class TensorBoard(nf.hooks.Recorder):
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

    takes_arrays = True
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
        super().__init__(tensors, trigger, every=every)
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

    def after_session_creation(self, session: nf.Session) -> None:
        with self._explaining():
            self._root.mkdir(parents=True, exist_ok=True)
        if self._graph is None:
            self._graph = nf.timeline.graph_def(session.graph)

    def after_restore(self, session: nf.Session, step: int) -> None:
        super().after_restore(session, step)
        if self._writer:
            self._writer.resumed_at = step

    def before_session_run(
        self, run_context: nf.hooks.SessionRunContext
    ) -> nf.hooks.SessionRunArgs | None:
        args = super().before_session_run(run_context)
        return args and nf.hooks.SessionRunArgs(args.fetches, want_metadata=self._traces)

    def on_trigger(
        self,
        step: int,
        elapsed: tuple[float, int] | None,
        run_result: nf.hooks.SessionRunResult,
        session: nf.Session,
    ) -> None:
        super().on_trigger(step, elapsed, run_result, session)
        if run_result.run_metadata is not None:
            with self._explaining():
                self._writer_for(session, step).add_trace(step, run_result.run_metadata)

    def train_from(self, session: nf.Session, step: int) -> None:
        with self._explaining():
            self._writer_for(session, step).train_from(step)

    def record(self, session: nf.Session, step: int, values: dict[str, Any]) -> None:
        summaries = {tag: _numbers_or_text(value) for tag, value in values.items()}
        with self._explaining():
            self._writer_for(session, step).add_summaries(step, summaries)

    def close(self, session: nf.Session, error: BaseException | None) -> None:
        if self._writer is None and error is None:  # A session that only builds a graph shows it.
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


def _numbers_or_text(value: Any) -> Any:
    """`value` as a numeric array if it is one, or else as text."""
    with contextlib.suppress(ValueError):  # A ragged list.
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    return str(value)
