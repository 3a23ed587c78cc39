"""`numflow predict`."""

from __future__ import annotations

import contextlib
import sys
from argparse import Namespace
from dataclasses import replace

import numpy as np

import numflow as nf
from numflow._memory import Array
from numflow.cli import outputs, prediction_files
from numflow.tabular import cells, drift, run_folder
from numflow.tabular.formats import splits
from numflow.tabular.formats.files import open_table
from numflow.tabular.formats.table import CHUNK_CELLS, Cells, Chunk, Column, Table, count, fold
from numflow.tabular.preprocessing import Categories, Numbers, Preprocessing

_MOST_ROWS = 4096  # In one run of the model, whose layers may be far wider than the file.


def predict(options: Namespace) -> None:
    if options.data.is_dir() and options.dir.is_file():
        raise nf.errors.InvalidArgumentError(f"Give the run's folder first, then {options.dir}.")
    path = run_folder.model_in(options.dir)
    if options.out:
        read = {options.data: "the data", path: "the model"}
        outputs.check(options.out, "--out", prediction_files.ENDINGS, read)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(nf.load(path, device=options.device, threads=options.threads))
        preprocessing = _with_flags(Preprocessing.from_json(model.preprocessing, path), options)
        names = [x.name for x in preprocessing.numbers] + [x.name for x in preprocessing.categories]
        version, target = preprocessing.version, preprocessing.target
        how = options.encoding, options.decimal, _parts(options, names, version), version
        table = stack.enter_context(open_table(options.data, names + options.keep, *how))
        places = table.find_each(names) | table.find_each(options.keep)
        reader = _Reader(table, preprocessing, places)
        writer = stack.enter_context(prediction_files.writing(options.out, options.keep, target))
        step = min(CHUNK_CELLS // (len(options.keep) + len(target.classes) + 1), _MOST_ROWS)
        last_row, empty = table.first_row - 1, 0
        for chunk in table.chunks:
            is_empty = np.isin(np.arange(len(chunk.rows)), chunk.empty)
            gaps = np.diff(chunk.rows, prepend=last_row) - 1
            inputs = reader.inputs(chunk, ~is_empty)
            kept = [reader.kept(chunk, name) for name in options.keep]
            for part in (slice(start, start + step) for start in range(0, len(gaps), step)):
                answers = model(**{name: x[part] for name, x in inputs.items()})
                writer.add(
                    prediction_files.Batch(
                        [x[part] for x in kept], answers, gaps[part], is_empty[part]
                    )
                )
            last_row, empty = chunk.rows[-1], empty + int(gaps.sum() + is_empty.sum())
        if last_row < table.first_row:
            raise nf.errors.InvalidArgumentError(f"{table.path} has no rows of data; add some.")
        for watch in () if options.allow_drift else reader.watches:
            if complaint := watch.complaint():
                raise nf.errors.InvalidArgumentError(
                    f"In {table.path}, {complaint}, or pass --allow-drift to predict all the same."
                )
    notes = table.notes + [note for watch in reader.watches for note in watch.notes()]
    if empty:
        notes.append(f"Left {count(empty, 'row')} empty, as in {table.path}.")
    for note in notes:
        print(note, file=sys.stderr)


def _with_flags(preprocessing: Preprocessing, options: Namespace) -> Preprocessing:
    stored, given = preprocessing.spelling, tuple(map(fold, options.missing))
    date_format = options.date_format or stored.date_format
    spelling = replace(stored, missing=stored.missing + given, given=given, date_format=date_format)
    return replace(preprocessing, spelling=spelling)


def _parts(options: Namespace, names: list[str], version: int) -> list[str]:
    """The parts of an NPZ file, such as x_test and x_train, in the order of preference."""
    if options.part:
        return [options.part]
    kept = [part for name in options.keep if (part := splits.parsed(name)[1])]
    own = [splits.parsed(name)[1] for name in names]
    first = [part for part in own if part != "train" or version == 1]
    return list(dict.fromkeys([*kept, *first, "test", "", "train", "val"]))


class _Reader:
    """Turns chunks into the model's inputs. `watches` count what is odd in each column."""

    def __init__(self, table: Table, preprocessing: Preprocessing, places: dict[str, int]) -> None:
        self._table, self._spelling, self._places = table, preprocessing.spelling, places
        self._encodings: list[Numbers | Categories] = [
            *preprocessing.numbers,
            *preprocessing.categories,
        ]
        self.watches = [drift.Watch(x, preprocessing) for x in self._encodings]

    def inputs(self, chunk: Chunk, is_row: Array) -> dict[str, Array]:
        inputs: dict[str, list[Array]] = {}
        for encoding, watch in zip(self._encodings, self.watches, strict=True):
            values = encoding.read(column := self._column(chunk, encoding.name), self._spelling)
            if is_number := isinstance(encoding, Numbers):
                values = values.astype(float)
            watch.add(column, values, is_row)
            inputs.setdefault("numbers" if is_number else "categories", []).append(values)
        return {name: np.column_stack(columns) for name, columns in inputs.items()}

    def kept(self, chunk: Chunk, name: str) -> Cells:
        return cells.single(self._column(chunk, name))

    def _column(self, chunk: Chunk, name: str) -> Column:
        return Column(self._table, name, chunk.columns[self._places[name]], chunk.rows)
