"""Normalization along the last axis, a composite op with a short gradient, and of each channel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow._memory import Array
from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT32
from numflow.graph.op import Kind, Op, expect
from numflow.ops import batching, sources, stored
from numflow.ops.math import elementwise, reductions
from numflow.ops.math.scalars import chain
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import views


def _mean(x: Tensor) -> Tensor:
    return reductions.mean(x, -1, keepdims=True)


def _factors(x: Tensor, eps: float, centers: bool) -> tuple[Tensor, Tensor]:
    """The two factors of the result: `x`, centred if asked, and the reciprocal of its spread."""
    if not centers:
        return x, 1 / elementwise.sqrt(_mean(elementwise.square(x)) + eps)
    _, deviations, squares = reductions.moments(x, (x.ndim - 1,))
    return deviations, 1 / elementwise.sqrt(squares / sources.shape(x)[-1] + eps)


def _reference(x: Array, eps: float, centers: bool) -> Array:
    x = x - centers * x.sum(-1, keepdims=True) / x.shape[-1]
    return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps))


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    _, scale = _factors(y.inputs[0], **y.attrs)  # The compiler reuses the forward pass's scale.
    along = y * _mean(dy * y)
    return chain((dy - _mean(dy) if y.attrs["centers"] else dy) - along, scale)


def _onnx(b: OnnxBuilder, y: Tensor, x: str) -> str | None:
    if not (y.attrs["centers"] and y.dtype == FLOAT32 and (width := y.shape[-1])):
        return None
    # A runtime may lose a small spread around a large mean, so the mean is subtracted first.
    x = b.op("Sub", x, b.op("ReduceMean", x, b.constant([-1])))
    return b.op("LayerNormalization", x, b.constant([1] * width, y.dtype), epsilon=y.attrs["eps"])


NORMALIZE = Op(
    "normalize",
    Kind.COMPOSITE,
    lambda x, eps, centers: x,
    _reference,
    _grad,
    dtypes="T -> T, T: float",
    attributes={"eps": stored.real, "centers": stored.flag},
    check=lambda x, eps, centers: expect(x.ndim, "an axis"),
    onnx=_onnx,
    expand=lambda x, eps, centers: elementwise.multiply(*_factors(x, eps, centers)),
    batch=batching.leading,
)


def normalize(x: Tensor, eps: float, centers: bool) -> Tensor:
    """`x / sqrt(mean(x²) + eps)` over the last axis. With `centers`, `x` is centred first."""
    return apply(NORMALIZE, [x], x.dtype, eps=eps, centers=centers)


class Statistics(NamedTuple):
    """Means and variances, for batch and group normalization.

    A mean is `center + offset`. The center is near it and has no gradient, so the offset is small.
    That keeps a small spread around a large mean, and spares the gradient a pass over the input.
    """

    center: Tensor
    offset: Tensor
    variance: Tensor

    @staticmethod
    def of(x: Tensor, axes: Sequence[int]) -> Statistics:
        """The statistics of `x` over `axes`, which keep a size of 1."""
        center = elementwise.stop_gradient(reductions.mean(x, axes, keepdims=True))
        # If the two sums shared one difference, it would be stored.
        offset = -reductions.mean(center - x, axes, keepdims=True)
        squares = reductions.mean(elementwise.square(x - center), axes, keepdims=True)
        excess = elementwise.square(offset)
        variance = squares - elementwise.where(elementwise.isfinite(excess), excess, 0)
        return Statistics(center, offset, elementwise.where(variance < 0, 0, variance))

    def reshaped(self, shape: Sequence[Any]) -> Statistics:
        return Statistics(*(views.reshape(x, shape) for x in self))

    def merged(self, axis: int) -> Statistics:
        """The statistics of the union of the equally large sets along `axis`."""
        center = reductions.mean(self.center, axis, keepdims=True)
        means = (self.center - center) + self.offset
        offset = reductions.mean(means, axis, keepdims=True)
        variances = self.variance + elementwise.square(means - offset)
        return Statistics(center, offset, reductions.mean(variances, axis, keepdims=True))

    def refined(self) -> Statistics:
        """The same statistics, with the center as near to the mean as the dtype allows."""
        center = elementwise.stop_gradient(self.center + self.offset)
        return Statistics(center, self.offset - (center - self.center), self.variance)

    def normalize(self, x: Tensor, eps: float, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        """`(x - mean) / sqrt(variance + eps) * scale + bias`."""
        factor = (1 if scale is None else scale) / elementwise.sqrt(self.variance + eps)
        return (x - self.center) * factor + ((0 if bias is None else bias) - self.offset * factor)
