"""CSV and its relatives.

Python's reader splits the rows, because Arrow's lets an unclosed quote swallow the rows after it.
"""

from __future__ import annotations

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from numflow.cli.tables import cells
from numflow.cli.tables.table import CHUNK_CELLS, MAX_COLUMNS, Chunk, Table, count, spellings
from numflow.errors import InvalidArgumentError

MAX_LINE = 2**22
_HEAD_LINES = 30  # In which the header is looked for.
_HEAD_CELLS = 50_000  # From which the decimal mark is told.
_SEPARATORS = ",;\t|"


def read(path: Path, file: IO[str], wanted: Sequence[str], decimal: str | None) -> Table:
    lines = _lines(path, file)
    head = list(itertools.islice(lines, _HEAD_LINES))
    if not any(map(str.strip, head)):
        raise InvalidArgumentError(f"{path} is empty; it needs a header and rows of data.")
    separator, above = _find_header(head, wanted)
    records = _records(path, itertools.chain(head, lines), separator)
    _, header = next(itertools.islice(records, above, None))
    names = [name.strip() for name in header]
    first = list(itertools.islice(records, _HEAD_CELLS // max(len(names), 1)))
    decimal = decimal or cells.decimal_mark(pa.array([x for _, row in first for x in row], "utf8"))
    chunks = _chunks(path, itertools.chain(first, records), header)
    table = Table(path, names, chunks, above + 2, separator, decimal)
    if above:
        table.notes.append(f"Skipped {count(above, 'row')} above the header.")
    if decimal == ",":
        table.notes.append("Read numbers with a decimal comma.")
    return table


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise InvalidArgumentError(f"{path} has a line of over {MAX_LINE:,} characters.")
        yield line


def _find_header(head: list[str], wanted: Sequence[str]) -> tuple[str, int]:
    """The separator and row that give the most `wanted` names, and then the most columns."""
    keys = {spellings(name)[-1] for name in wanted}
    scores = {(",", 0): (0, 0)}
    for separator in _SEPARATORS:
        with contextlib.suppress(csv.Error):
            for i, row in enumerate(csv.reader(head, delimiter=separator, skipinitialspace=True)):
                names = [spellings(name)[-1] for name in row[:MAX_COLUMNS] if name.strip()]
                is_filled = 2 * len(names) >= min(len(row), MAX_COLUMNS)  # A title is not.
                found = len(keys.intersection(names))
                scores[separator, i] = found, len(row) if is_filled else 0
    return max(scores, key=scores.__getitem__)


def _records(path: Path, lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    number = 0
    try:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        for number, row in enumerate(reader, 1):
            yield number, row
    except csv.Error as error:
        raise InvalidArgumentError(
            f"{path}, row {number + 1}: a quote is not closed where its cell ends, or the cell is "
            f"too long ({error}); correct the row."
        ) from None


def _chunks(
    path: Path, records: Iterator[tuple[int, list[str]]], header: list[str]
) -> Iterator[Chunk]:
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
