"""Choosing and fitting the encoding of an input column, from the training rows."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from numflow._memory import Array
from numflow.tabular.columns import cells, drift, labels, personal
from numflow.tabular.columns.cells import Spelling
from numflow.tabular.columns.preprocessing import Categories, Numbers, Usual
from numflow.tabular.formats.table import CHUNK_CELLS, Column, count

MAX_CATEGORIES = 10_000
_ADVICE = ", or name the column in --categorical or --ignore"
_ID_NAME = r"(?i:(^|[\W_])(id|index|key)$|^id[\W_])|[a-z](Id|ID)$"
_CODE_NAME = r"(?i:(^|[\W_])(id|zip|(zip|post|postal)?code)$|^id[\W_])|[a-z](Id|ID|Code)$"
_TIME_NAME = r"(?i:(^|[\W_])(age|year|month|week|day|hour|time)s?$)"
_PANDAS_INDEX = r"Unnamed: 0(\.\d+)*|__index_level_\d+__"


class ColumnUse(NamedTuple):
    """How one column is used.

    Attributes:
        how: A description for the user.
        encoding: `None` if the column is left out.
        values: The encoded training rows, followed by the encoded held-out rows.
    """

    how: str
    encoding: Numbers | Categories | None = None
    values: Array = np.empty(0)
    usual: Usual = Usual(1.0)


def use(
    column: Column, spelling: Spelling, kind: str | None, order: Array, training: int, first_id: int
) -> ColumnUse:
    """Fits an encoding to the first `training` rows in `order`, and encodes all rows in `order`.

    `kind` is the user's choice, if any. Categories are numbered from `first_id`.
    """
    is_guarded = kind is None and column.table.version > 1
    if is_guarded and personal.is_personal(column.name, cells.sample(column, spelling)):
        return ColumnUse(
            "left out: personal identifier (--categorical would store it in the model)"
        )
    found = cells.kind_of(column, spelling)
    if kind == "text" or (kind is None and found in ("text", "code")):
        return _categories(column, spelling, kind is None, order, training, first_id)
    advice = ", or leave the column out of --numeric" if kind else _ADVICE
    values = (cells.dates if found == "date" else cells.numbers)(column, spelling, advice)
    if kind is None and found == "number" and not (values > np.floor(values)).any():
        if is_identifier(column.name, values):
            return ColumnUse("left out: identifier")
        if re.search(_CODE_NAME, column.name):  # Shop 12 is not between shops 11 and 13.
            return _categories(column, spelling, True, order, training, first_id)
    return _numbers(column.name, found == "date", values, order, training)


def is_identifier(name: str, values: Array) -> bool:
    """Whether whole numbers count the rows, or never repeat and have a name like `id`."""
    # A pandas index repeats after a `concat`, and would reveal which part each row came from.
    if re.fullmatch(_PANDAS_INDEX, name):
        return True
    if re.search(_ID_NAME, name):
        return len(np.unique(values)) == len(values) and not np.isnan(values).any()
    if re.search(_TIME_NAME, name):  # A table may have one row for each year.
        return False
    return len(values) > cells.FEW and bool((np.diff(values) == 1).all())


def _numbers(name: str, is_date: bool, values: Array, order: Array, training: int) -> ColumnUse:
    """Standardises a numeric column, or leaves it out if it is empty or constant."""
    shape, flat = list(values.shape[1:]), values.reshape(len(values), -1)
    # An image's pixels share one scale, or noise in those that hardly vary would be magnified.
    axis = None if len(shape) > 1 or values.dtype == np.uint8 else 0
    step = CHUNK_CELLS // flat.shape[1]
    parts = np.split(order[:training], range(step, training, step))
    lacking = np.sum([np.isnan(flat[part]).sum(0) for part in parts], 0)
    known = np.sum([training - lacking], axis).reshape(-1)
    if not known.any():
        return ColumnUse("left out: empty")
    mean = sum(np.nansum(flat[part], axis, float) for part in parts) / np.maximum(known, 1)
    squares = sum(np.nansum(np.square(flat[part] - mean), axis) for part in parts)
    scale = np.sqrt(squares / np.maximum(known, 1))
    # A spread this small is only the rounding error of the mean.
    is_constant = scale <= 1e-14 * np.abs(mean)
    gaps = np.flatnonzero(lacking).tolist()
    if is_constant.all() and not gaps:
        return ColumnUse("left out: constant")
    scale[is_constant] = 1
    standard = np.empty((len(order), flat.shape[1]), np.float32)
    with np.errstate(over="ignore"):  # The network clips values that overflow.
        for start in range(0, len(order), step):
            standard[start : start + step] = (flat[order[start : start + step]] - mean) / scale
    what = f"{'x'.join(map(str, shape))} numbers" if shape else "number"
    how = f"{'date, as days' if is_date else what}, standardised"
    if gaps:
        how += "; missing cells get the mean and a flag"
    encoding = Numbers(name, is_date, shape, mean.tolist(), scale.tolist(), gaps)
    usual = drift.usual_numbers(flat, standard[:training], order[:training], len(mean))
    return ColumnUse(how, encoding, standard, usual)


def _categories(
    column: Column, spelling: Spelling, may_drop: bool, order: Array, training: int, first_id: int
) -> ColumnUse:
    """Numbers a column's categories. With `may_drop`, rare and personal ones are left out."""
    texts, codes = cells.texts(column)
    keys = [spelling.key(text) for text in texts]
    rows = np.bincount(codes[order[:training]], minlength=len(texts)).tolist()
    literal = {}
    if column.table.version > 1:
        seen = ((text, key) for text, key, n in zip(texts, keys, rows, strict=True) if n)
        literal = labels.literal(seen, spelling)
    counts: Counter[str] = Counter()
    for text, key, n in zip(texts, keys, rows, strict=True):
        if n:
            counts[literal.get(text, key)] += n
    if len(counts) == 1:
        return ColumnUse("left out: empty" if "" in counts else "left out: constant")
    kept = sorted(key for key, n in counts.most_common(MAX_CATEGORIES) if n > 1 or not may_drop)
    if may_drop and 2 * sum(counts[key] for key in kept if key) < training - counts[""]:
        return ColumnUse("left out: identifier or free text")
    private = 0
    if may_drop and column.table.version > 1:
        public = [key for key in kept if not personal.has_personal_form(key)]
        kept, private = public, len(kept) - len(public)
    ids = {key: first_id + i for i, key in enumerate(kept)}
    n = len(ids) - ("" in ids)
    how = f"{n:,} {'category' if n == 1 else 'categories'}" + " and missing" * ("" in ids)
    if rare := len(counts) - len(ids) - private:
        how += f"; {rare:,} too rare to learn"
    if private:
        how += f"; {count(private, 'personal identifier')} left out"
    pairs = zip(texts, keys, strict=True)
    numbers = [ids.get(literal.get(text, key)) or ids.get(key, 0) for text, key in pairs]
    values = np.array(numbers, np.int32)[codes[order]]
    usual = Usual(sum(counts[key] for key in kept if key) / training)
    return ColumnUse(how, Categories(column.name, ids), values[:, None], usual)
