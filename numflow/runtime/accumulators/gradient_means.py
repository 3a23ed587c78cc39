"""The means of several gradients at once, dense or sparse, as the feeds of an update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor
from numflow.graph.dtypes import INT64
from numflow.runtime.accumulators.dense import Accumulator
from numflow.runtime.accumulators.sparse import IndexedSlices, SparseAccumulator


class GradientMeans:
    """Averages workers' contributions, and gives the means in the layout of `feeds`.

    `feeds` has one tensor for a dense gradient, and int64 indices and then rows for a sparse one.
    The index -1 is padding. Every row is divided by the whole weight, so a sparse mean equals the
    dense one. The gradients may come in several terms, each with its own weight; the terms' means
    are added.
    """

    def __init__(self, feeds: Sequence[Tensor]) -> None:
        self._feeds = feeds
        self._terms: list[list[Accumulator | SparseAccumulator]] = []

    def add(self, gradients: Sequence[Array], weights: Sequence[float]) -> None:
        """Adds `gradients`, which are laid out like the feeds, once for each term's weight."""
        self._terms = self._terms or [self._new_sums() for _ in weights]
        if len(weights) != len(self._terms):
            raise InvalidArgumentError(
                f"The workers' losses have {len(self._terms)} and {len(weights)} terms with "
                "different weights. Give all workers one loss, or give SyncReplicas a weight."
            )
        arrays = iter(gradients)
        for sums, weight in zip(self._terms, weights, strict=True):
            for total in sums:
                if isinstance(total, SparseAccumulator):
                    total.apply_grad(*_without_padding(next(arrays), next(arrays)), weight=weight)
                else:
                    total.apply_grad(next(arrays), weight=weight)

    def take(self) -> list[Array]:
        """Returns the means, and starts afresh."""
        means = []
        for sums in zip(*self._terms, strict=True):
            terms: list[Any] = [total.take_grad(1) for total in sums]
            if isinstance(sums[0], SparseAccumulator):
                indices, rows, _ = _merged(terms) if len(terms) > 1 else terms[0]
                # Each new size of a feed has to be bound, so the size is padded to a power of 2.
                more = (1 << len(indices).bit_length()) - len(indices)
                means.append(np.pad(indices, (0, more), constant_values=-1))
                means.append(np.pad(rows, [(0, more)] + [(0, 0)] * (rows.ndim - 1)))
            else:
                means.append(np.asarray(sum(terms[1:], terms[0])))
        return means

    def clear(self) -> None:
        for sums in self._terms:
            for total in sums:
                if total.num_accumulated():
                    total.take_grad(1)

    def _new_sums(self) -> list[Accumulator | SparseAccumulator]:
        sums: list[Accumulator | SparseAccumulator] = []
        remaining = iter(self._feeds)
        for feed in remaining:
            if feed.dtype == INT64:
                sums.append(total := SparseAccumulator(next(remaining).dtype))
                total._divide_by_total()
            else:
                sums.append(Accumulator(feed.dtype))
        return sums


def _without_padding(indices: Array, rows: Array) -> tuple[Array, Array]:
    is_real = indices >= 0
    return (indices, rows) if is_real.all() else (indices[is_real], rows[is_real])


def _merged(terms: list[IndexedSlices]) -> IndexedSlices:
    total = SparseAccumulator(terms[0].values.dtype, reduction_type="SUM")
    for indices, rows, _ in terms:
        total.apply_grad(indices, rows)
    return total.take_grad(1)
