"""Reading CSV, TSV and other delimited text.

Python's reader splits the rows, because Arrow's lets an unclosed quote swallow the rows after it.
Tab-separated values have no quoting in their standard, yet many programs quote them as CSV, so
both are read.
"""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from numflow.errors import InvalidArgumentError
from numflow.tabular.columns import cells
from numflow.tabular.formats.table import CHUNK_CELLS, MAX_COLUMNS, Chunk, Table, count, spellings

MAX_LINE = 2**22
_HEAD_LINES = 30  # The header is looked for in this many lines.
_HEAD_CELLS = 50_000  # The decimal mark is inferred from this many cells.
_SEPARATORS = ",;\t|"


def read(path: Path, file: IO[str], wanted: Sequence[str], decimal: str | None) -> Table:
    """Reads delimited text as a table, inferring its separator, header row and decimal mark."""
    lines = _lines(path, file)
    head = list(itertools.islice(lines, _HEAD_LINES))
    if not any(map(str.strip, head)):
        raise InvalidArgumentError(f"{path} is empty; it needs a header and rows of data.")
    separator, above = _find_header(head, wanted)
    splitter = _Splitter(path, itertools.chain(head, lines), separator)
    header = splitter.header(above)
    names = [name.strip() for name in header]
    first = splitter.first_rows(_HEAD_CELLS // max(len(names), 1))
    decimal = decimal or _decimal_mark(path, first, separator)
    chunks = _chunks(path, itertools.chain(first, splitter.rows()), header)
    table = Table(path, names, chunks, above + 2, separator, decimal)
    if above:
        table.notes.append(f"Skipped {count(above, 'row')} above the header.")
    if decimal == ",":
        table.notes.append("Read numbers with a decimal comma.")
    return table


def _decimal_mark(path: Path, rows: list[tuple[int, list[str]]], separator: str) -> str | None:
    mark = cells.decimal_mark(pa.array([x for _, row in rows for x in row], "utf8"))
    for number, row in rows if mark == separator else ():  # A cell such as "1,2" may be a list.
        for cell in filter(re.compile(r" *[+-]?\d{1,3}\.\d{3} *").fullmatch, row):
            raise InvalidArgumentError(
                f"{path}, row {number}: {cell!r} may be a fraction or, as other cells have commas, "
                "thousands; pass --decimal point or --decimal comma."
            )
    return mark


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise InvalidArgumentError(f"{path} has a line of over {MAX_LINE:,} characters.")
        yield line


def _find_header(head: list[str], wanted: Sequence[str]) -> tuple[str, int]:
    """Finds the separator and row that give the most `wanted` names, then the most columns."""
    keys = {spellings(name)[-1] for name in wanted}
    scores = {(",", 0): (0, 0)}
    for separator in _SEPARATORS:
        with contextlib.suppress(csv.Error):
            for i, row in enumerate(csv.reader(head, delimiter=separator, skipinitialspace=True)):
                names = [spellings(name)[-1] for name in row[:MAX_COLUMNS] if name.strip()]
                # A header fills at least half of its cells, and a title row does not.
                is_filled = 2 * len(names) >= min(len(row), MAX_COLUMNS)
                # A row of data may have a cell that is a wanted name, too.
                follows = scores.get((separator, i - 1), (0, 0))[1] == len(row)
                is_data = follows and any(map(str.isdecimal, names))
                found = 0 if is_data else len(keys.intersection(names))
                scores[separator, i] = found, len(row) if is_filled else 0
    return max(scores, key=scores.__getitem__)


class _Splitter:
    """Splits lines into numbered rows of cells."""

    def __init__(self, path: Path, lines: Iterator[str], separator: str) -> None:
        self._path, self._lines, self._separator = path, lines, separator
        self._number = self._width = 0
        self._ahead: list[str] = []  # Lines to be read again, the next one last.
        self._taken: list[str] | None = None  # Lines already read, while they may be needed again.
        self._line = ""  # The line on which the latest row starts.
        self._is_padded = False  # Whether the spaces that start a cell are only layout.
        self._may_be_unquoted = separator in "\t|"
        self._has_stray_quote = self._is_unquoted = False

    def header(self, above: int) -> list[str]:
        """Reads the header, which follows `above` other rows."""
        _, names = next(itertools.islice(self.rows(), above, None))
        line = self._line
        self._is_padded = f"{self._separator} " in line
        self._may_be_unquoted &= not line.startswith('"') or line.startswith(names[0])
        self._width, self._has_stray_quote = len(names), False
        return [name.lstrip(" ") for name in names] if self._is_padded else names

    def first_rows(self, most: int) -> list[tuple[int, list[str]]]:
        """Reads up to `most` rows. If one has a stray quote, all of the file's quotes are text."""
        self._taken, start = self._ahead[::-1], self._number
        rows = list(itertools.islice(self.rows(), most))
        taken, self._taken = self._taken, None
        if self._has_stray_quote:
            self._ahead = taken[::-1]
            self._is_unquoted, self._number = True, start
            rows = list(itertools.islice(self.rows(), most))
        return rows

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        while line := self._next_line():
            self._number, self._line = self._number + 1, line
            is_plain = self._is_unquoted or '"' not in line
            yield self._number, self._plain(line) if is_plain else self._quoted(line)

    def _next_line(self) -> str:
        if self._ahead:
            return self._ahead.pop()
        line = next(self._lines, "")
        if self._taken is not None and line:
            self._taken.append(line)
        return line

    def _plain(self, line: str) -> list[str]:
        row = text.split(self._separator) if (text := line.rstrip("\r\n")) else []
        return [cell.lstrip(" ") for cell in row] if self._is_padded else row

    def _quoted(self, line: str) -> list[str]:
        """Splits a row that has quotes. It starts on `line`, and may continue on later lines."""
        later: list[str] = []

        def lines() -> Iterator[str]:
            yield line
            while more := self._next_line():
                later.append(more)
                yield more

        skips = self._is_padded or bool(re.search(f'(^|[{self._separator}]) +"', line))
        reader = csv.reader(lines(), delimiter=self._separator, skipinitialspace=skips, strict=True)
        try:
            row = next(reader)
        except csv.Error as error:
            if not self._is_whole(line):
                raise InvalidArgumentError(
                    f"{self._path}, row {self._number}: a quote is not closed where its cell ends, "
                    f"or the cell is too long ({error}); correct the row."
                ) from None
        else:
            swallows_rows = later and self._is_whole(later[-1])
            is_misread = self._width and (len(row) != self._width or swallows_rows)
            if not (is_misread and self._is_whole(line)):
                return row
        self._ahead += reversed(later)
        self._has_stray_quote = True
        return self._plain(line)

    def _is_whole(self, line: str) -> bool:
        """Whether the line may be a row of its own, in a file that does not quote."""
        return self._may_be_unquoted and self._width in (0, line.count(self._separator) + 1)


def _chunks(
    path: Path, records: Iterator[tuple[int, list[str]]], header: list[str]
) -> Iterator[Chunk]:
    """Gathers numbered rows into chunks of columns, checking each row against the header."""
    width = len(header)
    while True:
        flat: list[str] = []
        rows: list[int] = []
        empty, size = [], 0
        for number, row in records:
            if not (length := len("".join(row).strip())):
                if len(row) < min(width, 2):
                    continue
                empty.append(len(rows))
                row = [""] * width
            elif len(row) != width:
                raise InvalidArgumentError(
                    f"{path}, row {number} has {count(len(row), 'cell')}, and the header has "
                    f"{width}; correct or delete the row, and quote any cell with a separator."
                )
            elif row == header and width > 1:
                raise InvalidArgumentError(f"{path}, row {number} repeats the header; delete it.")
            flat += row
            rows.append(number)
            if (size := size + width + length // 8) > 2 * CHUNK_CELLS:  # Long cells count for more.
                break
        if not rows:
            return
        array, starts = pa.array(flat, pa.string()), np.arange(0, len(flat), width)
        yield Chunk([array.take(starts + i) for i in range(width)], np.array(rows), empty)
