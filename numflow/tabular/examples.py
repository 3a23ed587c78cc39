"""Reading a file into examples: the encoded training and held-out arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from numflow._memory import Array
from numflow.errors import InvalidArgumentError, NotFoundError
from numflow.tabular.columns import features, groups, totals
from numflow.tabular.columns import target as targets
from numflow.tabular.columns.cells import Spelling
from numflow.tabular.columns.preprocessing import Categories, Numbers, Preprocessing, Target
from numflow.tabular.formats import arrays, splits
from numflow.tabular.formats.opening import open_table
from numflow.tabular.formats.table import (
    VERSION,
    Column,
    Table,
    count,
    fold,
    listing,
    quoted,
    spellings,
)
from numflow.tabular.formats.whole_columns import by_column
from numflow.tabular.settings import ReadingSettings

ColumnAt = Callable[[int], Column]

_FLAGS = {"number": "--numeric", "text": "--categorical", "ignored": "--ignore"}
_TASKS = {"number": "regression", "text": "classification"}


@dataclass(frozen=True)
class Examples:
    """A table that has been split and encoded for training.

    Attributes:
        training, held_out: Arrays by name: "target", and "numbers" (standardised), "categories"
            or both.
        notes: Lines for the user on how the file was read and how each column is used.
    """

    preprocessing: Preprocessing
    training: dict[str, Array]
    held_out: dict[str, Array]
    notes: Sequence[str] = ()

    @property
    def training_rows(self) -> int:
        return len(self.training["target"])

    def fingerprint(self) -> str:
        """Hashes the preprocessing and the arrays, to tell whether a run had the same data."""
        digest = hashlib.sha256(json.dumps(self.preprocessing.to_json()).encode())
        for array in *self.training.values(), *self.held_out.values():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def read_examples(path: Path, settings: ReadingSettings, version: int = VERSION) -> Examples:
    """Reads, splits and encodes a table, by the rules of that `version` of the run format."""
    target_name, task, group = settings.target, settings.task, settings.group
    spelling = _spelling(settings, version)
    choices = {"number": settings.numeric, "text": settings.categorical, "ignored": settings.ignore}
    kinds = [(name, kind) for kind, names in choices.items() for name in names]
    with contextlib.ExitStack() as stack:
        wanted = [target_name or "", group or "", *(name for name, _ in kinds)]
        own_part = splits.parsed(target_name)[1] if target_name else "train"
        parts = [own_part, "train"] if version > 1 else []
        table = stack.enter_context(
            open_table(path, wanted, settings.encoding, settings.decimal, parts, version)
        )
        is_idx = table.names == [arrays.IDX_NAME]
        place = None if is_idx else _target_place(table, target_name)
        chosen = _chosen(table, kinds)
        if version > 1 and place in chosen:
            task = _task_for(table.names[place], chosen[place], task)
        # Columns are sorted by name, so that the order of the file's columns changes nothing.
        named = table.find_each([name for name in table.names if name]).values()
        places = sorted(set(named) - {place}, key=lambda i: spellings(table.names[i])[::-1])
        used = [i for i in places if chosen.get(i) != "ignored"]
        column_at = stack.enter_context(by_column(table))
        if version > 1 and place is not None:
            column_at = _without_totals(table, column_at, place, spelling)
        labels = _idx_labels(path, target_name) if place is None else column_at(place)
        if is_idx:
            _require_a_label_for_each(column_at(0), labels)
            if task is None and "int" in str(getattr(labels.cells, "type", "")):
                task = "classification"
        others = functools.partial(map, column_at, used)
        target, values = targets.read(labels, spelling, task, others, table.notes)
        identifiers: dict[int, bool] = {}  # Columns that group the rows; True if left out.
        if version > 1:
            free = _readable(column_at, [i for i in places if chosen.get(i) in (None, "ignored")])
            identifiers = groups.find_identifiers(
                free, values, len(target.classes), spelling, len(used) > 1
            )
        if group is not None:
            if table.find(group) == place:
                raise InvalidArgumentError(f"{quoted(group)} is the target; give --group another.")
            identifiers[table.find(group)] = True
        if identifiers:
            by = column_at(next(iter(identifiers)) if group is None else table.find(group))
            training, held_out = _split_by(by, group is None, target, values, spelling, settings)
        else:
            training, held_out = targets.split(target, values, settings.validation, settings.seed)
        if not target.classes:
            mean, scale = values[training].mean(), values[training].std() or 1
            target = dataclasses.replace(target, mean=float(mean), scale=float(scale))
        order = np.concatenate([training, held_out])
        uses, first_id = {}, 1
        for i in places:
            if i not in used:
                uses[i] = features.ColumnUse("left out: --ignore")
            elif identifiers.get(i) and i not in chosen:
                uses[i] = features.ColumnUse("left out: identifier of a group")
            else:
                column, kind = column_at(i), chosen.get(i)
                uses[i] = features.use(column, spelling, kind, order, len(training), first_id)
                if isinstance(learnt := uses[i].encoding, Categories):
                    first_id += len(learnt.ids)
        lines = _describe(table, uses, column_at)
    numbers = [use for use in uses.values() if isinstance(use.encoding, Numbers)]
    categories = [use for use in uses.values() if isinstance(use.encoding, Categories)]
    if not numbers and not categories:
        raise InvalidArgumentError(
            f"{path} has no column to learn from; add one, or name one in --numeric or "
            f"--categorical. {' '.join(' '.join(lines + table.notes).split())}"
        )
    joined = {
        name: np.concatenate([use.values for use in group], 1)
        for name, group in {"numbers": numbers, "categories": categories}.items()
        if group
    }
    answers = (values[order] - target.mean) / target.scale
    joined["target"] = answers.astype(np.int32 if target.classes else np.float32)
    encodings = [use.encoding for use in uses.values()]
    preprocessing = Preprocessing(
        spelling,
        [x for x in encodings if isinstance(x, Numbers)],
        [x for x in encodings if isinstance(x, Categories)],
        target,
        {use.encoding.name: use.usual for use in uses.values() if use.encoding},
        version,
    )
    return Examples(
        preprocessing,
        {name: array[: len(training)] for name, array in joined.items()},
        {name: array[len(training) :] for name, array in joined.items()},
        [f"Read {count(len(values), 'row')} of {path}.", *table.notes, *lines],
    )


def _spelling(settings: ReadingSettings, version: int) -> Spelling:
    """Combines the settings' words for a missing value with the usual ones."""
    given = tuple(map(fold, settings.missing))
    replaces = "" in given or (version == 1 and given)
    missing = given if replaces else tuple(dict.fromkeys(Spelling.missing + given))
    return Spelling(missing, settings.date_format, settings.match_case, given)


