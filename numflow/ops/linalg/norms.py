"""Norms of vectors and matrices. No step overflows or underflows unless the norm itself does."""

from __future__ import annotations

import math
import numbers
from typing import Any

from numflow.graph import shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT32, FLOAT64
from numflow.graph.op import expect
from numflow.ops import sources
from numflow.ops.linalg.diagonal import largest
from numflow.ops.linalg.factorizations import singular_values
from numflow.ops.math import elementwise, reductions
from numflow.ops.math.elementwise import where
from numflow.ops.shape import views

Axes = tuple[int, ...]

_MATRIX_ORDERS = "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf


def _largest(x: Tensor, axes: Axes) -> Tensor:
    """The largest over `axes`, which are kept, of numbers that are not negative; 0 for none."""
    if all(x.shape[axis] for axis in axes):
        return reductions.max(x, axes, keepdims=True)
    for axis in sorted(axes, key=lambda axis: not x.shape[axis]):
        if x.shape[axis]:
            x = reductions.max(x, axis, keepdims=True)
        else:
            x = views.swapaxes(largest(views.swapaxes(x, axis, -1))[..., None], axis, -1)
    return x


def _root(total: Tensor, order: float) -> Tensor:
    """`total ** (1 / order)`, but 0 at 0, with derivatives of 0 there."""
    safe = where(total == 0, 1, total)
    return where(total == 0, 0, elementwise.sqrt(safe) if order == 2 else safe ** (1 / order))


def _length(x: Tensor, axes: Axes) -> Tensor:
    if x.dtype == FLOAT32:  # The square of any float32 fits in a float64.
        squares = elementwise.square(x.astype(FLOAT64))
        return _root(reductions.sum(squares, axes, keepdims=True), 2).astype(FLOAT32)
    size = reductions.sum(abs(elementwise.stop_gradient(x)), axes, keepdims=True)
    tiny = sources.scalar(2.0**-600, FLOAT64, x.graph)  # A power of 2 changes no digit.
    scale = where(size > 1e100, tiny, where(size < 1e-100, 1 / tiny, 1))
    return _root(reductions.sum(elementwise.square(x * scale), axes, keepdims=True), 2) / scale


def _vector_norm(x: Tensor, axes: Axes, order: float) -> Tensor:
    if order == 2:
        return _length(x, axes)
    if order in (0, 1):
        return reductions.sum(abs(x) if order else (x != 0).astype(x.dtype), axes, keepdims=True)
    sizes = abs(x) if math.isinf(order) else abs(x).astype(FLOAT64)
    extreme = _largest(sizes, axes) if order > 0 else reductions.min(sizes, axes, keepdims=True)
    if math.isinf(order):
        return extreme
    # Where the extreme is 0, infinite or NaN, it is the norm.
    is_usual = (extreme > 0) & (extreme < math.inf)
    scale = elementwise.stop_gradient(where(is_usual, extreme, 1))
    counts = is_usual & (sizes > 0)
    powers = where(counts, (where(counts, sizes, scale) / scale) ** order, 0)
    total = reductions.sum(powers, axes, keepdims=True)
    return where(is_usual, _root(total, order) * scale, extreme).astype(x.dtype)


def _matrix_norm(what: str, name: str | None, x: Tensor, axes: Axes, order: Any) -> Tensor:
    if order == "fro":
        return _length(x, axes)
    if order in ("nuc", 2, -2):
        others = (axis for axis in range(x.ndim) if axis not in axes)
        values = singular_values(what, name, views.transpose(x, (*others, *axes)))
        order = 1 if order == "nuc" else order * math.inf
        return views.expand_dims(_vector_norm(values, (x.ndim - 2,), order)[..., 0], axes)
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    return _vector_norm(_vector_norm(x, (summed,), 1), (compared,), order * math.inf)


def _norm(
    what: str, x: Any, axis: Any, order: Any, keepdims: bool, name: str | None, of_matrix: bool
) -> Tensor:
    [x] = elementwise.promote(what, x, kinds="f")
    with checking(what, name, x):
        axes = shapes.many_axes(axis, x.ndim)
        is_number = isinstance(order, numbers.Real) and order == order
        if of_matrix:
            is_known = (is_number or isinstance(order, str)) and order in _MATRIX_ORDERS
            expect(is_known, f"an ord among {_MATRIX_ORDERS} for a matrix, not {order!r}")
        else:
            expect(is_number, f"a number as the ord of a vector, not {order!r}")
    order = float(order) if is_number else order
    y = _matrix_norm(what, name, x, axes, order) if of_matrix else _vector_norm(x, axes, order)
    return sources.named(y, name) if keepdims else views.squeeze(y, axes, name=name)


def vector_norm(
    x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2, name: str | None = None
) -> Tensor:
    """The norm `sum(abs(x) ** ord) ** (1 / ord)` over `axis`: one, several, or by default all.

    `ord=0` counts what is not zero, and an infinite one gives the largest or smallest size.
    """
    return _norm("vector_norm", x, axis, ord, keepdims, name, of_matrix=False)


def matrix_norm(
    x: Any, /, *, keepdims: bool = False, ord: float | str = "fro", name: str | None = None
) -> Tensor:
    """The norm of each matrix: by default the root of its sum of squares.

    `ord` 1, 2 and infinity give the largest sum of a column, singular value, and sum of a row, and
    their negatives give the smallest. "nuc" is the sum of the singular values.
    """
    return _norm("matrix_norm", x, (-2, -1), ord, keepdims, name, of_matrix=True)


def norm(
    x: Any,
    ord: float | str | None = None,
    axis: Any = None,
    keepdims: bool = False,
    *,
    name: str | None = None,
) -> Tensor:
    """NumPy's `norm`: `vector_norm` over one axis, and `matrix_norm` over two.

    With neither `ord` nor `axis`, it is the root of the sum of all squares.
    """
    [x] = elementwise.promote("norm", x, kinds="f")
    count = x.ndim if axis is None else len(shapes.as_tuple(axis))
    with checking("norm", name, x):
        expect(count in (1, 2) or (ord is None and axis is None), "one axis or two")
    of_matrix = count == 2 and ord is not None
    return _norm("norm", x, axis, 2 if ord is None else ord, keepdims, name, of_matrix)
