"""A matrix product whose first factor has several axes for its rows and several for its columns.

That factor may have any strides, so a convolution multiplies its windows where they are.
"""

from __future__ import annotations

from typing import Any

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Shape
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.shape import views


def _shape(a: Shape, b: Shape, summed: int) -> Shape:
    shapes.same(shapes.product(a[-summed:]), b[0])
    return (*a[:-summed], b[1])


def _reference(a: Array, b: Array, summed: int) -> Any:
    return a.reshape(*a.shape[:-summed], len(b)) @ b


def gradient_of_matrix(dy: Tensor, a: Tensor) -> Tensor:
    """It has the summed axes of `a` in the place of the matrix's rows."""
    kept = dy.ndim - 1
    turned = views.transpose(a, (*range(kept, a.ndim), *range(kept)))
    return tensordot(turned, views.reshape(dy, (-1, dy.shape[-1])), kept)


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    a, b = y.inputs
    return views.reshape(gradient_of_matrix(dy, a) if i else dy @ b.T, sources.shape(y.inputs[i]))


TENSORDOT = Op("tensordot", Kind.MATMUL, _shape, _reference, _grad, rows=lambda y: (True, False))


def tensordot(a: Tensor, b: Tensor, summed: int) -> Tensor:
    """The last `summed` axes of `a`, flattened, times the matrix `b`, whose width is known."""
    return apply(TENSORDOT, [a, b], a.dtype, summed=summed)
