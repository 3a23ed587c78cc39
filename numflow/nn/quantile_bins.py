"""A streaming histogram whose bins follow the quantiles of the scores, for `metrics.AUC`.

Scores are only ever compared, so neither their scale nor their offset matters. A bin holds the
scores from its edge up to the next edge. When a batch adds to a bin that has grown too heavy, some
of the batch's scores become new edges, and runs of light bins are merged to make room for them.
"""

from __future__ import annotations

import numpy as np

from numflow.graph.core import Operation, Tensor, contents
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.shape import indexing
from numflow.ops.stateful import state

_MAX_NEW_EDGES = 512  # The limit for one batch, since new edges are sorted by comparing each pair.
_HEAVY = 1.5  # A bin is heavy once it holds this many times the weight between two quantiles.
_LARGEST = np.finfo("float64").max
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class QuantileBins:
    """A histogram of the scores of two classes, kept in variables whose names start with `path`.

    Attributes:
        weights: Each class's weight in each bin, as (2, bins), in the order of the scores.
        reset: An operation that empties the bins.
    """

    def __init__(self, path: str, bins: int) -> None:
        # The first edges cut the sigmoid of the score evenly, as in checkpoints that hold no edges.
        numbers = np.arange(1, bins)
        first_edges = np.concatenate([[-_LARGEST], np.log(numbers / (bins - numbers))])
        self._edges = state.Totals(first_edges, f"{path}/edges")
        # The weights are a sum of two variables. One is written only under a predicate, which lets
        # most runs skip the rebinning.
        self._recent = state.Totals(np.zeros((2, bins)), f"{path}/totals")
        self._rebinned = state.Totals(np.zeros((2, bins)), f"{path}/rebinned")
        contents(self._edges.graph).mark_bookkeeping(self._edges, self._recent, self._rebinned)
        self._bins, self._quantiles = bins, (bins - 1) // 2
        self.weights = self._rebinned + self._recent
        emptied = self._recent.assign(0), self._rebinned.assign(0)
        self.reset = ops.group(*emptied, self._edges.assign(first_edges))

    def add(self, scores: Tensor, is_second: Tensor, weights: Tensor) -> Operation:
        """Builds the op that adds a batch. A NaN score that has a weight makes the weights NaN."""
        x, w = (ops.reshape(t, -1).astype("float64") for t in (scores, weights))
        w = ops.where(ops.isnan(x) & (w != 0), np.nan, w)
        x = ops.where(ops.isnan(x), 0, ops.clip(x, -_LARGEST, _LARGEST))
        classes = ops.reshape(is_second, -1).astype("int64")

        def histogram(places: Tensor) -> Tensor:
            return _scatter_sum(w, classes * self._bins + places, 2 * self._bins).reshape(
                2, self._bins
            )

        places = _bin_indices(self._edges, x)
        amounts = histogram(places)
        is_heavy = _shares(self.weights + amounts) * self._quantiles > _HEAVY
        is_rounded = (x != indexing.gather(self._edges, places)) & (w != 0)
        rebins = ops.any(indexing.gather(is_heavy, places) & is_rounded)

        count = min(self._bins, _MAX_NEW_EDGES)
        finer, size = _merge_sorted(self._edges, _sample(x, w, classes, count)), self._bins + count
        fine = _scatter_sum(w, classes * size + _bin_indices(finer, x), 2 * size).reshape(2, size)
        fine += _scatter_sum(self.weights, _bin_indices(finer, self._edges), size)
        groups, edges = self._grouped(finer, _shares(fine))
        return ops.group(
            self._recent.assign(ops.where(rebins, 0, self._recent + amounts)),
            state.write(state.ASSIGN, self._edges, edges, when=rebins),
            state.write(
                state.ASSIGN, self._rebinned, _scatter_sum(fine, groups, self._bins), when=rebins
            ),
        )

    def _grouped(self, edges: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Merges fine bins into groups. Returns each bin's group number, and each group's edge.

        A bin that holds a quantile is a group by itself. The run of light bins after it is another
        group, which takes the edge of its median bin. If it took the lowest edge, old weight would
        drift towards lower scores at every rebinning.
        """
        ends = ops.cumsum(shares)
        passed = ops.floor(ends * self._quantiles)
        holds_one = passed > ops.pad(passed[:-1], (1, 0))
        starts_group = holds_one | ops.pad(holds_one[:-1], (1, 0), constant_values=True)
        groups = ops.minimum(ops.cumsum(starts_group) - 1, self._bins - 1)
        totals, sizes = (
            _scatter_sum(x, groups, self._bins) for x in (shares, ops.ones_like(shares))
        )
        medians = _bin_indices(ends - shares, ops.cumsum(totals) - totals / 2)
        stops = ops.cumsum(sizes)
        medians = ops.minimum(ops.maximum(medians, stops - sizes), stops - 1).astype("int64")
        return groups, ops.where(sizes > 0, indexing.gather(edges, medians), _LARGEST)


def _scatter_sum(values: Tensor, places: Tensor, size: int) -> Tensor:
    """Sums `values` into `size` bins along the last axis. `places` gives each value's bin."""
    like = ops.zeros((*values.shape[:-1], size), "float64")
    return indexing.scatter(values, places, like, values.ndim - 1)


def _shares(weights: Tensor) -> Tensor:
    """Each column's share of the weight, with both classes counting alike however rare one is."""
    totals = ops.sum(abs(weights), 1, keepdims=True)
    shares = ops.sum(abs(weights) / ops.where(totals > 0, totals, 1), 0)
    return shares / ops.maximum(ops.sum(totals > 0), 1)


def _bin_indices(edges: Tensor, x: Tensor) -> Tensor:
    """Finds by binary search the index of the last edge not above each of `x`, or else 0."""
    last, places = (edges.shape[0] or 0) - 1, ops.zeros(ops.shape(x), "int64")
    for level in reversed(range(last.bit_length())):
        probes = ops.minimum(places + 2**level, last)
        places = ops.where(indexing.gather(edges, probes) <= x, probes, places)
    return places


def _sample(x: Tensor, weights: Tensor, classes: Tensor, count: int) -> Tensor:
    """Draws `count` scores by weighted systematic sampling. Zeros take the place of repeats."""
    # The steps are uneven, so that a pattern in the order of the rows cannot hide some of them.
    steps = abs(weights) * (0.5 + sources.positions(x, 0).astype("float64") * _GOLDEN_RATIO % 1)
    by_class = ops.stack([ops.where(classes == number, steps, 0) for number in (0, 1)])
    steps = _shares(by_class) * (count - 0.5)
    ends = ops.cumsum(steps)
    drawn = ops.where(ops.floor(ends) > ops.floor(ops.maximum(ends - steps, 0)), x, 0)
    sample = _scatter_sum(drawn, ops.clip(ends.astype("int64"), 0, count - 1), count)
    return ops.clip(sample, -_LARGEST, _LARGEST)


def _merge_sorted(edges: Tensor, new: Tensor) -> Tensor:
    """Merges the sorted `edges` and the unsorted `new` edges into one sorted vector."""
    order = sources.positions(new, 0)
    is_before = (new < new[:, None]) | ((new == new[:, None]) & (order < order[:, None]))
    places = _bin_indices(edges, new)
    old_before = places + (indexing.gather(edges, places) <= new)
    old_count, new_count = edges.shape[0] or 0, new.shape[0] or 0
    new_before = ops.cumsum(_scatter_sum(ops.ones_like(new), old_before, old_count + 1))[:-1]
    old_ranks = sources.positions(edges, 0) + new_before.astype("int64")
    ranks = ops.concatenate([old_ranks, ops.sum(is_before, 1) + old_before])
    return _scatter_sum(ops.concatenate([edges, new]), ranks, old_count + new_count)
