"""A matrix product whose first factor has several axes for its rows and several for its columns.

That factor may have any strides, so a convolution multiplies its windows without copying them.
"""

from __future__ import annotations

import math
from typing import Any

from numflow import _memory
from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Shape
from numflow.ops import batching, onnx, sources, stored
from numflow.ops.linalg import matmul
from numflow.ops.shape import filling, views
from numflow.ops.stored import StoredNode


def _shape(a: Shape, b: Shape, summed: int) -> Shape:
    shapes.same(shapes.product(a[-summed:]), b[0])
    return (*a[:-summed], b[1])


def _reference(a: Array, b: Array, summed: int) -> Any:
    return a.reshape(*a.shape[:-summed], len(b)) @ b


def gradient_of_matrix(dy: Tensor, a: Tensor) -> Tensor:
    """The gradient for the matrix, with the summed axes of `a` in the place of its rows."""
    kept = dy.ndim - 1
    turned = views.transpose(a, (*range(kept, a.ndim), *range(kept)))
    return tensordot(turned, views.reshape(dy, (-1, dy.shape[-1])), kept)


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    a, b = y.inputs
    return views.reshape(gradient_of_matrix(dy, a) if i else dy @ b.T, sources.shape(y.inputs[i]))


def check_weights(weights: Tensor, rank: int) -> None:
    """Raises `Mismatch` unless the second factor has `rank` axes and a known width."""
    expect(weights.ndim == rank and weights.shape[-1] is not None, f"{rank} axes of weights")


def load_product(node: StoredNode) -> Tensor:
    """Loads a product, unless the table of offsets of its weights' rows would exhaust memory.

    The weights may be a view that takes no memory, so the file's size does not bound that table.
    """
    rows = math.prod(filter(None, node.inputs[1].shape[:-1]))
    _memory.require(32 * rows, lambda complaint: f"{node.model.source} {complaint}.")
    return node.build()


def _as_matmul(a: Tensor, matrix: Tensor, summed: int) -> Tensor:
    return views.reshape(a, (*sources.shape(a)[:-summed], sources.shape(matrix)[0])) @ matrix


def _batch(b: batching.Batch) -> Tensor:
    """With a matrix for each example, copies the first factor into a stack of matrices."""
    if not b.is_batched[1]:
        return b.apply(b.inputs)
    (a, matrices), summed, first = b.inputs, b.y.attrs["summed"], int(b.is_batched[0])
    sizes, kept = sources.shape(a), b.y.ndim - 1
    own = sizes[first : first + kept]
    with a.graph:
        [rows] = sources.shape(views.reshape(filling.zeros(own), -1))
    depth, old = sources.shape(matrices)[1], b.y.inputs[0]
    if old.op is views.TRANSPOSE and old.attrs["axes"][-1] < old.attrs["axes"][0]:
        # As in `gradient_of_matrix`, the summed axes come first in memory. Copy in that order.
        turned = batching.move(a, first + kept, first, summed)
        left = views.swapaxes(views.reshape(turned, (*sizes[:first], depth, rows)), -1, -2)
    else:
        left = views.reshape(a, (*sizes[:first], rows, depth))
    return views.reshape(left @ matrices, (b.size, *own, matrices.shape[-1]))


TENSORDOT = Op(
    "tensordot",
    Kind.MATMUL,
    _shape,
    _reference,
    _grad,
    dtypes="T T -> T, T: float",
    attributes={"summed": lambda value, xs: stored.checked_integer(value, 1, xs[0].ndim - 1)},
    check=lambda a, b, summed: check_weights(b, 2),
    load=load_product,
    onnx=onnx.rewritten(_as_matmul),
    cost=matmul.cost,
    rows=lambda y: (True, False),
    batch=_batch,
)


def tensordot(a: Tensor, b: Tensor, summed: int) -> Tensor:
    """The last `summed` axes of `a`, flattened, times the matrix `b`, whose width is known."""
    return apply(TENSORDOT, [a, b], a.dtype, summed=summed)
