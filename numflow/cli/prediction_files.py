"""Writing predictions as CSV, TSV or Parquet."""

from __future__ import annotations

import contextlib
import csv
import gzip
import io
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from numflow import _files
from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.tabular.columns.preprocessing import Target
from numflow.tabular.formats.table import quoted
from numflow.tabular.prediction import PredictedRows

ENDINGS = ".csv", ".tsv", ".tab", ".csv.gz", ".tsv.gz", ".txt.gz", ".parquet", ".pq"
_IN_MEMORY = 2**24


class PredictionWriter(Protocol):
    """An open file of predictions, to which rows are appended."""

    def add(self, batch: PredictedRows) -> None: ...


@contextlib.contextmanager
def writing(path: Path | None, keep: list[str], target: Target) -> Iterator[PredictionWriter]:
    """Opens a writer for the format that the name implies, or with no `path` for standard output.

    Nothing is written there unless the block succeeds.
    """
    header = [*keep, "prediction", *(f"probability_{x}" for x in target.classes)]
    name = path.name.lower() if path else ""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(_whole_or_nothing(path))
        if name.endswith((".parquet", ".pq")):
            yield _ParquetWriter(file, header, target, stack)
            return
        if name.endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        is_tabbed = name.removesuffix(".gz").endswith((".tsv", ".tab"))
        yield _DelimitedWriter(file, "\t" if is_tabbed else ",", header, target)


@contextlib.contextmanager
def _whole_or_nothing(path: Path | None) -> Iterator[Any]:
    """Opens a binary file whose bytes reach `path` only if the block succeeds.

    Writes to standard output or a pipe cannot be undone, so their bytes wait in a temporary file.
    """
    with contextlib.ExitStack() as stack:
        if path is not None:
            stack.enter_context(_files.explaining(f"write {path}"))
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(_files.writing(path, "b"))
            if "a" not in file.mode:  # A temporary file, which will replace `path` atomically.
                yield file
                return
        spool = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY))
        with _files.explaining(f"keep the predictions in {tempfile.gettempdir()}"):
            yield spool
        spool.seek(0)
        if path is not None:
            shutil.copyfileobj(spool, file)
            return
        if isinstance(sys.stdout, io.TextIOWrapper):  # The output is UTF-8, whatever the locale.
            sys.stdout.reconfigure(encoding="utf-8")
        text = stack.enter_context(io.TextIOWrapper(spool, "utf-8", newline=""))
        shutil.copyfileobj(text, sys.stdout)
        sys.stdout.flush()


class _DelimitedWriter:
    """Writes CSV or TSV, with a blank or empty row wherever the input had one."""

    def __init__(self, file: IO[bytes], separator: str, header: list[str], target: Target) -> None:
        self._file, self._target = file, target
        # The csv module quotes a cell with a carriage return only if lines end with one.
        self._writer = csv.writer(self, delimiter=separator, lineterminator="\r\n")
        self._writer.writerow(map(_escape_formula, header))

    def write(self, line: str) -> None:
        """Takes a row from the csv module, and ends it with a line feed alone."""
        self._file.write(f"{line[:-2]}\n".encode())

    def add(self, batch: PredictedRows) -> None:
        kept = [
            [_escape_formula(x or "") for x in cells.cast(pa.string()).to_pylist()]
            for cells in batch.kept
        ]
        gaps, is_empty = batch.gaps.tolist(), batch.is_empty.tolist()
        for i, answer in enumerate(self._answers(batch.outputs)):
            if gaps[i]:
                self._file.write(b"\n" * gaps[i])
            row = [column[i] for column in kept] + answer
            self._writer.writerow([""] * len(row) if is_empty[i] else row)

    def _answers(self, outputs: dict[str, Array]) -> list[list[str]]:
        if not (target := self._target).classes:
            # The network has seven digits of the distance from the mean. A large mean needs more.
            digits = 7 + int(np.log10(1 + abs(target.mean) / target.scale))
            return [[f"{value:.{digits}g}"] for value in outputs["value"].tolist()]
        labels, probabilities = (
            [_escape_formula(x) for x in target.classes],
            outputs["probabilities"],
        )
        pairs = zip(probabilities.argmax(1).tolist(), probabilities.tolist(), strict=True)
        return [[labels[best], *(f"{p:.6g}" for p in row)] for best, row in pairs]


def _escape_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    is_harmless = re.fullmatch(r"[+-]+|[+-]\d*[.,]?\d+([eE][+-]?\d+)?", text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not is_harmless
    return f"'{text}" if is_formula else text


class _ParquetWriter:
    """Writes Parquet. The input's blank and empty rows become rows of nulls."""

    def __init__(
        self, file: IO[bytes], header: list[str], target: Target, stack: contextlib.ExitStack
    ) -> None:
        for name in (name for i, name in enumerate(header) if name in header[:i]):
            raise InvalidArgumentError(
                f"A Parquet file cannot have two columns named {quoted(name)}; leave one out of "
                "--keep, or write CSV."
            )
        self._file, self._header, self._target, self._stack = file, header, target, stack
        self._writer: Any = None

    def add(self, batch: PredictedRows) -> None:
        if classes := self._target.classes:
            probabilities = batch.outputs["probabilities"]
            answers = [pa.array(classes).take(probabilities.argmax(1)), *probabilities.T]
        else:
            answers = [batch.outputs["value"]]
        places = np.cumsum(batch.gaps + 1) - 1
        sources = np.full(places[-1] + 1, -1)
        sources[places] = np.where(batch.is_empty, -1, np.arange(len(places)))
        rows = pa.table([*batch.kept, *answers], self._header).take(
            pa.array(sources, mask=sources < 0)
        )
        if self._writer is None:
            self._writer = self._stack.enter_context(pq.ParquetWriter(self._file, rows.schema))
        self._writer.write_table(rows)
