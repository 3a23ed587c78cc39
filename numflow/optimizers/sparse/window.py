"""The sparse gradients that `Accumulate` holds. A step reads only the rows that they name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from numflow.graph.build import apply
from numflow.graph.core import Node, Tensor, Variable
from numflow.graph.dtypes import INT64
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.shape import indexing
from numflow.ops.stateful import state
from numflow.optimizers.sparse import gradients as sparse_gradients
from numflow.runtime.accumulators.sparse import IndexedSlices


class HeldRows:
    """The sum of some sparse gradients for `w`, as a sparse set. `make` creates its variables.

    The first `count` entries of `listed` are the rows held, and `places` says where each row is in
    that list. A row is held only if the two agree, so setting `count` to 0 forgets them at once.
    An update reads `capacity` entries of the list. Each new size has to be bound again, so the
    capacity grows only by doubling.
    """

    def __init__(self, w: Variable, make: Callable[[Variable, str, Any], Variable]) -> None:
        self._w, self._rows = w, w.shape[0] or 0
        self._sums = make(w, "sum", ops.zeros_like(w))
        self._listed = make(w, "listed", ops.zeros(self._rows, INT64))
        self._places = make(w, "places", ops.zeros(self._rows, INT64))
        self._capacity = make(w, "capacity", np.int64(1))
        self.count = make(w, "count", np.int64(0))
        positions = apply(sources.BATCH_RANGE, [ops.clip(self._capacity, 1, self._rows)], INT64)
        indices = self._look_up(self._listed, positions)
        self._indices = ops.where(positions < self.count, indices, -1)
        self._values = indexing.gather(self._sums, indices)

    def _look_up(self, table: Variable, at: Tensor) -> Tensor:
        """Reads row numbers, clipped because kernels trust them and a user can set any table."""
        return ops.clip(indexing.gather(table, at), 0, self._rows - 1)

    def mean(self, weight: Tensor, *more: IndexedSlices) -> IndexedSlices:
        """The sum of the rows held and of `more`, divided by `weight`; zeros if `weight` is 0."""
        indices = ops.concatenate([self._indices, *(g.indices for g in more)])
        values = ops.concatenate([self._values, *(g.values for g in more)])
        means = ops.where(weight > 0, values / weight.astype(values.dtype), 0)
        return sparse_gradients.slices(indices, means, self._w)

    def add(self, gradient: IndexedSlices, when: Tensor, ends: Tensor) -> list[Node]:
        """The ops that add `gradient` if `when` is true, and forget all rows if `ends` is."""
        rows = sparse_gradients.summed(gradient, self._w)
        places = self._look_up(self._places, rows.indices)
        is_held = (places < self.count) & (self._look_up(self._listed, places) == rows.indices)
        is_new = rows.is_counted & ~is_held
        appended = indexing.gather(self.count + ops.cumsum(is_new) - 1, rows.last)
        places = ops.where(is_held, places, ops.minimum(appended, self._rows - 1))
        sums = (
            ops.where(sparse_gradients.by_row(is_held, rows.sums), rows.of(self._sums), 0)
            + rows.sums
        )
        count = ops.where(ends, 0, self.count + ops.sum(is_new))
        return [
            state.write_rows(self._sums, rows.indices, sums, when),
            state.write_rows(self._places, rows.indices, places, when),
            state.write_rows(self._listed, places, rows.indices, when),
            self.count.assign(count),
            self._capacity.assign(ops.where(count > self._capacity, 2 * count, self._capacity)),
        ]
