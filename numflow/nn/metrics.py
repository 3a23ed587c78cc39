"""Metrics, as functions of one batch and as classes that accumulate over batches.

The functions give `(values, weights)`, which `hooks.Evaluator`, `weighted_mean` and `Mean` average.
The classes keep running totals in variables. Use them to measure during training, or for a metric
that is not a mean.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow._arguments import integer, optional_name
from numflow.graph import context
from numflow.graph.build import checking
from numflow.graph.core import Tensor, Variable, contents
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.nn.losses import counted, paired, probabilities, weights_for
from numflow.nn.quantile_bins import QuantileBins
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.math import means
from numflow.ops.math.scalars import chain
from numflow.ops.nn import softmax
from numflow.ops.shape import indexing
from numflow.ops.stateful.state import Totals

__all__ = ["AUC", "ConfusionMatrix", "Mean", "accuracy", "binary_accuracy", "precision", "recall"]

Weighted = tuple[Tensor, Tensor]


def _weighted(values: Tensor, weights: Any, counts: Tensor | None = None) -> Weighted:
    """Pairs float `values` with a weight for each, which is 0 wherever `counts` is false."""
    values = values if values.dtype.kind == "f" else values.astype(values.graph.dtype)
    weights = weights_for(values, 1 if weights is None else weights)
    return values, weights if counts is None else ops.where(counts, weights, 0)


def _class_inputs(what: str, logits: Any, labels: Any, ignore_label: int | None) -> tuple[Any, ...]:
    """Returns the logits, a one-hot mask of the labels, and which examples are not ignored."""
    with graph_of([logits, labels]):
        logits, labels = sources.as_tensor(logits), sources.as_tensor(labels)
    labels, counts = counted(labels, ignore_label)
    return logits, softmax.label_mask(what, logits, labels), counts


def accuracy(
    logits: Any, labels: Any, *, k: int = 1, ignore_label: int | None = None, weights: Any = None
) -> Weighted:
    """Whether the label is among the `k` largest logits. The first of a tie wins, and NaN loses."""
    x, is_label, counts = _class_inputs("accuracy", logits, labels, ignore_label)
    own = ops.sum(ops.where(is_label, x, 0), -1, keepdims=True)
    is_earlier = sources.positions(x, -1) < ops.argmax(is_label, -1, keepdims=True)
    rank = ops.sum(~(is_label | (x < own) | ((x == own) & ~is_earlier)), -1)
    return _weighted(rank < integer("k", k, 1), weights, counts)


def _binary_predictions(
    what: str, scores: Any, targets: Any, threshold: float, weights: Any
) -> tuple[Tensor, Tensor]:
    x, y = paired(what, None, scores, targets)
    return x > threshold, probabilities(what, y, weights) > 0.5


def binary_accuracy(
    logits: Any, targets: Any, *, threshold: float = 0.0, weights: Any = None
) -> Weighted:
    """Whether `logits > threshold` is the target. For probabilities, give `threshold=0.5`."""
    predicted, truth = _binary_predictions("binary_accuracy", logits, targets, threshold, weights)
    return _weighted(predicted == truth, weights)


def precision(
    logits: Any, targets: Any, *, threshold: float = 0.0, weights: Any = None
) -> Weighted:
    """Whether the target is 1, counting only the examples with `logits > threshold`."""
    predicted, truth = _binary_predictions("precision", logits, targets, threshold, weights)
    return _weighted(truth, weights, predicted)


def recall(logits: Any, targets: Any, *, threshold: float = 0.0, weights: Any = None) -> Weighted:
    """Whether `logits > threshold`, counting only the examples whose target is 1."""
    predicted, truth = _binary_predictions("recall", logits, targets, threshold, weights)
    return _weighted(predicted, weights, truth)


class _Streaming:
    """The base class of the metrics that accumulate over batches.

    Attributes:
        update: An operation that adds a batch. Run it with the training op, or loop over it.
        value: The metric of the batches added so far. It reads no data.
        reset: An operation that forgets the batches added so far.
    """

    value: Tensor

    def _keep(self, amounts: Tensor, name: str) -> Variable:
        """Makes a float64 variable that sums `amounts`. It is stored like an optimizer's state."""
        graph = amounts.graph
        with graph, context.setting(context.SCOPE, ""):
            path = contents(graph).claim_path(name)
            totals = Totals(np.zeros(amounts.shape), f"{path}/totals")
        contents(graph).mark_bookkeeping(totals)
        self.update, self.reset = ops.group(totals.assign_add(amounts)), ops.group(totals.assign(0))
        return totals


def _histogram(bins: Tensor, weights: Tensor, size: int) -> Tensor:
    with bins.graph:
        return indexing.scatter(weights.astype("float64"), bins, ops.zeros(size))


class Mean(_Streaming):
    """The weighted mean of all elements of `values`; NaN until an element has a weight.

    With no `weights`, a scalar that is itself a mean counts by the weight that it was taken over.
    """

    def __init__(self, values: Any, weights: Any = None, *, name: str | None = None) -> None:
        is_scalar = weights is None and isinstance(values, Tensor) and not values.shape
        sums = []
        with graph_of([values, weights]):
            for term, weight in means.terms(values) if is_scalar else [(values, weights)]:
                x, w = _weighted(ops.cast(term, "float64"), weight)
                sums += [ops.sum(chain(x, w)), ops.sum(w)]
        totals = self._keep(ops.concatenate(sums, axis=None), optional_name(name) or "mean")
        self.value = ops.sum(totals[::2] / totals[1::2])


class ConfusionMatrix(_Streaming):
    """The total weight of the examples for each true label (rows) and predicted label (columns)."""

    def __init__(
        self,
        logits: Any,
        labels: Any,
        *,
        ignore_label: int | None = None,
        weights: Any = None,
        name: str | None = None,
    ) -> None:
        x, is_label, counts = _class_inputs("ConfusionMatrix", logits, labels, ignore_label)
        with checking("ConfusionMatrix", name, x):
            if (classes := x.shape[-1]) is None:
                raise Mismatch("the number of classes must be known")
        cells = ops.argmax(is_label, -1) * classes + ops.argmax(x, -1)
        amounts = _histogram(cells, _weighted(cells, weights, counts)[1], classes**2)
        name = optional_name(name) or "confusion_matrix"
        self.value = self._keep(amounts.reshape(classes, classes), name)


class AUC(_Streaming):
    """The area under the ROC curve, for scores of any scale. It is NaN if any score is NaN.

    It keeps `bins` bins that follow the scores' quantiles. Scores in one bin count as tied.
    """

    def __init__(
        self,
        logits: Any,
        targets: Any,
        *,
        bins: int = 1000,
        weights: Any = None,
        name: str | None = None,
    ) -> None:
        x, y = paired("AUC", name, logits, targets)
        y = probabilities("AUC", y, weights)
        bins = integer("bins", bins, 1)
        with x.graph, context.setting(context.SCOPE, ""):
            histogram = QuantileBins(
                contents(x.graph).claim_path(optional_name(name) or "auc"), bins
            )
            self.update = histogram.add(x, y > 0.5, _weighted(x, weights)[1])
        self.reset, (negatives, positives) = histogram.reset, histogram.weights
        beaten = ops.cumsum(negatives) - negatives / 2
        self.value = ops.sum(positives * beaten) / (ops.sum(positives) * ops.sum(negatives))
