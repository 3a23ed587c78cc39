"""`numflow predict`."""

from __future__ import annotations

import contextlib
import csv
import io
import re
import secrets
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

import numflow as nf
from numflow._memory import Array
from numflow.cli import run_folder
from numflow.cli.tables import cells
from numflow.cli.tables.files import open_table
from numflow.cli.tables.preprocessing import Preprocessing, Target
from numflow.cli.tables.table import CHUNK_CELLS, Chunk, Column, Table, count, quoted
from numflow.runtime.checkpoint_file import explaining

_MOST_ROWS = 4096  # In one run of the model, whose layers may be far wider than the file.


def predict(options: Namespace) -> None:
    path = run_folder.model_in(options.dir)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(nf.load(path, device=options.device, threads=options.threads))
        preprocessing = Preprocessing.from_json(model.preprocessing, path)
        if options.date_format:
            spelling = replace(preprocessing.spelling, date_format=options.date_format)
            preprocessing = replace(preprocessing, spelling=spelling)
        names = [x.name for x in preprocessing.numbers] + [x.name for x in preprocessing.categories]
        opened = open_table(options.data, names + options.keep, options.encoding, options.decimal)
        table = stack.enter_context(opened)
        reader = _Reader(
            table, preprocessing, table.find_each(names) | table.find_each(options.keep)
        )
        out = stack.enter_context(_output(options.out, [options.data, path]))
        writer, target = csv.writer(out, lineterminator="\n"), preprocessing.target
        header = [*options.keep, "prediction", *(f"probability_{x}" for x in target.classes)]
        step, next_row, empty = min(CHUNK_CELLS // len(header), _MOST_ROWS), table.first_row, 0
        for chunk in table.chunks:
            inputs = reader.inputs(chunk)
            kept = [reader.texts(chunk, name) for name in options.keep]
            if next_row == table.first_row:  # Not sooner: a file that is refused gives no output.
                writer.writerow(map(_as_text, header))
            rows, is_empty = chunk.rows.tolist(), set(chunk.empty)
            for start in range(0, len(rows), step):
                outputs = model(**{name: x[start : start + step] for name, x in inputs.items()})
                for i, answer in enumerate(_answers(outputs, target), start):
                    out.write("\n" * (blank := rows[i] - next_row))
                    row = [column[i] for column in kept] + answer
                    writer.writerow([""] * len(row) if i in is_empty else row)
                    next_row, empty = rows[i] + 1, empty + blank + (i in is_empty)
        if next_row == table.first_row:
            raise nf.errors.InvalidArgumentError(f"{table.path} has no rows of data; add some.")
    notes = table.notes + reader.notes()
    if empty:
        notes.append(f"Left {count(empty, 'row')} empty, as in {table.path}.")
    for note in notes:
        print(note, file=sys.stderr)


class _Reader:
    """Turns chunks into the model's inputs, and counts the categories that it has not learnt."""

    def __init__(self, table: Table, preprocessing: Preprocessing, places: dict[str, int]) -> None:
        self._table, self._preprocessing, self._places = table, preprocessing, places
        self._unknown: Counter[str] = Counter()
        self._first_unknown: dict[str, str] = {}

    def inputs(self, chunk: Chunk) -> dict[str, Array]:
        spelling, numbers, categories = self._preprocessing.spelling, [], []
        for x in self._preprocessing.numbers:
            numbers.append(x.read(self._column(chunk, x.name), spelling).astype(float))
        for y in self._preprocessing.categories:
            categories.append(ids := y.read(column := self._column(chunk, y.name), spelling))
            if len(unknown := np.setdiff1d(np.flatnonzero(ids == 0), chunk.empty)):
                self._unknown[y.name] += len(unknown)
                text = quoted(str(column.cells[int(unknown[0])]))
                self._first_unknown.setdefault(y.name, f"{text} in row {chunk.rows[unknown[0]]}")
        groups = {"numbers": numbers, "categories": categories}
        return {name: np.column_stack(group) for name, group in groups.items() if group}

    def texts(self, chunk: Chunk, name: str) -> list[str]:
        texts, codes = cells.texts(self._column(chunk, name))
        return [_as_text(texts[code]) for code in codes.tolist()]

    def notes(self) -> list[str]:
        return [
            f"Predicted {count(n, 'row')} without {quoted(name)}, whose value there was new or "
            f"rare in training, first {self._first_unknown[name]}."
            for name, n in self._unknown.items()
        ]

    def _column(self, chunk: Chunk, name: str) -> Column:
        return Column(self._table, name, chunk.columns[self._places[name]], chunk.rows)


def _answers(outputs: dict[str, Array], target: Target) -> list[list[str]]:
    if not target.classes:
        # The network's seven digits are of the distance from the mean, which may be large.
        digits = 7 + int(np.log10(1 + abs(target.mean) / target.scale))
        return [[f"{value:.{digits}g}"] for value in outputs["value"].tolist()]
    labels, chances = [_as_text(x) for x in target.classes], outputs["probabilities"]
    pairs = zip(chances.argmax(1).tolist(), chances.tolist(), strict=True)
    return [[labels[best], *(f"{chance:.6g}" for chance in row)] for best, row in pairs]


def _as_text(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running it as a formula."""
    text = re.sub(r"\r\n?", "\n", text)  # Python's writer would leave a lone CR unquoted.
    is_harmless = re.fullmatch(r"[+-]+|[+-]\d*[.,]?\d+([eE][+-]?\d+)?", text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not is_harmless
    return f"'{text}" if is_formula else text


@contextlib.contextmanager
def _output(path: Path | None, inputs: list[Path]) -> Iterator[IO[str]]:
    """UTF-8, whatever the locale. A file is replaced only once the new one is whole."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield sys.stdout
        sys.stdout.flush()
        return
    with explaining(f"write {path}"):
        if path.exists() and any(map(path.samefile, inputs)):
            raise nf.errors.InvalidArgumentError(f"{path} is an input; give --out another file.")
        is_device = path.exists() and not path.is_file()
        draft = path if is_device else path.resolve().with_name(f".{secrets.token_hex(4)}.part")
        try:
            with draft.open("w", encoding="utf-8", newline="") as file:
                yield file
            if not is_device:
                draft.replace(path.resolve())
        finally:
            if not is_device:
                draft.unlink(missing_ok=True)
