"""The hook: what to write, and when."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import numflow as nf
from numflow.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numflow_tensorboard._writer import Writer


class TensorBoard(nf.hooks.TensorLogger):
    """Writes the graph, the loss and reported metrics: numbers as curves, arrays as histograms.

    Args:
        directory: The run's directory. It is made if need be.
        every: The number of steps between records of the loss.
        histograms: Whether to add a histogram of each trainable variable.
        trace: Whether to trace the recorded steps, for the time and memory of the graph's nodes.
        trigger: Any trigger, in place of `every`.
        tensors: A dict from tags to tensors or their names, written in place of the loss.
    """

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
        super().__init__({} if tensors is None else tensors, trigger)
        self._directory = Path(directory)
        self._traces = trace
        self._writes_loss, self._writes_variables = tensors is None, histograms
        self._writer: Writer | None = None
        self._first_step: int | None = None

    def begin(self, graph: nf.Graph) -> None:
        super().begin(graph)
        self._writer = None
        if self._writes_loss:
            self.fetches = _losses(graph)
        if self._writes_variables:
            variables = {f"variables/{v.name}": v for v in graph.variables if v.trainable}
            self.fetches = variables | self.fetches
        for tag, x in self.fetches.items():
            if not isinstance(x, nf.Tensor):
                raise InvalidArgumentError(f"TensorBoard writes tensors, but {tag!r} is {x!r}.")
        # By the declared shape, so that a last batch of one row does not change a tag's kind.
        self._scalars = {t for t, x in self.fetches.items() if all(n == 1 for n in x.shape)}

    def after_session_creation(self, session: nf.Session) -> None:
        from numflow_tensorboard._writer import Writer  # Every session imports this module.

        if self._writer is None:
            directory = self._directory.expanduser().absolute()
            self._writer = Writer(directory, nf.timeline.graph_def(session.graph))
        self._first_step, self._has_written = None, False

    def next_due(self, step: int) -> int | float | None:
        # Not noted when the session opens, because the caller may restore a checkpoint after that.
        if self._first_step is None:
            self._first_step = step
        return super().next_due(step)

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
        values = run_result.values.items()
        arrays = {t: np.reshape(x, () if t in self._scalars else -1) for t, x in values}
        self._write(step, arrays, run_result.run_metadata)

    def on_metrics(self, session: nf.Session, step: int, metrics: dict[str, Any]) -> None:
        arrays = {}
        for tag, value in metrics.items():
            if (array := _numeric(value)) is None:
                warnings.warn(f"TensorBoard leaves out {tag!r}: it is not numeric.", stacklevel=1)
            else:
                arrays[f"reported/{tag}" if tag in self.fetches else tag] = array
        self._write(step, arrays)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_writer": None}

    def _write(self, step: int, arrays: Mapping[str, Any], trace: Any = None) -> None:
        if (arrays or trace is not None) and self._writer:
            if not self._has_written:
                self._writer.resume(step if self._first_step is None else self._first_step)
                self._has_written = True
            if arrays:
                self._writer.add_summaries(step, arrays)
            if trace is not None:
                self._writer.add_trace(step, trace)


def _losses(graph: nf.Graph) -> dict[str, nf.Tensor]:
    losses = dict.fromkeys(each.loss for each in graph.optimizers if each.loss is not None)
    return {"loss" if len(losses) == 1 else f"loss/{i}": loss for i, loss in enumerate(losses)}


def _numeric(value: Any) -> Any:
    try:
        array = np.asarray(value)
    except ValueError:  # A ragged list.
        return None
    return array if array.dtype.kind in "biuf" else None
