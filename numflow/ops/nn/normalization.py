"""Scaling each vector along the last axis: a composite with a short gradient of its own."""

from __future__ import annotations

import numpy as np

from numflow._memory import Array
from numflow.graph.build import apply
from numflow.graph.op import Kind, Op
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.math import elementwise, reductions
from numflow.ops.math.scalars import chain


def _mean(x: Tensor) -> Tensor:
    return reductions.mean(x, -1, keepdims=True)


def _factors(x: Tensor, eps: float, centers: bool) -> tuple[Tensor, Tensor]:
    if not centers:
        return x, 1 / elementwise.sqrt(_mean(elementwise.square(x)) + eps)
    _, deviations, squares = reductions.moments(x, (x.ndim - 1,))
    return deviations, 1 / elementwise.sqrt(squares / sources.shape(x)[-1] + eps)


def _reference(x: Array, eps: float, centers: bool) -> Array:
    x = x - centers * x.sum(-1, keepdims=True) / x.shape[-1]
    return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps))


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    _, scale = _factors(y.inputs[0], **y.attrs)  # The compiler finds it in the forward pass.
    along = y * _mean(dy * y)
    return chain((dy - _mean(dy) if y.attrs["centers"] else dy) - along, scale)


NORMALIZE = Op(
    "normalize",
    Kind.COMPOSITE,
    lambda x, eps, centers: x,
    _reference,
    _grad,
    expand=lambda x, eps, centers: elementwise.multiply(*_factors(x, eps, centers)),
)


def normalize(x: Tensor, eps: float, centers: bool) -> Tensor:
    """`x / sqrt(mean(x²) + eps)` over the last axis. With `centers`, `x` first loses its mean."""
    return apply(NORMALIZE, [x], x.dtype, eps=eps, centers=centers)
