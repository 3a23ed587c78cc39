"""From a file to the arrays that training takes."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from numflow._memory import Array
from numflow.cli.tables import arrays, features
from numflow.cli.tables import target as targets
from numflow.cli.tables.cells import FEW, Spelling
from numflow.cli.tables.files import open_table
from numflow.cli.tables.preprocessing import Categories, Numbers, Preprocessing
from numflow.cli.tables.stored import by_column
from numflow.cli.tables.table import Column, Table, count, fold, listing, spellings
from numflow.errors import InvalidArgumentError, NotFoundError


@dataclass(frozen=True)
class Examples:
    """`training` and `held_out` have `target`, and `numbers` (standardised) or `categories`."""

    preprocessing: Preprocessing
    training: dict[str, Array]
    held_out: dict[str, Array]
    notes: Sequence[str] = ()

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.preprocessing.to_json()).encode())
        for array in *self.training.values(), *self.held_out.values():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def read(
    path: Path,
    target_name: str | None,
    *,
    task: str | None,
    kinds: dict[str, str],
    spelling: Spelling,
    encoding: str,
    decimal: str | None,
    share: float,
    seed: int,
) -> Examples:
    """`kinds` has "number", "text" or "ignored" for the columns that the user chose it for."""
    with contextlib.ExitStack() as stack:
        wanted = [target_name or "", *kinds]
        table = stack.enter_context(open_table(path, wanted, encoding, decimal))
        is_idx = table.names == [arrays.IDX_NAME]
        if not is_idx and target_name is None:
            raise InvalidArgumentError(
                f"Name the column to predict with --target; {path} has {listing(table.names)}."
            )
        place = None if is_idx else table.find(target_name or "")
        chosen = {table.find(name): kind for name, kind in kinds.items()}
        places = table.find_each([name for name in table.names if name]).values()
        column_at = stack.enter_context(by_column(table))
        labels = _idx_labels(path, target_name) if place is None else column_at(place)
        if is_idx and task is None and "int" in str(getattr(labels.cells, "type", "")):
            task = "classification"
        _refuse_totals(labels)
        target, values = targets.read(labels, spelling, task, table.notes)
        training, held_out = targets.split(target, values, share, seed)
        if not target.classes:
            mean, scale = values[training].mean(), values[training].std() or 1
            target = dataclasses.replace(target, mean=float(mean), scale=float(scale))
        order = np.concatenate([training, held_out])
        uses, first_id = {}, 1
        # By name, so that the order of the file's columns changes nothing.
        for i in sorted(set(places) - {place}, key=lambda i: spellings(table.names[i])[::-1]):
            if chosen.get(i) == "ignored":
                uses[i] = features.Use("left out: --ignore")
                continue
            column = _checked(column_at(i), labels)
            uses[i] = features.use(column, spelling, chosen.get(i), order, len(training), first_id)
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
    )
    return Examples(
        preprocessing,
        {name: array[: len(training)] for name, array in joined.items()},
        {name: array[len(training) :] for name, array in joined.items()},
        [f"Read {count(len(values), 'row')} of {path}.", *table.notes, *lines],
    )


def _idx_labels(images: Path, given: str | None) -> Column:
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


def _checked(column: Column, labels: Column) -> Column:
    if len(column.rows) != len(labels.rows):
        raise InvalidArgumentError(
            f"{column.table.path} has {count(len(column.rows), 'row')}, and {labels.table.path} "
            f"has {len(labels.rows):,}; give the labels that belong to it as --target."
        )
    _refuse_totals(column)
    return column


def _refuse_totals(column: Column) -> None:
    """A spreadsheet's last row may hold sums, which would pass for one enormous example."""
    if isinstance(column.cells, np.ndarray) or len(column.cells) < FEW:
        return
    last = str(column.cells[-1].as_py())
    is_total = re.fullmatch(r"(grand )?(totals?|sum|average|mean):?", fold(last))
    if is_total and column.cells.index(last).as_py() == len(column.cells) - 1:
        raise column.fault(-1, last, "marks a row of totals; delete that row")


def _describe(
    table: Table, uses: dict[int, features.Use], column_at: Callable[[int], Column]
) -> list[str]:
    """A line for each way in which columns are used, with those that are left out last."""
    groups: dict[str, list[str]] = {}
    for place, name in enumerate(table.names):
        if place in uses:
            groups.setdefault(uses[place].how, []).append(name)
        elif not name and any(map(str.strip, column_at(place).cells.cast("utf8").to_pylist())):
            groups.setdefault("left out: no name", []).append(f"column {place + 1}")
    in_order = sorted(groups, key=lambda how: how.startswith("left out"))
    return [f"  {listing(groups[how], 30)}: {how}" for how in in_order]
