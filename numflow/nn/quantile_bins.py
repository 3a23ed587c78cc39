"""A streaming histogram whose bins follow the quantiles of the scores, for `metrics.AUC`.

Scores are only ever compared, so neither their scale nor their offset matters. A bin holds the
scores from its edge up to the next edge. When a batch adds to a bin that has grown too heavy, some
of the batch's scores become new edges, and runs of light bins are merged to make room for them.
"""

from __future__ import annotations

import numpy as np

import numflow as nf
from numflow.graph.node import Operation
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.shape import indexing
from numflow.ops.stateful import state

_MAX_NEW_EDGES = 512  # From one batch. They are sorted by comparing each pair.
_HEAVY = 1.5  # A bin's share of the weight, over that between two quantiles.
_LARGEST = np.finfo("float64").max
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class QuantileBins:
    """The weight of each of two classes in each bin, kept in variables under `path`.

    Attributes:
        weights: Of the shape (2, bins), in the order of the scores.
        reset: An operation that empties the bins.
    """

    def __init__(self, path: str, bins: int) -> None:
        # The first edges cut the sigmoid of the score evenly, as in checkpoints that hold no edges.
        numbers = np.arange(1, bins)
        first_edges = np.concatenate([[-_LARGEST], np.log(numbers / (bins - numbers))])
        self._edges = state.Totals(first_edges, f"{path}/edges")
        # Two parts, so that one write has the predicate that lets most runs skip the rebinning.
        self._recent = state.Totals(np.zeros((2, bins)), f"{path}/totals")
        self._rebinned = state.Totals(np.zeros((2, bins)), f"{path}/rebinned")
        self._edges.graph._bookkeeping.update([self._edges, self._recent, self._rebinned])
        self._bins, self._quantiles = bins, (bins - 1) // 2
        self.weights = self._rebinned + self._recent
        emptied = self._recent.assign(0), self._rebinned.assign(0)
        self.reset = nf.group(*emptied, self._edges.assign(first_edges))

    def add(self, scores: Tensor, is_second: Tensor, weights: Tensor) -> Operation:
        """An operation that adds a batch. A NaN score that has a weight makes the weights NaN."""
        x, w = (nf.reshape(t, -1).astype("float64") for t in (scores, weights))
        w = nf.where(nf.isnan(x) & (w != 0), np.nan, w)
        x = nf.where(nf.isnan(x), 0, nf.clip(x, -_LARGEST, _LARGEST))
        classes = nf.reshape(is_second, -1).astype("int64")

        def histogram(places: Tensor) -> Tensor:
            return _added(w, classes * self._bins + places, 2 * self._bins).reshape(2, self._bins)

        places = _places(self._edges, x)
        amounts = histogram(places)
        is_heavy = _shares(self.weights + amounts) * self._quantiles > _HEAVY
        is_rounded = (x != indexing.gather(self._edges, places)) & (w != 0)
        rebins = nf.any(indexing.gather(is_heavy, places) & is_rounded)

        count = min(self._bins, _MAX_NEW_EDGES)
        finer, size = _merged(self._edges, _sample(x, w, classes, count)), self._bins + count
        fine = _added(w, classes * size + _places(finer, x), 2 * size).reshape(2, size)
        fine += _added(self.weights, _places(finer, self._edges), size)
        groups, edges = self._grouped(finer, _shares(fine))
        return nf.group(
            self._recent.assign(nf.where(rebins, 0, self._recent + amounts)),
            state.write(state.ASSIGN, self._edges, edges, when=rebins),
            state.write(
                state.ASSIGN, self._rebinned, _added(fine, groups, self._bins), when=rebins
            ),
        )

    def _grouped(self, edges: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The number of the group that each bin joins, and each group's edge.

        A bin that holds a quantile is a group by itself. The run of light bins after it is another,
        whose edge is their median's: with the lowest edge, old weight would keep sinking.
        """
        ends = nf.cumsum(shares)
        passed = nf.floor(ends * self._quantiles)
        holds_one = passed > nf.pad(passed[:-1], (1, 0))
        starts_group = holds_one | nf.pad(holds_one[:-1], (1, 0), constant_values=True)
        groups = nf.minimum(nf.cumsum(starts_group) - 1, self._bins - 1)
        totals, sizes = (_added(x, groups, self._bins) for x in (shares, nf.ones_like(shares)))
        medians = _places(ends - shares, nf.cumsum(totals) - totals / 2)
        stops = nf.cumsum(sizes)
        medians = nf.minimum(nf.maximum(medians, stops - sizes), stops - 1).astype("int64")
        return groups, nf.where(sizes > 0, indexing.gather(edges, medians), _LARGEST)


def _added(values: Tensor, places: Tensor, size: int) -> Tensor:
    """The sums of `values` for each of `size` places along the last axis."""
    like = nf.zeros((*values.shape[:-1], size), "float64")
    return indexing.scatter(values, places, like, values.ndim - 1)


def _shares(weights: Tensor) -> Tensor:
    """Each column's share of the weight, with both classes counting alike however rare one is."""
    totals = nf.sum(abs(weights), 1, keepdims=True)
    shares = nf.sum(abs(weights) / nf.where(totals > 0, totals, 1), 0)
    return shares / nf.maximum(nf.sum(totals > 0), 1)


def _places(edges: Tensor, x: Tensor) -> Tensor:
    """For each of `x`, the last edge that is not above it, or else 0: a binary search."""
    last, places = (edges.shape[0] or 0) - 1, nf.zeros(nf.shape(x), "int64")
    for level in reversed(range(last.bit_length())):
        probes = nf.minimum(places + 2**level, last)
        places = nf.where(indexing.gather(edges, probes) <= x, probes, places)
    return places


def _sample(x: Tensor, weights: Tensor, classes: Tensor, count: int) -> Tensor:
    """`count` scores, drawn systematically by weight. Zeros fill in for repeats."""
    # Uneven steps, so that a pattern in the order of the rows cannot hide some of them.
    steps = abs(weights) * (0.5 + sources.positions(x, 0).astype("float64") * _GOLDEN_RATIO % 1)
    by_class = nf.stack([nf.where(classes == number, steps, 0) for number in (0, 1)])
    steps = _shares(by_class) * (count - 0.5)
    ends = nf.cumsum(steps)
    drawn = nf.where(nf.floor(ends) > nf.floor(nf.maximum(ends - steps, 0)), x, 0)
    sample = _added(drawn, nf.clip(ends.astype("int64"), 0, count - 1), count)
    return nf.clip(sample, -_LARGEST, _LARGEST)


def _merged(edges: Tensor, new: Tensor) -> Tensor:
    """The sorted `edges` and the unsorted `new` ones, in order."""
    order = sources.positions(new, 0)
    is_before = (new < new[:, None]) | ((new == new[:, None]) & (order < order[:, None]))
    places = _places(edges, new)
    old_before = places + (indexing.gather(edges, places) <= new)
    old_count, new_count = edges.shape[0] or 0, new.shape[0] or 0
    new_before = nf.cumsum(_added(nf.ones_like(new), old_before, old_count + 1))[:-1]
    old_ranks = sources.positions(edges, 0) + new_before.astype("int64")
    ranks = nf.concatenate([old_ranks, nf.sum(is_before, 1) + old_before])
    return _added(nf.concatenate([edges, new]), ranks, old_count + new_count)
