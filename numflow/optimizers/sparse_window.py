"""What `Accumulate` holds of sparse gradients. No step looks at a row that none of them named."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import numflow as nf
from numflow.graph.build import apply
from numflow.graph.dtypes import INT64
from numflow.graph.node import Node
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.shape import indexing
from numflow.ops.stateful import state
from numflow.ops.stateful.state import Variable
from numflow.optimizers import sparse
from numflow.runtime.accumulators.sparse import IndexedSlices


class HeldRows:
    """The sum of some sparse gradients for `w`.

    The first `count` entries of `listed` are the rows held, and `places` says where each is in that
    list. A row is held only if the two agree, so setting `count` to 0 forgets all of them at once.
    An update reads `capacity` entries of the list: that is a size, which seldom changes.
    """

    def __init__(self, w: Variable, make: Callable[[str, Callable[[], Any]], Variable]) -> None:
        self._w, self._rows = w, w.shape[0] or 0
        self._sums = make("sum", lambda: nf.zeros_like(w))
        self._listed = make("listed", lambda: nf.zeros(self._rows, INT64))
        self._places = make("places", lambda: nf.zeros(self._rows, INT64))
        self._capacity = make("capacity", lambda: np.int64(1))
        self.count = make("count", lambda: np.int64(0))
        positions = apply(sources.EXTENT, [nf.clip(self._capacity, 1, self._rows)], INT64)
        indices = self._look_up(self._listed, positions)
        self._indices = nf.where(positions < self.count, indices, -1)
        self._values = indexing.gather(self._sums, indices)

    def _look_up(self, table: Variable, at: Tensor) -> Tensor:
        """The result is an index for unchecked kernels, and a user can set any variable."""
        return nf.clip(indexing.gather(table, at), 0, self._rows - 1)

    def mean(self, weight: Tensor, *more: IndexedSlices) -> IndexedSlices:
        """The sum of what is held and of `more`, over `weight`; zeros if that is 0."""
        indices = nf.concatenate([self._indices, *(g.indices for g in more)])
        values = nf.concatenate([self._values, *(g.values for g in more)])
        means = nf.where(weight > 0, values / weight.astype(values.dtype), 0)
        return sparse.slices(indices, means, self._w)

    def add(self, gradient: IndexedSlices, when: Tensor, ends: Tensor) -> list[Node]:
        """Holds `gradient` too in runs with `when`, and forgets all in those with `ends`."""
        rows = sparse.summed(gradient, self._w)
        places = self._look_up(self._places, rows.indices)
        is_held = (places < self.count) & (self._look_up(self._listed, places) == rows.indices)
        is_new = rows.counts & ~is_held
        appended = indexing.gather(self.count + nf.cumsum(is_new) - 1, rows.last)
        places = nf.where(is_held, places, nf.minimum(appended, self._rows - 1))
        sums = nf.where(sparse.by_row(is_held, rows.sums), rows.of(self._sums), 0) + rows.sums
        count = nf.where(ends, 0, self.count + nf.sum(is_new))
        return [
            state.write_rows(self._sums, rows.indices, sums, when),
            state.write_rows(self._places, rows.indices, places, when),
            state.write_rows(self._listed, places, rows.indices, when),
            self.count.assign(count),
            self._capacity.assign(nf.where(count > self._capacity, 2 * count, self._capacity)),
        ]
