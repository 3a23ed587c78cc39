"""Reading the column to predict, and making a stratified split of the rows."""

from __future__ import annotations

from collections import Counter

import numpy as np

from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.tabular.columns import cells, labels, quantity
from numflow.tabular.columns.cells import Spelling
from numflow.tabular.columns.preprocessing import Target
from numflow.tabular.columns.quantity import MAX_CLASSES
from numflow.tabular.formats.table import Column, count, fold, listing, quoted


def read(
    column: Column, spelling: Spelling, task: str | None, others: quantity.Others, notes: list[str]
) -> tuple[Target, Array]:
    """Returns the target's encoding, and each row's value or class number (NaN if it is missing).

    The columns that `others` gives help to settle the task if `task` is `None`.
    """
    name = quoted(column.name)
    if (kind := cells.kind_of(column, spelling)) == "array":
        raise InvalidArgumentError(
            f"The target {name} has several values in a row; give one label or number for each."
        )
    values = None
    if task == "regression" or (task is None and kind == "number"):
        values = cells.numbers(column, spelling, "" if task else ", or pass --task classification")
    if values is None or (
        task is None
        and quantity.are_labels(column.name, values, others, spelling, column.table.version)
    ):
        classes, values = _labels(column, spelling, values, notes)
        target = Target(column.name, classes)
    else:
        target = Target(column.name, [])
    known = values[~np.isnan(values)]
    if not len(known):
        raise InvalidArgumentError(f"The target {name} is missing in every row; name another.")
    if known.min() == known.max():
        only = f"class, {quoted(target.classes[0])}" if target.classes else f"value, {known[0]:g}"
        raise InvalidArgumentError(
            f"The target {name} has only one {only}; add rows with another, or name another target."
        )
    if len(unknown := np.flatnonzero(np.isnan(values))):
        first = str(column.cells[unknown[0]].as_py() or "").strip()
        may_be_label = first and kind == "text" and fold(first) not in spelling.given
        advice = " If that is a label, pass --missing ''." if may_be_label else ""
        notes.append(
            f"Left out {count(len(unknown), 'row')} whose {name} is missing, first row "
            f"{column.rows[unknown[0]]} ({quoted(first)}).{advice}"
        )
    return target, values


def _labels(
    column: Column, spelling: Spelling, values: Array | None, notes: list[str]
) -> tuple[list[str], Array]:
    """Returns the classes, each named by its commonest spelling, and each row's class number.

    If the labels have been parsed as the numbers `values`, equal numbers are one class.
    """
    texts, codes = cells.texts(column)
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    plain, is_current = [spelling.key(text) for text in texts], column.table.version > 1
    literal = labels.literal(zip(texts, plain, strict=True), spelling) if is_current else {}
    keys: list[str | float] = [literal.get(*pair) for pair in zip(texts, plain, strict=True)]
    if values is not None:
        # As floats, different long numbers would become one label.
        is_long = is_current and (np.abs(values) >= cells.LONG).any()
        pairs = zip(plain, values[firsts].tolist(), strict=True)
        keys = ["" if np.isnan(value) else key if is_long else value for key, value in pairs]
    spelled: dict[str | float, Counter[str]] = {}
    for key, text, n in zip(keys, texts, counts.tolist(), strict=True):
        if key != "":
            spelled.setdefault(key, Counter())[text.strip()] += n
        if len(spelled) > MAX_CLASSES:
            raise InvalidArgumentError(
                f"The target {quoted(column.name)} has over {MAX_CLASSES:,} classes, which is the "
                "limit; name another, or pass --task regression if it holds amounts."
            )
    in_order = sorted(spelled, key=lambda key: (len(str(key)) * str(key).isdecimal(), key))
    names = {key: spelled[key].most_common(1)[0][0] for key in in_order}
    for key in [key for key in names if len(spelled[key]) > 1][:5]:
        notes.append(f"Took {listing([*spelled[key]])} as one class, {quoted(names[key])}.")
    if cased := sorted({key for text, key in literal.items() if spelling.key(text)}, key=fold):
        notes.append(f"Kept apart the labels that differ in case: {listing(cased)}.")
    for word in sorted({key for text, key in literal.items() if not spelling.key(text)}):
        notes.append(f"Took {word!r} as a class; if it means no value, pass --missing {word!r}.")
    if lone := [name for key, name in names.items() if spelled[key].total() == 1]:
        notes.append(f"Check the spelling of classes that have only one row: {listing(lone)}.")
    ids = {key: i for i, key in enumerate(names)}
    return list(names.values()), np.array([ids.get(key, np.nan) for key in keys], float)[codes]


def split(target: Target, values: Array, validation: float, seed: int) -> tuple[Array, Array]:
    """Returns the shuffled training and held-out rows. `validation` of each class is held out."""
    rows = np.random.default_rng(seed % 2**64).permutation(np.flatnonzero(~np.isnan(values)))
    groups = values[rows] if target.classes else np.zeros(len(rows))
    is_held = np.zeros(len(rows), bool)
    for group in range(len(target.classes) or 1):
        members = np.flatnonzero(groups == group)
        is_held[members[: min(max(round(validation * len(members)), 1), len(members) - 1)]] = True
    if not is_held.any():
        raise InvalidArgumentError(
            f"No class of {quoted(target.name)} has two rows, so none can be held out; add rows, "
            "or name another target."
        )
    return rows[~is_held], rows[is_held]
