"""Predicting from a file with a trained model, a chunk of rows at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.saved.model import load
from numflow.tabular.columns import cells
from numflow.tabular.columns.drift import DriftCheck
from numflow.tabular.columns.preprocessing import Numbers, Preprocessing
from numflow.tabular.formats import splits
from numflow.tabular.formats.opening import open_table
from numflow.tabular.formats.table import CHUNK_CELLS, Cells, Chunk, Column, Table, count, fold
from numflow.tabular.settings import PredictionSettings

# The most rows in one run of the model, whose layers may be far wider than the file.
_MAX_ROWS = 4096


class PredictedRows(NamedTuple):
    """The predictions for some consecutive rows of a file.

    Attributes:
        kept: The cells of each column that the settings keep.
        outputs: The model's outputs: "probabilities" for classes, or else "value".
        gaps: For each row, the number of blank lines above it in the file.
        is_empty: For each row, whether the file has only separators there.
    """

    kept: list[Cells]
    outputs: dict[str, Array]
    gaps: Array
    is_empty: Array


@contextlib.contextmanager
def predict(model_path: Path, data: Path, settings: PredictionSettings) -> Iterator[Predictions]:
    """Opens a saved model and the file `data`. Both stay open until the block ends."""
    hardware = settings.hardware
    with load(model_path, device=hardware.device, threads=hardware.threads) as model:
        stored = Preprocessing.from_json(model.preprocessing, model_path)
        preprocessing = _with_spelling(stored, settings)
        names, version = [x.name for x in preprocessing.encodings], preprocessing.version
        wanted, parts = [*names, *settings.keep], _preferred_parts(settings, names, version)
        with open_table(data, wanted, settings.encoding, settings.decimal, parts, version) as table:
            yield Predictions(model, preprocessing, table, settings)


def _with_spelling(preprocessing: Preprocessing, settings: PredictionSettings) -> Preprocessing:
    """Adds the settings' words for a missing value, and their date format, to the model's."""
    stored, given = preprocessing.spelling, tuple(map(fold, settings.missing))
    date_format = settings.date_format or stored.date_format
    spelling = replace(stored, missing=stored.missing + given, given=given, date_format=date_format)
    return replace(preprocessing, spelling=spelling)


def _preferred_parts(settings: PredictionSettings, names: list[str], version: int) -> list[str]:
    """Lists the parts of an NPZ file, such as "test" and "train", in the order of preference."""
    if settings.part:
        return [settings.part]
    kept = [part for name in settings.keep if (part := splits.parsed(name)[1])]
    own = [splits.parsed(name)[1] for name in names]
    first = [part for part in own if part != "train" or version == 1]
    return list(dict.fromkeys([*kept, *first, "test", "", "train", "val"]))


class Predictions:
    """The predictions for an open table. Iterating, which can be done once, computes them.

    Drift is judged on the whole file, so the iteration can raise after its last rows. A caller
    should publish no prediction until the iteration has ended.
    """

    def __init__(
        self,
        model: Callable[..., dict[str, Array]],
        preprocessing: Preprocessing,
        table: Table,
        settings: PredictionSettings,
    ) -> None:
        self.target = preprocessing.target
        self._model, self._table, self._settings = model, table, settings
        self._spelling, self._encodings = preprocessing.spelling, preprocessing.encodings
        names = [encoding.name for encoding in self._encodings]
        self._places = table.find_each(names) | table.find_each(settings.keep)
        self._drift_checks = [DriftCheck(x, preprocessing) for x in self._encodings]
        self._empty_rows = 0

    def __iter__(self) -> Iterator[PredictedRows]:
        table, keep = self._table, self._settings.keep
        step = min(CHUNK_CELLS // (len(keep) + len(self.target.classes) + 1), _MAX_ROWS)
        last_row = table.first_row - 1
        for chunk in table.chunks:
            is_empty = np.isin(np.arange(len(chunk.rows)), chunk.empty)
            gaps = np.diff(chunk.rows, prepend=last_row) - 1
            inputs = self._model_inputs(chunk, ~is_empty)
            kept = [cells.single(self._column(chunk, name)) for name in keep]
            for part in (slice(start, start + step) for start in range(0, len(gaps), step)):
                outputs = self._model(**{name: x[part] for name, x in inputs.items()})
                yield PredictedRows([x[part] for x in kept], outputs, gaps[part], is_empty[part])
            last_row = chunk.rows[-1]
            self._empty_rows += int(gaps.sum() + is_empty.sum())
        if last_row < table.first_row:
            raise InvalidArgumentError(f"{table.path} has no rows of data; add some.")
        for check in () if self._settings.allow_drift else self._drift_checks:
            if complaint := check.complaint():
                raise InvalidArgumentError(
                    f"In {table.path}, {complaint}, or pass --allow-drift to predict all the same."
                )

    def notes(self) -> list[str]:
        """Describes how the file was read, and its unusual rows. Call it after iterating."""
        notes = self._table.notes + [note for x in self._drift_checks for note in x.notes()]
        if self._empty_rows:
            notes.append(f"Left {count(self._empty_rows, 'row')} empty, as in {self._table.path}.")
        return notes

    def _model_inputs(self, chunk: Chunk, is_row: Array) -> dict[str, Array]:
        """Encodes a chunk, and shows each of its columns to that column's drift check."""
        inputs: dict[str, list[Array]] = {}
        for encoding, check in zip(self._encodings, self._drift_checks, strict=True):
            values = encoding.read(column := self._column(chunk, encoding.name), self._spelling)
            if is_number := isinstance(encoding, Numbers):
                values = values.astype(float)
            check.add(column, values, is_row)
            inputs.setdefault("numbers" if is_number else "categories", []).append(values)
        return {name: np.column_stack(columns) for name, columns in inputs.items()}

    def _column(self, chunk: Chunk, name: str) -> Column:
        return Column(self._table, name, chunk.columns[self._places[name]], chunk.rows)
