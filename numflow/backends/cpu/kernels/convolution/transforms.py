"""The transforms of Winograd's algorithm F(m x m, 3 x 3), applied to vectors of channels.

A *tile* of m x m results is `A.T @ ((B.T @ x @ B) * (G @ w @ G.T)) @ A`, where `x` is the tile's
(m + 2) x (m + 2) inputs and `w` is the weights. That takes (m + 2)² products in place of 9 m².
The matrices evaluate and interpolate polynomials at 0, at pairs of points ±p, and at infinity.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numflow._memory import Array
from numflow.backends.llvm_ir.values import Value, fma

# By m. Two points whose product is near 1 round far less than the usual 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}


class Matrices(NamedTuple):
    """B.T, G and A. Each has a row for each point."""

    inputs: Array
    weights: Array
    results: Array


def matrices(side: int) -> Matrices:
    """The matrices for tiles of `side` x `side` results."""
    points = np.array([0, *(sign * p for p in _POINTS[side] for sign in (1, -1))])
    others = [np.delete(points, i) for i in range(len(points))]
    inputs = [[*np.poly(roots)[::-1], 0] for roots in others] + [[*np.poly(points)[::-1]]]
    scales = [np.prod(p - roots) for p, roots in zip(points, others, strict=True)] + [1]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Matrices(np.array(inputs), powers(3) / np.array(scales)[:, None], powers(side))


def transform(
    matrix: Array, load: Callable[[int, int], Value], store: Callable[[int, int, Value], None]
) -> None:
    """Emits `matrix @ x @ matrix.T`. `load` gives an element of `x` by its row and column."""
    size = matrix.shape[1]
    columns = [_times(matrix, [load(i, j) for i in range(size)]) for j in range(size)]
    for i, row in enumerate(zip(*columns, strict=True)):
        for j, value in enumerate(_times(matrix, row)):
            store(i, j, value)


def _times(matrix: Array, xs: Sequence[Value]) -> list[Value]:
    """`matrix @ xs`. The rows or the columns of the points ±p differ only in signs."""
    if len(matrix) < len(xs):  # The columns are the points.
        pairs = list(zip(xs[1:-1:2], xs[2::2], strict=True))
        even_and_odd = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return [
            _dot([row[0], *row[1:-1:2], row[-1]], [xs[0], *even_and_odd[i % 2], xs[-1]])
            for i, row in enumerate(matrix)
        ]
    results = [_dot(matrix[0], xs)]
    for row in matrix[1:-1:2]:
        scale = row[1::2][np.flatnonzero(row[1::2])[-1]]
        even, odd = _dot(row[::2], xs[::2]), _dot(row[1::2] / scale, xs[1::2])
        results += (_dot([1, sign * scale], [even, odd]) for sign in (1, -1))
    return [*results, _dot(matrix[-1], xs)]


def _dot(factors: Sequence[float] | Array, xs: Sequence[Value]) -> Value:
    """The sum of products, with no multiplication by 0, 1 or -1."""
    terms = sorted(((f, x) for f, x in zip(factors, xs, strict=True) if f), key=lambda t: t[0] != 1)
    (factor, total), *rest = terms
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else fma(x, factor, total)
    return total
