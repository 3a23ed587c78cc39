"""The hook: what to record, and when."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow_history._formats import FORMATS, Row

if TYPE_CHECKING:
    from numflow_history._file import HistoryFile


class History(nf.hooks.TensorLogger):
    """Records the loss and reported metrics in history.csv, and draws them in history.png.

    Args:
        directory: Where the files go. It is made if need be.
        every: The number of steps between records of the loss.
        format: "csv" or "jsonl".
        plot: Whether to draw the curves when the session ends.
        trigger: Any trigger, in place of `every`.
        tensors: A dict from tags to scalar tensors or their names, recorded in place of the loss.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] = "logs",
        *,
        every: int = 100,
        format: str = "csv",
        plot: bool = True,
        trigger: nf.hooks.HookTrigger | None = None,
        tensors: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise InvalidArgumentError(f"directory must be a path, not {directory!r}.")
        if not isinstance(format, str) or format not in FORMATS:
            raise InvalidArgumentError(f"format must be 'csv' or 'jsonl', not {format!r}.")
        if not isinstance(plot, bool):
            raise InvalidArgumentError(f"plot must be True or False, not {plot!r}.")
        if not isinstance(every, int | np.integer) or every < 1:
            raise InvalidArgumentError(f"every must be a positive integer, not {every!r}.")
        trigger = nf.hooks.StepHookTrigger(every) if trigger is None else trigger
        super().__init__({} if tensors is None else tensors, trigger)
        self._path, self._should_plot = Path(directory, f"history.{format}"), plot
        self._records_loss = tensors is None
        self._file: HistoryFile | None = None
        self._first_step: int | None = None

    def begin(self, graph: nf.Graph) -> None:
        super().begin(graph)
        if self._file and self._file.is_open:
            raise FailedPreconditionError("This History is in use by a session that is still open.")
        self._file = None
        if self._records_loss:
            self.fetches = _losses(graph)
        for tag, x in self.fetches.items():
            if not isinstance(x, nf.Tensor) or any(size != 1 for size in x.shape):
                raise InvalidArgumentError(f"History records scalars, but {tag!r} is {x!r}.")

    def after_session_creation(self, session: nf.Session) -> None:
        from numflow_history._file import HistoryFile  # Every session imports this module.

        if self._file is None:  # Else the session is recovering from a failure.
            self._file = HistoryFile(self._path.expanduser().absolute())
            self._file.open()
        self._first_step, self._has_written = None, False

    def next_due(self, step: int) -> int | float | None:
        # Not noted when the session opens, because the caller may restore a checkpoint after that.
        if self._first_step is None:
            self._first_step = step
        return super().next_due(step)

    def on_trigger(
        self,
        step: int,
        elapsed: tuple[float, int] | None,
        run_result: nf.hooks.SessionRunResult,
        session: nf.Session,
    ) -> None:
        self._record(step, run_result.values)

    def on_metrics(self, session: nf.Session, step: int, metrics: dict[str, Any]) -> None:
        apart = {f"reported/{t}" if t in self.fetches else t: v for t, v in metrics.items()}
        if self._file is None or self._file.is_open:
            self._record(step, apart)
            return
        self._file.open()  # A hook that ends after this one has something to report.
        try:
            self._record(step, apart)
        finally:
            self._close()

    def end(self, session: nf.Session) -> None:
        try:
            super().end(session)
        finally:
            self._close()

    def on_error(self, session: nf.Session, error: BaseException) -> None:
        self._close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_file": None}

    def _record(self, step: int, values: Mapping[str, Any]) -> None:
        now, rows = round(time.time(), 3), []
        for tag, value in values.items():
            if (number := _number(value)) is None:
                warnings.warn(f"History leaves out {tag!r}: it is not one number.", stacklevel=1)
            else:
                rows.append(Row(step, now, str(tag), number))
        if rows and self._file:
            if not self._has_written:
                self._file.resume(step if self._first_step is None else self._first_step)
                self._has_written = True
            self._file.append(rows)

    def _close(self) -> None:
        if (file := self._file) is None or not file.is_open:
            return
        try:
            if self._should_plot and (rows := file.read()):
                from numflow_history._plot import png_of

                file.write_beside(".png", png_of(rows))
        finally:
            file.close()


def _losses(graph: nf.Graph) -> dict[str, nf.Tensor]:
    losses = dict.fromkeys(each.loss for each in graph.optimizers if each.loss is not None)
    return {"loss" if len(losses) == 1 else f"loss/{i}": loss for i, loss in enumerate(losses)}


def _number(value: Any) -> float | None:
    if isinstance(value, list | tuple):
        return None
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        return None
    # By way of text, so that a float32 of 0.1 is not written as 0.10000000149011612.
    return float(str(array.flat[0])) if array.dtype.kind == "f" else int(array.flat[0])
