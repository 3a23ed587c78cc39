"""Detecting drift: new cells unlike the training rows, as after a change of unit or of codes.

A number is "far" if it lies beyond its column's reach, a distance from the mean in standard
deviations. It is "off" if its magnitude differs greatly from the column's median magnitude.
"""

from __future__ import annotations

import numpy as np

from numflow._memory import Array
from numflow.tabular.columns import cells
from numflow.tabular.columns.preprocessing import Categories, Numbers, Preprocessing, Usual
from numflow.tabular.formats.table import CHUNK_CELLS, Column, count, quoted, words

# A column's reach is how many standard deviations its training values lie within. This is the least
# that a column is given.
_MIN_REACH = 5
_UNKNOWN_REACH = 10  # The reach that is assumed for a model that stores none.
_FACTOR = 20  # A number this many times larger or smaller than usual suggests another unit.
_ENOUGH_ROWS = 20  # In a shorter file, a column may well be empty by chance.


def usual_numbers(values: Array, standard: Array, rows: Array, entries: int) -> Usual:
    """Summarises the training `rows` of `values`, whose standardised form is `standard`.

    `entries` is 1 if all of a row's values share one scale, and otherwise their number.
    """
    highest, lowest = (f.reduce(standard.reshape(-1, entries), 0) for f in (np.fmax, np.fmin))
    reach = np.ceil(np.fmax(np.fmax(highest, -lowest), _MIN_REACH - 1)) + 1
    sizes = np.abs(values[rows[: CHUNK_CELLS // values.shape[1]]], dtype=float).reshape(-1, entries)
    sizes = np.sort(np.where(sizes > 0, sizes, np.nan), 0)
    known = (sizes > 0).sum(0)
    median = np.nan_to_num(sizes[known // 2, np.arange(entries)])
    has_one_size = (known >= _ENOUGH_ROWS) & (_are_off(sizes, median).sum(0) < known / 5)
    filled = 1 - np.isnan(np.fmax.reduce(standard, 1)).mean()
    return Usual(float(filled), reach.tolist(), [float(f"{x:.2g}") for x in median * has_one_size])


def _are_off(sizes: Array, usual: Array) -> Array:
    is_off = (sizes > usual * _FACTOR) | (sizes < usual / _FACTOR)
    return np.asarray(is_off & (sizes > 0) & (usual > 0))


class _RowCount:
    """A count of the rows that have some fault, with a description of the first."""

    def __init__(self) -> None:
        self.rows, self.first = 0, ""

    def add(self, column: Column, chosen: Array | np.bool_) -> None:
        if not self.rows and chosen.any():
            cell, row = column.cells[int(chosen.argmax())], column.rows[chosen.argmax()]
            is_array = isinstance(cell, np.ndarray)
            self.first = f"first{'' if is_array else f' {quoted(str(cell))}'} in row {row}"
        self.rows += int(chosen.sum())


class DriftCheck:
    """Counts one column's missing, unknown, far and off cells as a file is read."""

    def __init__(self, encoding: Numbers | Categories, preprocessing: Preprocessing) -> None:
        self._encoding, self._preprocessing = encoding, preprocessing
        has_gaps = encoding.gaps if isinstance(encoding, Numbers) else "" in encoding.ids
        assumed = Usual(0.0 if has_gaps else 1.0, [_UNKNOWN_REACH], [0.0])
        self._usual = preprocessing.usual.get(encoding.name, assumed)
        self._rows = 0
        self._missing, self._unknown, self._far, self._off = (_RowCount() for _ in range(4))
        # For each entry of an array, the numbers of known, far, nonzero and off cells.
        self._cells: Array = np.zeros((4, 1), int)

    def add(self, column: Column, values: Array, is_row: Array) -> None:
        """Counts a chunk of `column`, encoded as `values`. `is_row` is false for empty rows."""
        self._rows += int(is_row.sum())
        if isinstance(encoding := self._encoding, Categories):
            self._unknown.add(column, is_row & (values == 0))
            lacks = (values == 0) | (values == encoding.ids.get("", 0))
            if self._preprocessing.version == 1:  # Version 1 stores no rate of rare categories.
                texts, codes = cells.texts(column)
                lacks &= np.array([not self._preprocessing.spelling.key(x) for x in texts])[codes]
            self._missing.add(column, is_row & lacks)
            return
        is_known, sizes = ~np.isnan(values), np.abs(values)
        is_far = np.abs(values - encoding.mean) > np.multiply(self._usual.reach, encoding.scale)
        is_off = _are_off(sizes, np.array(self._usual.size))
        self._missing.add(column, is_row & ~is_known.any(1))
        self._far.add(column, is_far.any(1))
        self._off.add(column, is_off.any(1))
        masks = is_known, is_far, sizes > 0, is_off
        self._cells = self._cells + [x.reshape(-1, len(encoding.mean)).sum(0) for x in masks]

    def complaint(self) -> str | None:
        """Says what is wrong with most rows and what to check, or returns `None` if nothing is."""
        name = quoted(self._encoding.name)
        if self._is_mostly_missing():
            what = "empty or unknown to the model" if self._unknown.rows else "empty"
            return (
                f"{name} is {what} in {self._missing.rows:,} of {count(self._rows, 'row')}, "
                f"{self._missing.first}, unlike in training; check that column"
            )
        odd = self._dominant_outliers()
        if odd is None or not isinstance(encoding := self._encoding, Numbers):
            return None
        if encoding.is_date or words(encoding.name).endswith("year"):  # Later dates are normal.
            return None
        mean = f" (whose mean was {encoding.mean[0]:.4g})" if len(encoding.mean) == 1 else ""
        return (
            f"{name} is far from its values in training{mean} in {odd.rows:,} of "
            f"{count(self._rows, 'row')}, {odd.first}; check its unit"
        )

    def notes(self) -> list[str]:
        """Describes the rows that were predicted in spite of a missing or unusual value."""
        name, notes = quoted(self._encoding.name), []
        if self._unknown.rows:
            notes.append(
                f"Predicted {count(self._unknown.rows, 'row')} without {name}, whose value there "
                f"was new or rare in training, {self._unknown.first}."
            )
        elif self._missing.rows and (self._usual.filled == 1 or self._is_mostly_missing()):
            notes.append(
                f"Predicted {count(self._missing.rows, 'row')} without {name}, which is empty "
                f"there, {self._missing.first}."
            )
        if (odd := self._dominant_outliers() or self._far).rows:
            notes.append(
                f"Predicted {count(odd.rows, 'row')} whose {name} is far from its values in "
                f"training, {odd.first}."
            )
        return notes

    def _is_mostly_missing(self) -> bool:
        expected = self._rows * self._usual.filled
        return (
            self._rows >= _ENOUGH_ROWS
            and expected >= 10
            and self._rows - self._missing.rows < expected / 2
        )

    def _dominant_outliers(self) -> _RowCount | None:
        """Returns the count of far or of off rows, if most of some entry's cells are so."""
        known, far, nonzero, off = self._cells
        if ((far > known / 2) & (far >= 3)).any():
            return self._far
        # A column has some small numbers of its own, so in a short file every cell must be off.
        if ((off > nonzero / 2) & (off >= np.clip(nonzero, 5, 11))).any():
            return self._off
        return None
