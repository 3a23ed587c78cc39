"""Deciding whether a target of whole numbers is a quantity or a set of labels."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.tabular.columns import cells, features
from numflow.tabular.columns.cells import FEW, Spelling
from numflow.tabular.formats.table import CHUNK_CELLS, Column, quoted, words

Others = Callable[[], Iterable[Column]]

MAX_CLASSES = 1_000
_MIN_LEVELS = 5  # With fewer values an order cannot be told from chance, and classes lose little.
_ROWS, _COLUMNS = 20_000, 200  # At most so many rows and columns are examined.
_LABEL_NAME = r"\b(labels?|class(es)?|category|digit|species|cluster|type|kind|group|id|code)$"
_COUNT_NAME = r"^(n|num|nb|(number|no) of) |\b(counts?|cnt|qty|quantity|amount|total|age|price)\b"


def are_labels(name: str, values: Array, others: Others, spelling: Spelling, version: int) -> bool:
    """Whether the target's `values` are classes. Raises if they could as well be a quantity.

    `others` gives the columns to learn from, which are read only if the name does not tell.
    """
    rows = np.flatnonzero(~np.isnan(values))
    levels, counts = np.unique(values[rows], return_counts=True)
    if len(levels) == 2:
        return True
    if (levels != levels.round()).any() or len(levels) > min(len(rows) // 2, MAX_CLASSES):
        return False
    if version == 1:
        return len(levels) <= FEW
    if re.search(_LABEL_NAME, words(name)):
        return True
    if re.search(_COUNT_NAME, words(name)):
        return False
    if len(levels) < _MIN_LEVELS or (len(levels) <= FEW and levels[-1] >= cells.LONG):
        return True
    is_numbering = levels[0] in (0, 1) and np.ptp(levels) == len(levels) - 1
    if len(levels) > FEW and not (is_numbering and counts.max() <= 3 * counts.min()):
        return False
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_ROWS])
    trend = _trend(
        np.searchsorted(levels, values[rows]), _feature_matrices(others(), rows, spelling)
    )
    if len(levels) > FEW:
        return trend is not None and trend < 0.2
    is_count = _is_count_shaped(levels, counts)
    if is_count if trend is None else trend > (0.45 if is_count else 0.7):
        return False
    is_balanced = is_numbering and counts.max() <= 1.2 * counts.min()
    if trend is not None and not is_count and (trend <= 0.45 or is_balanced):
        return True
    if is_numbering and any(getattr(column.cells, "ndim", 1) > 2 for column in others()):
        return True  # Images are far more often labelled than measured.
    raise InvalidArgumentError(
        f"The target {quoted(name)} has {len(levels)} whole numbers from {levels[0]:.0f} to "
        f"{levels[-1]:.0f}, which may be labels or a quantity; pass --task classification or "
        "--task regression."
    )


def _is_count_shaped(levels: Array, counts: Array) -> bool:
    """Whether the values' frequencies fall away from one peak, as those of a count do."""
    rises = np.diff(counts) * np.where(np.arange(len(counts) - 1) < counts.argmax(), 1, -1)
    has_one_peak = (rises > -3 * np.sqrt(counts[1:] + counts[:-1])).all()
    end = min(counts[0], counts[-1])
    falls = counts.max() > 4 * end + 3 * np.sqrt(counts.max())
    return bool(np.ptp(levels) < 2 * len(levels) and has_one_peak and falls)


def _feature_matrices(
    columns: Iterable[Column], rows: Array, spelling: Spelling
) -> Iterator[Array]:
    """Yields each column's `rows` as a matrix of numbers. Categories are one-hot encoded."""
    for _, whole in zip(range(_COLUMNS), columns, strict=False):
        if isinstance(whole.cells, np.ndarray):
            flat = whole.cells.reshape(len(whole.rows), -1)
            yield flat[:, :: 1 + flat.shape[1] * len(rows) // (2 * CHUNK_CELLS)][rows]
        elif (values := cells.readable_numbers(whole, spelling)) is not None:
            if not features.is_identifier(whole.name, values):  # The file may be sorted by class.
                yield values[rows, None]
        else:
            codes = cells.texts(whole.take(rows))[1]
            yield codes[:, None] == np.argsort(-np.bincount(codes), kind="stable")[:FEW]


def _trend(ranks: Array, matrices: Iterable[Array]) -> float | None:
    """Measures how far the features follow the order of the target's values: near 1 for a quantity.

    The result is the fraction of the features' variance between target values that a straight line
    explains or, with enough values, that neighbouring values have in common (1 minus Geary's C). It
    is `None` if no feature depends on the target beyond chance.
    """
    members = [np.flatnonzero(ranks == rank) for rank in np.unique(ranks)]
    line, freedom = (ranks - ranks.mean()) / (ranks.std() or 1), len(members) - 1
    sizes = np.array([len(part) for part in members])
    explained = rough = between = 0.0
    for matrix in matrices:
        x = np.nan_to_num(matrix.astype(float), posinf=0, neginf=0).clip(-1e100, 1e100)
        x -= x.mean(0)
        x /= np.maximum(x.std(0), 1e-100)
        # By chance, these are chi-squared: `linear` has 1 degree of freedom, the rest `freedom`.
        linear = np.square(line @ x) / len(x)
        means = np.array([x[part].mean(0) for part in members])
        spread = sizes @ np.square(means)
        steps = 1 / (1 / sizes[1:] + 1 / sizes[:-1]) @ np.square(np.diff(means, axis=0))
        is_real = (linear > 20) | (spread > freedom + 10 + 6 * np.sqrt(2 * freedom))
        # Leave out a feature whose trend comes from a few outlying rows.
        is_real &= np.abs(x).max(0) < np.sqrt(len(x) / 5)
        explained += linear[is_real].sum()
        between += np.maximum(spread - freedom + 1, linear)[is_real].sum()
        rough += (steps - freedom)[is_real].sum()
    if not between:
        return None
    return max(explained / between, 1 - rough / between if len(members) >= 10 else 0)
