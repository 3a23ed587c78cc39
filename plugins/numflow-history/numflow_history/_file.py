"""The history on disk. It has one writer, and only ever holds whole rows in the order of steps."""

from __future__ import annotations

import csv
import itertools
import os
from pathlib import Path

import filelock

from numflow.errors import DataLossError, FailedPreconditionError
from numflow_history._formats import FORMATS, Row


class HistoryFile:
    """Opening it changes no row. Call `resume` before the first `append`."""

    def __init__(self, path: Path) -> None:
        self._path, self._format = path, FORMATS[path.suffix[1:]]
        self._resumed_at = self._last_step = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), thread_local=False)

    @property
    def is_open(self) -> bool:
        return self._lock.is_locked

    def open(self) -> None:
        """Becomes the only writer. Someone else's file is refused now, not after some training."""
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FailedPreconditionError(
                f"Another History is writing {self._path}. Give each run a directory of its own."
            ) from None
        try:
            self.read()
        except BaseException:
            self.close()
            raise

    def read(self) -> list[Row]:
        """The rows, without a last one that a crash cut short."""
        if not self._path.exists() or not self._path.stat().st_size:
            return []
        rows, record, number = [], "", 1
        with self._path.open(encoding="utf-8", errors="surrogateescape", newline="\n") as lines:
            try:
                if header := self._format.header.rstrip():
                    if next(lines).rstrip() != header:
                        raise ValueError(f"expected the header {header}")
                    number += 1
                for line in lines:
                    record += line
                    if self._format.is_whole(record):
                        rows.append(self._format.row_of(record))
                        record, number = "", number + record.count("\n")
                if not self._format.is_beginning(record.rstrip("\0")):
                    raise ValueError("it is neither a row nor the beginning of one")
            except (ValueError, TypeError, csv.Error) as error:
                raise DataLossError(
                    f"Line {number} of {self._path} is not part of a history ({error}). "
                    "Mend or move the file, or use another directory."
                ) from None
        return rows

    def resume(self, step: int) -> None:
        """Drops the rows after `step`, which are about to be written again.

        Step 0 is a new run, so the rows of the old one move to a numbered file.
        """
        rows = self.read()
        if step == 0 and rows:
            names = (self._path.with_stem(f"{self._path.stem}.{n}") for n in itertools.count(1))
            self._path.rename(next(name for name in names if not name.exists()))
        self._rewrite([row for row in rows if step and row.step <= step])
        self._resumed_at = self._last_step = step

    def append(self, rows: list[Row]) -> None:
        """Adds rows of one step: all of them, or none if the disk is full."""
        step = rows[0].step
        if step < self._last_step:
            self.resume(step)
        if step == self._resumed_at != 0:  # These may have been written before the restart, too.
            tags = {row.tag for row in rows}
            self._rewrite([r for r in self.read() if r.step != step or r.tag not in tags] + rows)
        else:
            self._extend(_encode(self._format.text_of(rows)))
        self._last_step = step

    def write_beside(self, suffix: str, content: bytes) -> None:
        """Replaces the file that has this one's name and `suffix`, atomically."""
        path = self._path.with_suffix(suffix)
        partial = path.with_name(f".{self._path.name}.partial")
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            partial.unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.release()

    def _rewrite(self, rows: list[Row]) -> None:
        text = self._format.header + self._format.text_of(rows)
        self.write_beside(self._path.suffix, _encode(text))

    def _extend(self, content: bytes) -> None:
        with self._path.open("r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            try:
                while content:
                    content = content[file.write(content) :]
            except OSError as error:
                file.truncate(size)
                raise OSError(error.errno, error.strerror, str(self._path)) from None


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
