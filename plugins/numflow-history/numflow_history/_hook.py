"""The `History` hook, which decides what to record and when."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow_history._file import HistoryFile, read
from numflow_history._folder import HistoryFolder
from numflow_history._formats import FORMATS, Row


class History(nf.hooks.Recorder):
    """Records the loss and reported metrics in history.csv, and draws them in history.png.

    Args:
        directory: Where the files go. It is made if need be.
        every: The number of steps between records of the loss.
        format: "csv" or "jsonl".
        plot: Whether to draw the curves when the session ends.
        trigger: Any trigger, in place of `every`.
        tensors: A dict from tags to scalar tensors or their names, recorded in place of the loss.

    Attributes:
        path: The file of the session's job, once it has trained or reported.
    """

    path: Path | None = None
    _lock: contextlib.ExitStack | None = None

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
        super().__init__(tensors, trigger, every=every)
        self._path, self._should_plot = Path(directory, f"history.{format}"), plot
        self._file: HistoryFile | None = None

    def begin(self, graph: nf.Graph) -> None:
        super().begin(graph)
        if self._lock:
            raise FailedPreconditionError("This History is in use by a session that is still open.")
        for tag in self.fetches:
            FORMATS[self._path.suffix[1:]].check_tag(str(tag))
        self._plain, self.path = self._path.expanduser().absolute(), None

    def after_session_creation(self, session: nf.Session) -> None:
        if not self._lock:  # Else the session is recovering from a failure.
            self._open()
        self._file = None

    def after_restore(self, session: nf.Session, step: int) -> None:
        super().after_restore(session, step)
        if self._file:
            self._file.resumed_at = step

    def train_from(self, session: nf.Session, step: int) -> None:
        with self._explaining():
            self._file_for(session, step).train_from(step)

    def record(self, session: nf.Session, step: int, values: dict[str, Any]) -> None:
        if self._lock:
            self._write(session, step, values)
            return
        self._open()  # A hook that opens before this one, or ends after it, is reporting.
        try:
            self._write(session, step, values)
        finally:
            self.close(session, None)

    def close(self, session: nf.Session, error: BaseException | None) -> None:
        """Draws the curves, and releases the lock."""
        lock, self._lock = self._lock, None
        if lock is None:
            return
        with lock, nf.files.explaining(f"draw the curves in {self._plain.parent}"):
            if self._should_plot and self._file and (rows := read(self._file.path)):
                # Matplotlib is imported late, because every session imports this module.
                from numflow_history._plot import png_of

                self._file.write_picture(png_of(rows))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_file": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickles. In the pickles of version 0.1.0, `_records_loss` means `tensors=None`."""
        vars(self).update(state | ({"tensors": None} if state.get("_records_loss") else {}))

    def _explaining(self) -> contextlib.AbstractContextManager[None]:
        return nf.files.explaining(f"write {self.path or self._plain}")

    def _open(self) -> None:
        """Takes the lock that makes this hook the file's only writer.

        The file is read now, so that one that is not a history is refused before any training.
        """
        plain = self._plain
        busy = f"Another History is writing {plain}. Give each job a directory of its own."
        with self._explaining(), contextlib.ExitStack() as lock:
            plain.parent.mkdir(parents=True, exist_ok=True)
            (marker := plain.with_name(f".{plain.name}.lock")).touch()
            lock.enter_context(nf.files.locking(marker, busy))
            read(plain)
            self._lock, self._file = lock.pop_all(), None

    def _file_for(self, session: nf.Session, step: int) -> HistoryFile:
        """The history file of the session's job, which a restore may have changed."""
        job = session.job
        if self._file is None or self._file.job != job.id:
            self._file = HistoryFile(
                HistoryFolder(self._plain.parent), self._plain.suffix, job, step
            )
            self.path = self._file.path
        return self._file

    def _write(self, session: nf.Session, step: int, values: Mapping[str, Any]) -> None:
        """Writes single numbers as rows, and other values to the job's file of others."""
        now, rows, others = round(time.time(), 3), [], ""
        for tag, value in values.items():
            if isinstance(value, int | float):
                FORMATS[self._path.suffix[1:]].check_tag(tag)
                rows.append(Row(step, now, tag, value))
            else:
                entry = {"step": step, "time": now, "tag": tag, "value": _plain_value(value)}
                others += f"{json.dumps(entry)}\n"
        with self._explaining():
            if rows:
                self._file_for(session, step).add(rows)
            if others:
                self._file_for(session, step).add_others(others)


def _plain_value(value: Any) -> Any:
    """`value` in JSON's types, with NaN and infinity as strings, or else its `repr`."""

    def convert(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray | np.generic) else repr(item)

    try:
        return json.loads(
            json.dumps(value, default=convert), parse_constant=lambda x: str(float(x))
        )
    except (TypeError, ValueError):  # The value has a key that is not text, or contains itself.
        return repr(value)
