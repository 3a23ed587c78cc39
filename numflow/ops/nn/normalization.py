"""Layer and RMS normalization along the last axis: a composite op with a short gradient."""

from __future__ import annotations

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
