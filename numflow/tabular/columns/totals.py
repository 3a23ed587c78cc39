"""Finding the rows of a spreadsheet that are not examples: totals, subtotals and closing notes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from numflow._memory import Array
from numflow.tabular.columns import cells
from numflow.tabular.columns.cells import FEW, Spelling
from numflow.tabular.formats.table import CHUNK_CELLS, Column, fold, quoted

MAX_EXAMINED_COLUMNS = 32  # These first columns and the target are enough to recognise a total.
_LAST_ROWS = 10  # Among a file's last rows, a total is recognised even with no label.
_MAX_LABELLED = 10_000
_TOTAL = r"(?i)\b(sub-?)?totals?\b|^\s*(sum|all|overall):?\s*$"
_SUMMARY = r"(grand )?(totals?|sum|average|mean):?"
_ROUNDING = 0.005  # How far a sum of rounded cells may be from the rounded sum.


class _BlockSums(NamedTuple):
    """A summary of a block of rows: each column's sum, largest magnitude and nonzero count."""

    total: Array
    largest: Array
    terms: Array

    @staticmethod
    def of(values: Array) -> _BlockSums:
        block = _BlockSums(*np.zeros((3, values.shape[1])))
        for start in range(0, len(values), step := CHUNK_CELLS // MAX_EXAMINED_COLUMNS):
            sizes = np.abs(part := values[start : start + step])
            largest = np.fmax.reduce(sizes, 0, initial=0)
            block = block.joined(_BlockSums(np.nansum(part, 0), largest, (sizes > 0).sum(0)))
        return block

    def joined(self, other: _BlockSums) -> _BlockSums:
        largest = np.maximum(self.largest, other.largest)
        return _BlockSums(self.total + other.total, largest, self.terms + other.terms)

    def is_summed_by(self, row: Array, is_labelled: bool) -> bool:
        """Whether `row` holds this block's sums, in a way that chance does not explain."""
        error, size = np.abs(row - self.total), np.abs(row)
        is_exact = error <= 1e-6 * np.maximum(size, self.largest)
        is_close = is_exact | (error <= _ROUNDING * size)
        is_large = size > (1 if is_labelled else 1.5) * self.largest
        is_precise = is_exact & [float(f"{x:.3g}") != x for x in row] & (size > 1e-3 * self.largest)
        is_evidence = is_close & (is_large | is_precise) & (self.terms >= 3 - is_labelled)
        is_filled = ~np.isnan(row)
        is_mean = np.abs(row - self.total / np.maximum(self.terms, 1)) <= _ROUNDING * size
        agreeing = 2 * (is_close | is_mean).sum() > is_filled.sum()
        # A total may have a rate, or the next row number, beside sums that no example comes near.
        is_far_larger = is_exact & (size > 10 * self.largest) & (self.terms > 10)
        return bool(is_evidence.any() and (agreeing or is_labelled or is_far_larger.any()))


def find(columns: Iterable[Column], spelling: Spelling, notes: list[str]) -> list[int]:
    """Returns the positions of the rows to leave out, and adds the reasons to `notes`."""
    numbers, width, labelled, tails = None, 0, set(), []
    for column in columns:
        rows = column.rows
        if (values := cells.readable_numbers(column, spelling)) is not None and values.ndim < 3:
            if numbers is None:
                numbers = np.empty((len(rows), MAX_EXAMINED_COLUMNS + 1), order="F")
            part = values.reshape(len(rows), -1)[:, : MAX_EXAMINED_COLUMNS + 1 - width]
            numbers[:, width : (width := width + part.shape[1])] = part
        is_text = not isinstance(column.cells, np.ndarray) and column.cells.type == pa.string()
        if is_text and (values is None or np.isnan(values).any()):
            labelled |= {*np.flatnonzero(cells.matches(column.cells, _TOTAL)).tolist()}
        tails.append(_Tail.of(column))
    sums = []
    if numbers is not None:
        with np.errstate(all="ignore"):
            sums = _sums(numbers[:, :width], labelled)
    if sums:
        more = f" and {len(sums) - 1:,} more like it" if len(sums) > 1 else ""
        notes.append(f"Left out row {rows[sums[0]]}{more}: it is the sum of other rows.")
    place, footer = len(rows) - 1, []
    while place > max(len(rows) - _LAST_ROWS, 1):
        filled = [(tail, text) for tail in tails if (text := tail.texts[place - len(rows)])]
        may_be_note = len(filled) == 1 and (len(tails) > 2 or (sums and place > sums[-1]))
        if may_be_note and place in filled[0][0].new:
            notes.append(f"Left out row {rows[place]}: it is a note, {quoted(filled[0][1])}.")
            footer.append(place)
        elif place not in sums:
            for tail, text in filled if len(rows) >= FEW else ():
                if re.fullmatch(_SUMMARY, fold(text)) and place in tail.new:
                    raise tail.column.fault(place, text, "marks a row of totals; delete that row")
            break
        place -= 1
    return sums + footer


class _Tail(NamedTuple):
    """The end of a column: its last texts, and the rows among them whose text is `new`."""

    column: Column
    texts: list[str]
    new: set[int]

    @staticmethod
    def of(column: Column) -> _Tail:
        last = column.cells[-_LAST_ROWS:]
        if isinstance(last, np.ndarray):
            return _Tail(column._replace(cells=None), ["array"] * len(last), set())
        texts, new = last.cast(pa.string()).fill_null("").to_pylist(), set()
        for place, text in enumerate(texts, len(column.rows) - len(texts)):
            is_text = last.type == pa.string() and re.search(r"[^\W\d_]{2}", text)
            if is_text and column.cells.index(text).as_py() == place:
                new.add(place)
        return _Tail(column._replace(cells=None), [text.strip() for text in texts], new)


def _sums(values: Array, labelled: set[int]) -> list[int]:
    """Finds rows that sum all rows above, the rows since the previous sum, or all other rows."""
    last = range(max(len(values) - _LAST_ROWS, 0), len(values))
    above = since = nothing = _BlockSums.of(values[:0])
    subtotals, done = _subtotals(values), 0
    found: list[int] = []
    for row in sorted({*last, *subtotals, *sorted(labelled)[:_MAX_LABELLED]}):
        block = _BlockSums.of(values[done:row])
        above, since, done = above.joined(block), since.joined(block), row
        blocks = [above, since]
        if found:  # A careless total includes the sums above it, and so is double.
            blocks.append(above._replace(total=2 * above.total))
        if row in subtotals or any(x.is_summed_by(values[row], row in labelled) for x in blocks):
            found.append(row)
            since, done = nothing, row + 1
    if not found:  # A total at the top, or sorted in among the others, has the largest numbers.
        row = int(np.bincount([np.nan_to_num(np.abs(x)).argmax() for x in values.T]).argmax())
        others = _BlockSums.of(values[:row]).joined(_BlockSums.of(values[row + 1 :]))
        found = [row] if others.is_summed_by(values[row], row in labelled) else []
    return found


def _subtotals(values: Array) -> set[int]:
    """Finds rows that cut the whole table into parts, each row being the sum of its part."""
    found: list[int] = []
    start = 0
    while len(found) < _MAX_LABELLED and (row := _next_sum(values, start)) is not None:
        found.append(row)
        start = row + 1
    # A grand total and notes may follow. Small numbers add up by chance, but then none stands out.
    if len(found) < 2 or len(found) > len(values) / 3 or start < len(values) - 3:
        return set()
    parts = [_BlockSums.of(values[a + 1 : b]).largest for a, b in itertools.pairwise([-1, *found])]
    stands_out = _BlockSums.of(values[found]).largest > 1.5 * np.max(parts, 0)
    return set(found) if stands_out.any() else set()


def _next_sum(values: Array, start: int) -> int | None:
    """Finds the first row in which most numbers are the sums of the rows from `start` up to it."""
    total, step = np.zeros(values.shape[1]), 64
    while start < len(values):
        part = np.nan_to_num(values[start : start + step])
        before = total + part.cumsum(0) - part
        is_sum = (part != 0) & (np.abs(part - before) <= 1e-6 * np.abs(part))
        if (agrees := 2 * is_sum.sum(1) > (part != 0).sum(1)).any():
            return start + int(agrees.argmax())
        total, start = before[-1] + part[-1], start + step
        step = min(2 * step, CHUNK_CELLS // MAX_EXAMINED_COLUMNS)
    return None