def _target_place(table: Table, name: str | None) -> int:
    """Finds the target column. A file with x_train and y_train needs no `name`."""
    keras = {splits.parsed(other): other for other in table.names}
    if name is None and ("x", "train") in keras:
        name = keras.get(("y", "train"))
    if name is None:
        raise InvalidArgumentError(
            f"Name the column to predict with --target; {table.path} has {listing(table.names)}."
        )
    return table.find(name)


def _chosen(table: Table, kinds: Sequence[tuple[str, str]]) -> dict[int, str]:
    """Maps column positions to the kind that the user chose: "number", "text" or "ignored"."""
    chosen: dict[int, str] = {}
    for name, kind in kinds:
        other = chosen.get(place := table.find(name), kind)
        if other != kind and table.version > 1:
            raise InvalidArgumentError(
                f"{quoted(name)} is in both {_FLAGS[other]} and {_FLAGS[kind]}; keep one."
            )
        chosen[place] = kind
    return chosen


def _task_for(name: str, kind: str, task: str | None) -> str:
    """Returns the task implied by the `kind` that the user chose for the target column."""
    if kind not in _TASKS or task not in (None, _TASKS[kind]):
        other = f"--target of --task {task}" if kind in _TASKS else "--target"
        raise InvalidArgumentError(
            f"{quoted(name)} is both the {other} and in {_FLAGS[kind]}; leave out {_FLAGS[kind]}."
        )
    return _TASKS[kind]


def _readable(column_at: ColumnAt, places: Iterable[int]) -> Iterator[tuple[int, Column]]:
    """Yields the columns at `places`, skipping any too large to read: it may be in --ignore."""
    for place in places:
        with contextlib.suppress(InvalidArgumentError):
            yield place, column_at(place)


def _without_totals(table: Table, column_at: ColumnAt, target: int, spelling: Spelling) -> ColumnAt:
    """Wraps `column_at` so that its columns lack the rows of totals and the closing notes."""
    places = dict.fromkeys([target, *range(min(len(table.names), totals.MAX_EXAMINED_COLUMNS))])
    columns = (column for _, column in _readable(column_at, places))
    if not (unwanted := totals.find(columns, spelling, table.notes)):
        return column_at
    kept = np.delete(np.arange(len(column_at(target).rows)), unwanted)
    return lambda place: column_at(place).take(kept)


def _split_by(
    column: Column,
    is_inferred: bool,
    target: Target,
    values: Array,
    spelling: Spelling,
    settings: ReadingSettings,
) -> tuple[Array, Array]:
    """Splits the rows by whole groups of `column`, and adds a note that says so."""
    numbers, name = groups.numbered(column, spelling), quoted(column.name)
    training, held_out = groups.split(
        column.name, numbers, values, len(target.classes), settings.validation, settings.seed
    )
    held, others = (len(np.unique(numbers[rows])) for rows in (held_out, training))
    note = f"Held out whole groups of {name}, {held:,} of {held + others:,}"
    if is_inferred:
        note += (
            ", since it decides the target. To predict only for the same ones, pass "
            f"--categorical {name}"
        )
    column.table.notes.append(f"{note}.")
    return training, held_out


def _idx_labels(images: Path, given: str | None) -> Column:
    """Reads the labels of an IDX file of images, from the `given` file or the one beside it."""
    path = arrays.labels_beside(images) if given is None else Path(given)
    if path == images or not path.exists():
        raise NotFoundError(
            f"Found no labels for {images}{'' if path == images else f' at {path}'}; give the "
            "images as DATA, and the IDX file of their labels as --target."
        )
    with open_table(path, []) as table, by_column(table) as column_at:
        if table.names != [arrays.IDX_NAME]:
            raise InvalidArgumentError(f"{path} is not an IDX file of labels.")
        return column_at(0)._replace(name="label")


def _require_a_label_for_each(column: Column, labels: Column) -> None:
    if len(column.rows) != len(labels.rows):
        raise InvalidArgumentError(
            f"{column.table.path} has {count(len(column.rows), 'row')}, and {labels.table.path} "
            f"has {len(labels.rows):,}; give the labels that belong to it as --target."
        )


def _describe(table: Table, uses: dict[int, features.ColumnUse], column_at: ColumnAt) -> list[str]:
    """Writes a line for each way in which columns are used. Left-out columns come last."""
    names: dict[str, list[str]] = {}
    for place, name in enumerate(table.names):
        if place in uses:
            names.setdefault(uses[place].how, []).append(name)
        elif not name and any(map(str.strip, column_at(place).cells.cast("utf8").to_pylist())):
            names.setdefault("left out: no name", []).append(f"column {place + 1}")
    in_order = sorted(names, key=lambda how: how.startswith("left out"))
    return [f"  {listing(names[how], 30)}: {how}" for how in in_order]
