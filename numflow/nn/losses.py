"""Losses. Each gives one value per example, times `weights` if there are any.

An example whose weight is 0 gives 0, even if its loss is infinite or NaN.
"""

from __future__ import annotations

from typing import Any

from numflow._arguments import integer, real
from numflow.graph import dtypes, shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.nn.activations import softplus
from numflow.ops import api as ops
from numflow.ops.math.elementwise import require
from numflow.ops.math.scalars import chain
from numflow.ops.nn import softmax
from numflow.ops.sources import as_tensor, named


def paired(what: str, name: str | None, predictions: Any, targets: Any) -> tuple[Tensor, Tensor]:
    """Returns predictions and targets as floats of one shape, dropping an extra last axis of 1.

    They are not broadcast: (n, 1) against (n,) would compare every prediction with every target.
    """
    with graph_of([predictions, targets]):
        a = as_tensor(predictions)
        a, b = (ops.cast(x, dtypes.floating(a.dtype, a.graph.dtype)) for x in (a, targets))
    with checking(what, name, a, b):
        a, b = (ops.squeeze(x, -1) if x.shape[y.ndim :] == (1,) else x for x, y in ((a, b), (b, a)))
        if a.ndim != b.ndim:
            raise Mismatch("they differ in their number of axes")
        for sizes in zip(a.shape, b.shape, strict=True):
            shapes.same(*sizes)
    return a, b


def weights_for(values: Tensor, weights: Any) -> Tensor:
    """Casts and broadcasts `weights` to match `values`, aligning their leading axes."""
    with graph_of([values, weights]):
        given = ops.cast(weights, values.dtype)
    with checking("weights", None, values, given):
        if given.ndim > values.ndim:
            raise Mismatch("there are more axes of weights than of values")
        aligned = ops.expand_dims(given, range(given.ndim, values.ndim))
        shapes.broadcast(values.shape, aligned.shape)
    return ops.broadcast_to(aligned, ops.shape(values))


def probabilities(what: str, targets: Tensor, weights: Any, allows_nan: bool = False) -> Tensor:
    """Returns `targets` with a run-time check that each is from 0 to 1, or has the weight 0."""
    distance, limit = abs(targets - 0.5), 0.5001  # Mixing two labels can round to just above 1.
    ok = ~(distance > limit) if allows_nan else distance <= limit
    ok = ok if weights is None else ok | (weights_for(targets, weights) == 0)
    message = "got a target that is not from 0 to 1; recode it, or give it 0 in this call's weights"
    return ops.where(require(ok, message, name=f"{what}/check"), targets, 0)


def _weighted(values: Tensor, weights: Any, name: str | None) -> Tensor:
    return named(values if weights is None else chain(values, weights_for(values, weights)), name)


def _per_example(values: Tensor, weights: Any, name: str | None) -> Tensor:
    """Averages over every axis but the first. `weights` may be for examples or for elements."""
    if values.ndim < 2:
        return _weighted(values, weights, name)
    return ops.mean(_weighted(values, weights, None), range(1, values.ndim), name=name)


def weighted_mean(values: Any, weights: Any, *, name: str | None = None) -> Tensor:
    """`sum(values * weights) / sum(weights)`, or 0 if all the weights are 0.

    When the result is averaged over batches or workers, each counts by its `sum(weights)`.
    """
    with graph_of([values, weights]):
        x = as_tensor(values)
    x = x.astype(dtypes.floating(x.dtype, x.graph.dtype))
    weights = weights_for(x, weights)
    total = ops.sum(weights)
    return ops.divide(ops.sum(chain(x, weights)), ops.where(total == 0, 1, total), name=name)


def squared_error(
    predictions: Any, targets: Any, *, weights: Any = None, name: str | None = None
) -> Tensor:
    """`(predictions - targets) ** 2`, averaged over every axis but the first."""
    a, b = paired("squared_error", name, predictions, targets)
    return _per_example(ops.square(a - b), weights, name)


