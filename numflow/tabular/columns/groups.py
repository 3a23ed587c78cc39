"""Finding groups of rows, such as one patient's, and holding out whole groups to avoid leakage."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.tabular.columns import cells, personal
from numflow.tabular.columns.cells import FEW, Spelling
from numflow.tabular.formats.table import Column, quoted, words

_MIN_GROUPS = 8  # A column with fewer distinct values holds categories, whatever its name.
_ENTITIES = (
    "patient|subject|subj|participant|person|individual|user|customer|client|member|student|"
    "employee|speaker|author|writer|donor|animal|household|family|account|device|machine|session|"
    "case|sample|specimen|recording|video|document|order"
)
_NAME = (
    rf"\b({_ENTITIES})( ?(id|number|num|no|nr|code|name))?$|^id\b|^name$|"
    r"\b([psu]?id|[ug]uid|identifier|key|mrn|serial( number| no)?)$"
)
# Names of things that new rows will have too, so that a model should learn them.
_CATEGORY = (
    r"\b(store|shop|branch|product|item|brand|model|category|type|class|grade|level|department|"
    r"occupation|species|language|country|state|region|county|district|city|town|zip|postcode|"
    r"year|month|week|day|date|hour|age)( (id|name|code))?$|^(device|key)$"
)
_SERIAL = rf"(?i)^([a-z]{{1,3}}|{_ENTITIES})[ _#-]?\d+$|^[a-z]+[_-]?0\d+$"  # P17, unit_0042
_HASH = r"(?i)^[\da-f-]{16,}$"


def numbered(column: Column, spelling: Spelling) -> Array:
    """Returns each row's group number. A row whose cell is missing is a group of its own."""
    texts, codes = cells.texts(column)
    numbers = {"": 0}
    groups = np.array([numbers.setdefault(spelling.key(x), len(numbers)) for x in texts])[codes]
    return np.where(groups > 0, groups, len(numbers) + np.arange(len(groups)))


def find_identifiers(
    columns: Iterable[tuple[int, Column]],
    values: Array,
    classes: int,
    spelling: Spelling,
    has_others: bool,
) -> dict[int, bool]:
    """Finds the identifier columns that determine the target, those with the largest groups first.

    `values` holds each row's target: a class number below `classes`, or a quantity if `classes` is
    0. If the table `has_others` to learn from, any column with many values, of few rows each, also
    counts when it all but fixes the target.

    Returns a dict from each column's position to whether it is surely an identifier. Whole numbers
    might be measurements, so they are not sure, and are returned only if no column is sure.
    """
    is_known = ~np.isnan(values)
    known, sure, unsure = values[is_known], {}, {}
    for place, column in columns:
        texts = cells.sample(column, spelling)
        if not texts or cells.matching_fraction(texts, r"^-?\d*[.,]\d*[1-9]\d*$") > 0.5:
            continue
        encoded = column.cells.dictionary_encode(null_encoding="encode")
        count, codes = len(encoded.dictionary), encoded.indices.to_numpy()
        name, is_scattered = words(column.name), count > FEW and len(values) <= FEW * count
        if re.search(_CATEGORY, name) and not (is_scattered and re.search(_NAME, name)):
            continue
        is_named = _is_identifier(column.name, texts)
        if not (is_named or (is_scattered and has_others)) or count > 0.95 * len(values):
            continue
        if is_named or cells.matching_fraction(texts, r"^[^\W\d]") > 0.9:
            groups = np.unique(numbered(column, spelling)[is_known], return_inverse=True)[1]
            if _determines_target(groups, known, classes, 0.5 if is_named else 0.9):
                sure[place] = groups.max()
            continue
        groups = (np.bincount(codes[is_known]) > 0).cumsum()[codes[is_known]] - 1  # Avoids a sort.
        decides = _determines_target(groups, known, classes, 0.9)
        if decides and (numbers := cells.readable_numbers(column, spelling)) is not None:
            firsts = np.unique(numbers[is_known], return_index=True)[1]
            if _has_no_order(known[firsts], classes):
                unsure[place] = groups.max()
    found = sure or unsure
    return dict.fromkeys(sorted(found, key=found.__getitem__), bool(sure))


def _is_identifier(name: str, texts: list[str]) -> bool:
    """Judges a column by its name, or by the form of a sample of its cells."""
    if re.search(_NAME, words(name)) or cells.matching_fraction(texts, _HASH) > 0.9:
        return True
    # Serial numbers share a few prefixes, whereas grades from A1 to G5 have many.
    series = {text.rstrip("0123456789") for text in texts}
    has_few_series = len(set(texts)) >= _MIN_GROUPS * len(series)
    is_serial = has_few_series and cells.matching_fraction(texts, _SERIAL) > 0.9
    return is_serial or personal.is_personal(name, texts)


def _determines_target(groups: Array, values: Array, classes: int, least: float) -> bool:
    """Whether the rows of a group agree on the target: by at least `least`, and beyond chance."""
    count, repeats = groups.max() + 1, len(groups) - groups.max() - 1
    # With hardly more values than classes, the column names the class, not an individual.
    if count < max(_MIN_GROUPS, 2 * classes) or repeats < len(groups) / 20:
        return False
    return bool(
        _intraclass_correlation(groups, values, classes) >= max(least, 3 / np.sqrt(repeats))
    )


def _has_no_order(values: Array, classes: int) -> bool:
    """Whether neighbouring `values` differ about as much as any two do."""
    if not classes:
        return bool(np.square(np.diff(values)).mean() > values.var())
    shares = np.bincount(values.astype(int)) / len(values)
    return bool((np.diff(values) != 0).mean() > (1 - shares @ shares) / 2)


def _intraclass_correlation(groups: Array, values: Array, classes: int) -> float:
    """Returns 1 if each group's rows have one target, and 0 if their targets are unrelated."""

    def variance(groups: Array) -> float:
        sizes = np.bincount(groups)
        if classes:  # The variance of the labels as one-hot vectors.
            pairs, counts = np.unique(groups * classes + values.astype(int), return_counts=True)
            squares = len(values) - (counts**2 / sizes[pairs // classes]).sum()
        else:
            squares = np.square(values - (np.bincount(groups, values) / sizes)[groups]).sum()
        return float(squares / (len(values) - len(sizes)))

    return 1 - variance(groups) / variance(np.zeros_like(groups))


def split(
    name: str, groups: Array, values: Array, classes: int, validation: float, seed: int
) -> tuple[Array, Array]:
    """Returns the shuffled training rows and held-out rows, with each group wholly in one set.

    Each class has the fraction `validation` of its groups held out, and keeps at least one.
    """
    random = np.random.default_rng(seed % 2**64)
    rows = random.permutation(np.flatnonzero(~np.isnan(values)))
    labels = values[rows] if classes else np.zeros(len(rows))
    _, firsts, groups = np.unique(groups[rows], return_index=True, return_inverse=True)
    needed = groups[np.unique(labels, return_index=True)[1]]
    order, is_held = random.permutation(len(firsts)), np.zeros(len(firsts), bool)
    strata = labels[firsts[order]]
    for label in np.unique(strata):
        members = order[strata == label]
        is_held[members[~np.isin(members, needed)][: max(round(validation * len(members)), 1)]] = (
            True
        )
    if not is_held.any():
        raise InvalidArgumentError(
            f"{quoted(name)} has too few groups to hold one out and still train on every class; "
            "add rows of other groups, or name another column in --group."
        )
    return rows[~is_held[groups]], rows[is_held[groups]]
