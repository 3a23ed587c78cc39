"""The map from a sparse gradient's indices to the rows of its accumulator's sum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numflow._memory import Array
from numflow.graph.dtypes import INT64


class IndexRun(NamedTuple):
    """One level of a directory: some indices, in increasing order, and the row of each."""

    indices: Array
    rows: Array


class Directory(NamedTuple):
    """A map from indices to rows, as a log-structured merge tree.

    It is immutable, so that an interrupted apply changes nothing. Each level is more than twice as
    long as the next. So a look-up searches few levels, and an index is copied only a logarithmic
    number of times.
    """

    levels: tuple[IndexRun, ...]
    size: int

    def including(self, indices: Array) -> tuple[Directory, Array]:
        """A directory that has the increasing `indices` too, and their rows. New rows come last."""
        rows = np.full(len(indices), -1, INT64)
        for level in self.levels:
            places = level.indices[:-1].searchsorted(indices)
            is_here = level.indices[places] == indices
            rows[is_here] = level.rows[places[is_here]]
        [new] = (rows < 0).nonzero()
        if not len(new):
            return self, rows
        rows[new] = np.arange(self.size, self.size + len(new))
        levels = [*self.levels, IndexRun(indices[new], rows[new])]
        while len(levels) > 1 and len(levels[-2].rows) <= 2 * len(levels[-1].rows):
            levels[-2:] = [_merged(levels[-2:])]
        return Directory(tuple(levels), self.size + len(new)), rows

    def in_order(self) -> IndexRun:
        """All indices and their rows, in arrays that belong to the caller."""
        return _merged(self.levels or [IndexRun(np.zeros(0, INT64), np.zeros(0, INT64))])


EMPTY = Directory((), 0)


def _merged(levels: Sequence[IndexRun]) -> IndexRun:
    indices, rows = (np.concatenate(column) for column in zip(*levels, strict=True))
    order = np.argsort(indices, kind="stable")  # Timsort, which merges sorted runs in linear time.
    return IndexRun(indices[order], rows[order])
