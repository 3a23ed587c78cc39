"""Writes and parses a history's rows, as CSV and as JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from numflow.errors import InvalidArgumentError

# A spreadsheet may run a cell that starts with one of these, or with spaces and then one of these.
# Such a cell is escaped by an apostrophe. So is one that starts with an apostrophe, so that reading
# can undo the escape.
_FORMULA_STARTS = tuple("=+-@'")
_LONGEST_CELL = 131_072  # What Python's csv module reads by default.
_TAG_CELL = re.compile(r'([^,"]*),([^,"]*),"(.*)",([^,"]*)', re.DOTALL)


class Row(NamedTuple):
    """One recorded value, with its step and its Unix time."""

    step: int
    time: float
    tag: str
    value: float


class Csv:
    """The CSV format. Tags are quoted, and escaped so that no spreadsheet runs them."""

    header = ",".join(Row._fields) + "\n"

    def check_tag(self, tag: str) -> None:
        """Refuses a tag that a CSV reader would not give back."""
        if len(tag) >= _LONGEST_CELL or re.search("[\0\ud800-\udfff]", tag):
            raise InvalidArgumentError(
                f"CSV cannot hold the tag {tag!r:.60}: it must be Unicode text without NUL, of "
                f"under {_LONGEST_CELL:,} characters. Rename it, or pass format='jsonl'."
            )

    def text_of(self, rows: Iterable[Row]) -> str:
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        for row in rows:
            is_unsafe = row.tag.startswith(_FORMULA_STARTS) or row.tag[:1].isspace()
            writer.writerow(row._replace(tag=f"'{row.tag}") if is_unsafe else row)
        return text.getvalue()

    def is_whole(self, quotes: int) -> bool:
        """Whether a newline after so many quotes ends the row, or is inside a quoted tag."""
        return quotes % 2 == 0

    def is_beginning(self, text: str) -> bool:
        """Whether `text` could be the start of a row that a crash has cut short."""
        return bool(re.fullmatch(r'[-\d.,]*("([^"]|"")*("[^"\n]*)?)?', text))

    def row_of(self, record: str) -> Row:
        """Parses one record.

        The csv module is not used, because a tag in an older file may exceed its limit on a cell.
        """
        record = record.rstrip("\r\n")
        match = _TAG_CELL.fullmatch(record)
        step, time, tag, value = match.groups() if match else record.split(",")
        tag = tag.replace('""', '"')
        return Row(int(step), float(time), tag.removeprefix("'"), _number(value))


class JsonLines:
    """The JSON Lines format, with one object for each row. It has the methods of `Csv`."""

    header = ""

    def check_tag(self, tag: str) -> None:
        """Accepts every tag, since JSON can hold any string."""

    def text_of(self, rows: Iterable[Row]) -> str:
        return "".join(f"{json.dumps(self._object_of(row))}\n" for row in rows)

    def is_whole(self, quotes: int) -> bool:
        return True

    def is_beginning(self, text: str) -> bool:
        return '{"step": '.startswith(text[:9])

    def row_of(self, record: str) -> Row:
        step, time, tag, value = Row(**json.loads(record))
        return Row(int(step), float(time), str(tag), _number(str(value)))

    def _object_of(self, row: Row) -> dict[str, Any]:
        """`row` as a dict. NaN and infinity become strings, since JSON has neither."""
        return row._asdict() | ({} if math.isfinite(row.value) else {"value": str(row.value)})


FORMATS: dict[str, Csv | JsonLines] = {"csv": Csv(), "jsonl": JsonLines()}


def _number(text: str) -> float:
    return int(text) if text.removeprefix("-").isdigit() else float(text)
