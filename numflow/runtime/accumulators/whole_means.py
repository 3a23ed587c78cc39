"""The means of several gradients at once, dense or sparse, as the feeds of an update."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numflow._memory import Array
from numflow.graph.dtypes import INT64
from numflow.graph.tensor import Tensor
from numflow.runtime.accumulators.dense import Accumulator
from numflow.runtime.accumulators.sparse import SparseAccumulator


class WholeMeans:
    """`feeds` has a tensor for a dense gradient, and int64 indices and then rows for a sparse one.

    Every row is divided by the whole weight, so a sparse mean equals the dense one.
    """

    def __init__(self, feeds: Sequence[Tensor]) -> None:
        self._sums: list[Accumulator | SparseAccumulator] = []
        remaining = iter(feeds)
        for feed in remaining:
            if feed.dtype == INT64:
                self._sums.append(total := SparseAccumulator(next(remaining).dtype))
                total._divide_by_total()
            else:
                self._sums.append(Accumulator(feed.dtype))

    def add(self, gradients: Sequence[Array], weight: float) -> None:
        """`gradients` are laid out like the feeds."""
        arrays = iter(gradients)
        for total in self._sums:
            if isinstance(total, SparseAccumulator):
                total.apply_grad(next(arrays), next(arrays), weight=weight)
            else:
                total.apply_grad(next(arrays), weight=weight)

    def take(self) -> list[Array]:
        means = []
        for total in self._sums:
            if isinstance(total, SparseAccumulator):
                indices, rows, _ = total.take_grad(1)
                # Each new size has to be bound, so they are rounded up. The index -1 is padding.
                more = (1 << len(indices).bit_length()) - len(indices)
                means.append(np.pad(indices, (0, more), constant_values=-1))
                means.append(np.pad(rows, [(0, more)] + [(0, 0)] * (rows.ndim - 1)))
            else:
                means.append(np.asarray(total.take_grad(1)))
        return means

    def clear(self) -> None:
        for total in self._sums:
            if total.num_accumulated():
                total.take_grad(1)
