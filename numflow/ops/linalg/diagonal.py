"""The main diagonal of a stack of matrices, as a view, and what else matrix formulas share."""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Dynamic, Shape, Size
from numflow.ops import batching, sources
from numflow.ops.math import elementwise, reductions
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import filling, padding, selection, views


def shorter_side(x: Shape) -> Size:
    """The smaller of a matrix's two sizes."""
    expect(len(x) > 1, "a matrix, or a stack of them")
    m, n = x[-2:]
    if m is None or n is None:
        return None
    return Dynamic(min(m, n)) if Dynamic in (type(m), type(n)) else min(m, n)


def turned(x: Tensor) -> Tensor:
    """Each matrix's transpose."""
    return views.swapaxes(x, -1, -2)


def offsets(x: Tensor) -> Tensor:
    """For each element of a matrix of `x`, how far it lies to the right of the diagonal."""
    return sources.positions(x, -1) - sources.positions(x, -2)


def identity_like(x: Tensor) -> Tensor:
    """One matrix of the size of those of `x`, with ones on its diagonal."""
    return (offsets(x) == 0).astype(x.dtype)


def largest(x: Tensor) -> Tensor:
    """The largest along the last axis, of numbers that are not negative. It is 0 for none."""
    if not x.shape[-1]:
        x = padding.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)])
    return reductions.max(x, -1)


def _view(strides: Shape, result: Shape, x: Shape) -> Any:
    down, across = strides[-2:]
    return 0, (*strides[:-2], None if down is None or across is None else down + across)


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    [x] = y.inputs
    if y.shape[-1] is None or y.shape[-1] != x.shape[-2]:  # The last rows may miss the diagonal.
        with y.graph:
            rows = filling.zeros(sources.shape(x)[:-1], dy.dtype)
        dy = selection.scatter_add(rows, sources.positions(dy, -1), dy, -1)
    return elementwise.where(offsets(x) == 0, dy[..., None], 0)


def _onnx(b: OnnxBuilder, y: Tensor, _: str) -> str:
    [x] = y.inputs
    rows = reductions.sum(elementwise.where(offsets(x) == 0, x, 0), -1).astype(x.dtype)
    return b.op("Slice", b.name(rows), b.constant([0]), b.size(x, x.ndim - 1), b.constant([-1]))


DIAGONAL = Op(
    "diagonal",
    Kind.VIEW,
    lambda x: (*x[:-2], shorter_side(x)),
    lambda x: np.diagonal(x, 0, -2, -1),
    _grad,
    dtypes="T -> T",
    onnx=_onnx,
    rows=lambda y: (y.ndim > 1,),
    view=_view,
    batch=batching.leading,
)


def main_diagonal(x: Tensor, name: str | None = None) -> Tensor:
    return apply(DIAGONAL, [x], x.dtype, name)