def absolute_error(
    predictions: Any, targets: Any, *, weights: Any = None, name: str | None = None
) -> Tensor:
    """`abs(predictions - targets)`, averaged over every axis but the first."""
    a, b = paired("absolute_error", name, predictions, targets)
    return _per_example(abs(a - b), weights, name)


def huber(
    predictions: Any,
    targets: Any,
    *,
    delta: float = 1.0,
    weights: Any = None,
    name: str | None = None,
) -> Tensor:
    """Half the squared error up to `delta`, then linear; averaged over every axis but the first."""
    a, b = paired("huber", name, predictions, targets)
    error, delta = a - b, real("delta", delta)
    loss = ops.where(abs(error) <= delta, 0.5 * ops.square(error), delta * (abs(error) - delta / 2))
    return _per_example(loss, weights, name)


def sigmoid_cross_entropy(
    logits: Any,
    targets: Any,
    *,
    positive_weight: Any = 1.0,
    weights: Any = None,
    name: str | None = None,
) -> Tensor:
    """Binary cross-entropy for `targets` from 0 to 1, averaged over every axis but the first.

    `positive_weight` multiplies the term of the positive class: a number, or one for each column.
    """
    x, y = paired("sigmoid_cross_entropy", name, logits, targets)
    y = probabilities("sigmoid_cross_entropy", y, weights, allows_nan=True)  # NaN shows in a loss.
    with x.graph:
        positive = y * ops.cast(positive_weight, x.dtype)
    return _per_example(chain(positive, softplus(-x)) + chain(1 - y, softplus(x)), weights, name)


def kl_divergence(
    logits: Any, targets: Any, *, weights: Any = None, name: str | None = None
) -> Tensor:
    """`sum(targets * (log(targets) - log_softmax(logits)))` over the last axis.

    For the probabilities `targets`, it is their cross-entropy less their own entropy.
    """
    x, p = paired("kl_divergence", name, logits, targets)
    p = probabilities("kl_divergence", p, weights, allows_nan=True)
    p = ops.where(p < 0, 0, p)  # Rounding can leave a target just below 0, where log is NaN.
    return _weighted(ops.sum(chain(p, ops.log(p) - softmax.log_softmax(x)), -1), weights, name)


def counted(labels: Tensor, ignore_label: int | None) -> tuple[Tensor, Tensor | None]:
    """Replaces each `ignore_label` with 0. Returns the labels, and a mask of those that count."""
    if ignore_label is None:
        return labels, None
    counts = labels != integer("ignore_label", ignore_label, -(2**63))
    return ops.where(counts, labels, 0), counts


def softmax_cross_entropy(
    logits: Any,
    labels: Any,
    *,
    weights: Any = None,
    class_weights: Any = None,
    ignore_label: int | None = None,
    label_smoothing: float = 0.0,
    name: str | None = None,
) -> Tensor:
    """`-log_softmax(logits)` at the integer `labels`: one value per label.

    The classes are the last axis. A label that is out of range fails the run, unless it is
    `ignore_label`, which gives 0. `label_smoothing` moves that fraction of the target evenly to all
    classes, and `class_weights` multiplies each class's term.
    """
    smoothing = real("label_smoothing", label_smoothing, below=1)
    with graph_of([logits, labels]):
        logits, (labels, counts) = as_tensor(logits), counted(as_tensor(labels), ignore_label)
        if weights is None and class_weights is None and counts is None and not smoothing:
            return softmax.softmax_cross_entropy(logits, labels, name=name)
        loss = softmax.softmax_cross_entropy(logits, labels)
        if class_weights is not None:
            given = ops.cast(class_weights, loss.dtype)
            with checking("softmax_cross_entropy", name, logits, given):
                if given.ndim != 1:
                    raise Mismatch("class_weights must be a vector")
                shapes.same(given.shape[0], logits.shape[-1], " class weights and classes")
            loss = chain(loss, ops.take(given, labels.astype("int64"), 0))
    if smoothing:
        terms = softmax.log_softmax(logits)
        terms = terms if class_weights is None else chain(terms, given)
        loss = (1 - smoothing) * loss - smoothing * ops.mean(terms, -1)
    return _weighted(loss if counts is None else ops.where(counts, loss, 0), weights, name)
