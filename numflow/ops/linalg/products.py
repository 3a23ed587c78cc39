"""The array API's products and rearrangements of vectors and matrices, in other ops."""

from __future__ import annotations

import string
from collections.abc import Iterable
from typing import Any

from numflow.graph import shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL
from numflow.graph.op import expect
from numflow.ops import sources
from numflow.ops.linalg.diagonal import main_diagonal, shorter_side
from numflow.ops.linalg.einsum import einsum
from numflow.ops.math import elementwise, reductions
from numflow.ops.shape import slicing, views


def _sized(x: Tensor, axis: int, size: int | None) -> Tensor:
    """`x`, which fails the run unless `axis` has `size`, if that is known and its own is not."""
    if size is None or x.shape[axis] is not None:
        return x
    sizes = list(sources.shape(x))
    sizes[axis] = size
    return views.broadcast_to(x, sizes)


def _matched(a: Tensor, b: Tensor, pairs: Iterable[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """`a` and `b`, of which each pair of axes must have one size. A size of 1 is no exception."""
    for i, j in pairs:
        size = shapes.same(a.shape[i], b.shape[j])
        a, b = _sized(a, i, size), _sized(b, j, size)
    return a, b


def _as_last(x: Tensor, axis: int) -> Tensor:
    axis = shapes.one_axis(axis, x.ndim)
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    return x if axis == x.ndim - 1 else views.transpose(x, order)


def matrix_transpose(x: Any, /, *, name: str | None = None) -> Tensor:
    """`x` with its last two axes exchanged."""
    x = sources.as_tensor(x)
    with checking("matrix_transpose", name, x):
        shorter_side(x.shape)
    return views.swapaxes(x, -1, -2, name=name)


def _diagonal(what: str, x: Any, offset: int, name: str | None) -> Tensor:
    x = sources.as_tensor(x)
    with checking(what, name, x):
        shorter_side(x.shape)
        offset = shapes.whole(offset, "offset")
    return main_diagonal(x[..., max(-offset, 0) :, max(offset, 0) :] if offset else x)


def diagonal(x: Any, /, *, offset: int = 0, name: str | None = None) -> Tensor:
    """The diagonal of each matrix, or that `offset` places to the right of it."""
    return sources.named(_diagonal("diagonal", x, offset, name), name)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None, name: str | None = None) -> Tensor:
    """The sum of each matrix's `diagonal`, which is first cast to `dtype` if that is given."""
    terms = _diagonal("trace", x, offset, name)
    if dtype is None:
        return reductions.sum(terms, -1, name=name)
    return elementwise.cast(reductions.sum(terms.astype(dtype), -1), dtype, name=name)


def outer(x1: Any, x2: Any, /, *, name: str | None = None) -> Tensor:
    """The matrix of all products of an element of the vector `x1` and one of the vector `x2`."""
    a, b = elementwise.promote("outer", x1, x2)
    with checking("outer", name, a, b):
        expect(a.ndim == b.ndim == 1, "two vectors")
    return elementwise.multiply(a[:, None], b, name=name)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, name: str | None = None) -> Tensor:
    """The dot products of the vectors along `axis`. The other axes broadcast."""
    a, b = elementwise.promote("vecdot", x1, x2)
    with checking("vecdot", name, a, b):
        a, b = _matched(_as_last(a, axis), _as_last(b, axis), [(-1, -1)])
        shapes.broadcast(a.shape, b.shape)
    return elementwise.cast(reductions.sum(a * b, -1), a.dtype, name=name)


def cross(x1: Any, x2: Any, /, *, axis: int = -1, name: str | None = None) -> Tensor:
    """The cross products of the vectors of size 3 along `axis`. The other axes broadcast."""
    a, b = elementwise.promote("cross", x1, x2)
    with checking("cross", name, a, b):
        a, b = (_sized(_as_last(x, axis), -1, 3) for x in (a, b))
        expect(a.shape[-1] == b.shape[-1] == 3 and a.dtype != BOOL, "vectors of 3 numbers")
        shapes.broadcast(a.shape, b.shape)
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return slicing.stack(parts, axis, name=name)


def tensordot(x1: Any, x2: Any, /, axes: Any = 2, *, name: str | None = None) -> Tensor:
    """The sum of products over some axes. The result has the others: those of `x1`, then of `x2`.

    `axes` is a count, of the last axes of `x1` and the first of `x2`, or a pair of lists of axes.
    """
    a, b = elementwise.promote("tensordot", x1, x2)
    with checking("tensordot", name, a, b):
        if not isinstance(axes, tuple | list):
            count = shapes.whole(axes, "axes")
            expect(
                0 <= count <= min(a.ndim, b.ndim), f"a count of axes that both have, not {count}"
            )
            axes = range(-count, 0), range(count)
        expect(len(axes) == 2, "a count of axes, or a pair of lists of them")
        left, right = (
            shapes.many_axes(shapes.as_tuple(own), x.ndim)
            for own, x in zip(axes, (a, b), strict=True)
        )
        expect(len(left) == len(right), "as many axes of the one as of the other")
        expect(a.ndim + b.ndim - len(left) <= len(string.ascii_letters), "fewer axes")
        a, b = _matched(a, b, zip(left, right, strict=True))
    letters = iter(string.ascii_letters)
    first = [next(letters) for _ in a.shape]
    second = [first[left[right.index(i)]] if i in right else next(letters) for i in range(b.ndim)]
    kept = [x for x in first if x not in second] + [x for x in second if x not in first]
    return einsum(f"{''.join(first)},{''.join(second)}->{''.join(kept)}", a, b, name=name)
