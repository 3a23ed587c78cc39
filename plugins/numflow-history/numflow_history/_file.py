"""One job's history file, which always holds whole rows in the order of their steps."""

from __future__ import annotations

import os
from pathlib import Path

import numflow as nf
from numflow.errors import DataLossError
from numflow_history._folder import NO_JOB, HistoryFolder
from numflow_history._formats import FORMATS, Row


def read(path: Path) -> list[Row]:
    """The rows of a history file, without a last row that a crash has cut short."""
    if not path.exists() or not path.stat().st_size:
        return []
    format = FORMATS[path.suffix[1:]]
    rows, record, quotes, number = [], list[str](), 0, 1
    with path.open(encoding="utf-8", errors="surrogateescape", newline="\n") as lines:
        try:
            if header := format.header.rstrip():
                if next(lines).rstrip() != header:
                    raise ValueError(f"expected the header {header}")
                number += 1
            for line in lines:
                record.append(line)
                quotes += line.count('"')
                if line.endswith("\n") and format.is_whole(quotes):
                    rows.append(format.row_of("".join(record)))
                    record, quotes, number = [], 0, number + len(record)
            if not format.is_beginning("".join(record).rstrip("\0")):
                raise ValueError("it is neither a row nor the beginning of one")
        except (ValueError, TypeError, RecursionError) as error:
            raise DataLossError(
                f"Line {number} of {path} is not part of a history ({error}). "
                "Mend or move the file, or use another directory."
            ) from None
    return rows


class HistoryFile:
    """Writes the history of `job`, which is now at `step`.

    The caller holds the folder's lock.

    Attributes:
        last_step: The step of the last row, or -1 if there are no rows.
        resumed_at: The step to which the job last went back. New rows of that step replace old
            ones with the same tags.
    """

    last_step: int

    def __init__(self, folder: HistoryFolder, suffix: str, job: nf.Job, step: int) -> None:
        self.job, self._folder, self._format = job.id, folder, FORMATS[suffix[1:]]
        own = folder.find(job.id, suffix)
        older = folder.find(NO_JOB, suffix) if job.predates_ids and not own else None
        rows = read(source) if (source := own or older) else []
        if older and not (rows and rows[-1].step > step):
            folder.assign(own := older, job.id)
        elif older:  # The old file's later rows may be another job's, so it is left as it is.
            rows = [row for row in rows if row.step <= step]
        self.path = own or folder.claim(job.id, suffix)
        self.resumed_at = step if rows else None
        self._rewrite(rows)

    def train_from(self, step: int) -> None:
        """Sets aside the rows after `step`, which training is about to write again."""
        if step < self.last_step:
            rows = read(self.path)
            self._set_aside([row for row in rows if row.step > step])
            self._rewrite([row for row in rows if row.step <= step])
            self.resumed_at = step

    def add(self, rows: list[Row]) -> None:
        """Adds rows of one step: all of them, or none if the disk is full."""
        step, tags = rows[0].step, {row.tag for row in rows}
        if step >= self.last_step and step != self.resumed_at:
            _append(self.path, self._format.text_of(rows))
            self.last_step = step
            return
        old = read(self.path)  # An earlier session may have recorded these tags at this step.
        self._set_aside([row for row in old if row.step == step and row.tag in tags])
        kept = [row for row in old if row.step != step or row.tag not in tags]
        self._rewrite(sorted(kept + rows, key=lambda row: row.step))

    def add_others(self, lines: str) -> None:
        """Appends to the file of reported values that are not single numbers."""
        path = self._folder.path / f"history.{self.job}.others.jsonl"
        if not path.exists():
            self._replace(path, b"")
        _append(path, lines)

    def write_picture(self, png: bytes) -> None:
        path = self._folder.find(self.job, ".png") or self._folder.claim(self.job, ".png")
        self._replace(path, png)

    def _set_aside(self, rows: list[Row]) -> None:
        """Appends `rows` to the job's file of abandoned rows."""
        if rows:
            path = self._folder.path / f"history.{self.job}.abandoned{self.path.suffix}"
            old = path.read_bytes() if path.exists() else _encode(self._format.header)
            self._replace(path, old + _encode(self._format.text_of(rows)))

    def _rewrite(self, rows: list[Row]) -> None:
        self._replace(self.path, _encode(self._format.header + self._format.text_of(rows)))
        self.last_step = rows[-1].step if rows else -1

    def _replace(self, path: Path, content: bytes) -> None:
        """Writes a whole file atomically. A new file gets the permissions of the history."""
        with nf.files.writing(path, "b", like=self.path) as file:
            file.write(content)


def _append(path: Path, text: str) -> None:
    """Appends all of `text`, or none of it if the disk is full."""
    content = _encode(text)
    with path.open("r+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        try:
            while content:
                content = content[file.write(content) :]
        except BaseException:
            file.truncate(size)
            raise


def _encode(text: str) -> bytes:
    """Encodes `text` as UTF-8, and restores any invalid bytes that were read from a file."""
    return text.encode(errors="surrogateescape")
