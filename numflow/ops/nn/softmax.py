"""Softmax and its relatives: composites that never overflow, with gradients of their own.

A row that is all -inf (fully masked) has a softmax of zeros, and finite gradients.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph import dtypes, shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Mismatch, Shape
from numflow.graph.walk import graph_of
from numflow.ops import batching, onnx, sources, stored
from numflow.ops.math import elementwise, reductions
from numflow.ops.math.scalars import chain
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import views


def _terms(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `x` minus its maximum, the exponentials of that difference, and their sum."""
    top = elementwise.maximum(reductions.max(x, axis, keepdims=True), np.finfo(x.dtype).min)
    powers = elementwise.exp(x - top)
    # The largest term is 1, so this bound only matters for a fully masked row.
    return x - top, powers, elementwise.maximum(reductions.sum(powers, axis, keepdims=True), 1)


def _softmax(x: Tensor, axis: int) -> Tensor:
    _, powers, total = _terms(x, axis)
    return powers / total


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted, _, total = _terms(x, axis)
    return shifted - elementwise.log(total)


def _log_softmax_reference(x: Array, axis: int) -> Array:
    shifted = x - np.maximum(x.max(axis, keepdims=True), np.finfo(x.dtype).min)
    return np.asarray(shifted - np.log(np.maximum(np.exp(shifted).sum(axis, keepdims=True), 1)))


def _softmax_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    return chain(y, dy - reductions.sum(chain(dy, y), y.attrs["axis"], keepdims=True))


def _log_softmax_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    return dy - chain(elementwise.exp(y), reductions.sum(dy, y.attrs["axis"], keepdims=True))


def _normalized_shape(x: Shape, axis: int) -> Shape:
    if x[axis] == 0:
        raise Mismatch(f"axis {axis} is empty")
    return x


def _onnx(kind: str, masked: float) -> onnx.Form:
    """The operator `kind`, corrected to give `masked` for a row of -inf, and NaN for NaN or inf.

    ONNX gives NaN for a row that is all -inf, and leaves the other two cases open.
    """

    def form(b: OnnxBuilder, y: Tensor, x: str) -> str:
        axis = y.attrs["axis"]
        top = reductions.max(y.inputs[0], axis, keepdims=True)
        special = b.name(elementwise.where(top == -np.inf, masked, top * 0))
        return b.op("Where", b.name(elementwise.isfinite(top)), b.op(kind, x, axis=axis), special)

    return form


SOFTMAX = Op(
    "softmax",
    Kind.COMPOSITE,
    _normalized_shape,
    lambda x, axis: np.exp(_log_softmax_reference(x, axis)),
    _softmax_grad,
    dtypes="T -> T, T: float",
    attributes={"axis": stored.axis()},
    onnx=_onnx("Softmax", 0),
    expand=_softmax,
    batch=batching.leading,
)
LOG_SOFTMAX = Op(
    "log_softmax",
    Kind.COMPOSITE,
    _normalized_shape,
    _log_softmax_reference,
    _log_softmax_grad,
    dtypes="T -> T, T: float",
    attributes={"axis": stored.axis()},
    onnx=_onnx("LogSoftmax", -np.inf),
    expand=_log_softmax,
    batch=batching.leading,
)


def _per_example(logits: Shape, labels: Shape) -> Shape:
    if len(logits) != len(labels) + 1:
        raise Mismatch("labels must have the shape of the logits without the last axis")
    _normalized_shape(logits, len(labels))
    return tuple(shapes.same(a, b) for a, b in zip(logits, labels, strict=False))


def checked_labels(labels: Tensor, logits: Tensor) -> Tensor:
    """`labels` as int64. One that is out of range fails the run, and is 0 meanwhile."""
    labels, classes = labels.astype(INT64), sources.size_of(logits, -1)
    message = "got the label {value}, which is out of range for {limit} classes"
    ok = elementwise.require((labels >= 0) & (labels < classes), message, labels, classes)
    return elementwise.where(ok, labels, 0)


def _label_mask(labels: Tensor, logits: Tensor) -> Tensor:
    return views.expand_dims(checked_labels(labels, logits), -1) == sources.positions(logits, -1)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    shifted, _, total = _terms(logits, logits.ndim - 1)
    picked = elementwise.where(_label_mask(labels, logits), shifted, 0)
    return elementwise.log(views.squeeze(total, -1)) - reductions.sum(picked, -1)


def _cross_entropy_reference(logits: Array, labels: Array) -> Array:
    picked = np.take_along_axis(_log_softmax_reference(logits, -1), labels[..., None], -1)
    return -picked[..., 0]


def _cross_entropy_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    logits, labels = y.inputs
    wanted = apply(LABEL_MASK, [labels, logits], BOOL).astype(logits.dtype)
    return chain(views.expand_dims(dy, -1), softmax(logits) - wanted)


# True at each example's label. The op checks the labels, even in runs that need only the gradient.
LABEL_MASK = Op(
    "label_mask",
    Kind.COMPOSITE,
    lambda labels, logits: (*labels, _normalized_shape(logits, len(labels))[-1]),
    lambda labels, logits: labels[..., None] == np.arange(logits.shape[-1]),
    dtypes="bits any -> bool",
    reads=1,
    expand=_label_mask,
    batch=batching.leading,
)
CROSS_ENTROPY = Op(
    "softmax_cross_entropy",
    Kind.COMPOSITE,
    _per_example,
    _cross_entropy_reference,
    _cross_entropy_grad,
    dtypes="T bits -> T, T: float",
    expand=_cross_entropy,
    batch=batching.leading,
)


def _as_logits(x: Any) -> Tensor:
    tensor = sources.as_tensor(x)
    return tensor.astype(dtypes.floating(tensor.dtype, tensor.graph.dtype))


def _normalize(op: Op, x: Any, axis: int, name: str | None) -> Tensor:
    x = _as_logits(x)
    with checking(op.name, name, x):
        axis = shapes.one_axis(axis, x.ndim)
    return apply(op, [x], x.dtype, name, axis=axis)


def softmax(x: Any, axis: int = -1, *, name: str | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`."""
    return _normalize(SOFTMAX, x, axis, name)


def log_softmax(x: Any, axis: int = -1, *, name: str | None = None) -> Tensor:
    """`x - log(sum(exp(x)))` along `axis`."""
    return _normalize(LOG_SOFTMAX, x, axis, name)


def _check_labels(what: str, name: str | None, logits: Tensor, labels: Tensor) -> None:
    with checking(what, name, logits, labels):
        if labels.dtype.kind not in "iub":
            raise Mismatch("labels must be integers, the number of each example's class")
        _per_example(logits.shape, labels.shape)


def label_mask(what: str, logits: Tensor, labels: Tensor) -> Tensor:
    """True at each example's label, in the shape of `logits`. Errors name the caller `what`."""
    _check_labels(what, None, logits, labels)
    return apply(LABEL_MASK, [labels, logits], BOOL)


def softmax_cross_entropy(logits: Any, labels: Any, *, name: str | None = None) -> Tensor:
    """`-log_softmax(logits)` at the integer `labels`: one value per example.

    The classes are the last axis. A label that is out of range fails the run.
    """
    with graph_of([logits, labels]):
        logits, labels = _as_logits(logits), sources.as_tensor(labels)
    _check_labels(CROSS_ENTROPY.name, name, logits, labels)
    return apply(CROSS_ENTROPY, [logits, labels], logits.dtype, name)
