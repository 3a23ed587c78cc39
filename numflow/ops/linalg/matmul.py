"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numflow.graph import shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Mismatch, Shape
from numflow.ops import batching, onnx, sources
from numflow.ops.math import elementwise
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import views


def _shape(a: Shape, b: Shape) -> Shape:
    shapes.same(a[-1], b[-2])
    return (*shapes.broadcast(a[:-2], b[:-2]), a[-2], b[-1])


def is_tall(y: Tensor) -> bool:
    """Whether `y` is a stack of matrices times one matrix, which runs as a single product."""
    return y.op is MATMUL and y.ndim > 2 and y.inputs[1].ndim == 2 and all(y.inputs[1].shape)


def tall(x: Tensor) -> Tensor:
    """Reshapes a stack of matrices into one tall matrix."""
    return views.reshape(x, (-1, sources.shape(x)[-1]))


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    a, b = y.inputs
    if i == 1 and is_tall(y):  # One large product is faster than a sum of many.
        return tall(a).T @ tall(dy)
    return dy @ views.swapaxes(b, -1, -2) if i == 0 else views.swapaxes(a, -1, -2) @ dy


def _batch(b: batching.Batch) -> Tensor:
    """A stack of products, or a single one if the examples are vectors and share a matrix."""
    left, right = b.aligned(0), b.aligned(1)
    if b.y.ndim == 2 and not b.is_batched[1] and left.shape[1] == 1:
        return views.expand_dims(views.squeeze(left, 1) @ right, 1)
    if b.y.ndim == 2 and not b.is_batched[0] and right.shape[2] == 1:
        return views.expand_dims(views.squeeze(right, 2) @ left.T, 2)
    return b.apply([left, right])


def cost(result: Sequence[int], a: Sequence[int], b: Sequence[int]) -> int:
    """The `cost` of a matrix product: a multiplication and an addition for each term."""
    return 2 * math.prod(result) * b[-2]


def _onnx(b: OnnxBuilder, y: Tensor, *names: str) -> str:
    onnx.forbid_broadcasting(b, y, stop=-2)
    return onnx.operator("MatMul")(b, y, *names)


MATMUL = Op(
    "matmul",
    Kind.MATMUL,
    _shape,
    np.matmul,
    _grad,
    dtypes="T T -> T, T: number",
    onnx=_onnx,
    cost=cost,
    rows=lambda y: (True, False) if y.ndim == 2 else views.broadcast_rows(y),
    # A product with one term becomes a multiplication, which fuses with other maps.
    expand=lambda a, b: a * b if a.shape[-1] == b.shape[-2] == 1 else None,
    batch=_batch,
)


def matmul(a: Any, b: Any, *, name: str | None = None) -> Tensor:
    """The matrix product over the last two axes; the others broadcast. Vectors are as in NumPy."""
    a, b = elementwise.promote("matmul", a, b)
    with checking("matmul", name, a, b):
        if not a.ndim or not b.ndim:
            raise Mismatch("a scalar is not a matrix; use *")
        _shape(a.shape if a.ndim > 1 else (1, *a.shape), b.shape if b.ndim > 1 else (*b.shape, 1))
    if a.dtype == BOOL:
        return elementwise.greater(a.astype(INT64) @ b.astype(INT64), 0, name=name)
    if b.ndim == 1:
        return views.squeeze(a @ views.expand_dims(b, 1), -1, name=name)
    if a.ndim == 1:
        return views.squeeze(views.expand_dims(a, 0) @ b, -2, name=name)
    return apply(MATMUL, [a, b], a.dtype, name)
