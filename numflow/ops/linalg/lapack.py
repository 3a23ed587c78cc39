"""The ops that LAPACK computes, on stacks of matrices that all have the same batch axes.

They have no expansion, so every device must offer them. One that can fail has a last result, the
status of each matrix: 0, `NOT_FINITE`, or LAPACK's `info`. `checked` turns that into an error. The
references call the same routines as the CPU's kernels, and are what CUDA runs on the host.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numflow._arguments import optional_name
from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import call, call_all, sibling
from numflow.graph.core import Tensor
from numflow.graph.op import RESULT, DTypeRule, Kind, Op, expect
from numflow.graph.shapes import Shape, Size
from numflow.ops import batching, onnx, sources, stored
from numflow.ops.linalg.diagonal import largest, offsets, shorter_side, turned
from numflow.ops.math import elementwise
from numflow.ops.math.elementwise import where
from numflow.ops.shape import views

NOT_FINITE = -1
# For each op, a function from arrays and attributes to a list of all its results.
ON_ARRAYS: dict[Op, Callable[..., list[Array]]] = {}

# LAPACK counts in 32 bits: a matrix's elements, and the SVD's working memory of over 4 n².
_MOST_ELEMENTS, _LARGEST_SPECTRUM = 2**31 - 1, 23_000
_EQUAL_ULPS = 16  # Of the largest eigenvalue. Eigenvalues that are closer count as repeated.


def checked(what: str, name: str | None, status: Tensor, complaint: str | None) -> Tensor:
    """True for each matrix. Fails the run for NaN, and with a `complaint` for any other status."""
    which = ", at index {value} of its flattened batch" if status.ndim else ""
    index = sources.iota(sources.shape(status), status.graph) if status.ndim else 0
    label = f"{optional_name(name) or what}/check"
    message = f"failed: {what} got a matrix that holds NaN or infinity{which}"
    ok = elementwise.require(status != NOT_FINITE, message, index, name=label)
    if complaint is None:
        return ok
    message = f"failed: {what} got a matrix {complaint}{which}"
    return ok & elementwise.require(status <= 0, message, index, name=label)


def once_checked(ok: Tensor, x: Tensor, name: str | None = None) -> Tensor:
    """`x`, such that whatever needs it or its gradient runs the checks behind `ok`."""
    return where(ok[(..., *[None] * (x.ndim - ok.ndim))], x, 0, name=name)


# Shapes.


def _matrix(a: Shape) -> Size:
    k = shorter_side(a)
    is_small = max(shapes.product(a[-2:]) or 0, *(size or 0 for size in a[-2:])) <= _MOST_ELEMENTS
    expect(is_small, "matrices of fewer than 2**31 elements")
    return k


def square(a: Shape) -> Shape:
    """The shape of a stack of square matrices, with the size that either of its sides gives."""
    _matrix(a)
    n = shapes.same(a[-2], a[-1], ", and the matrix must be square")
    return (*a[:-2], n, n)


def same_sizes(*given: Shape) -> Shape:
    """The one shape that all of `given` must be."""
    expect(len(set(map(len, given))) == 1, "the same batch axes in all inputs")
    return tuple(functools.reduce(shapes.same, sizes) for sizes in zip(*given, strict=True))


def _solution(a: Shape, b: Shape) -> Shape:
    _matrix(b)
    return (*same_sizes(square(a)[:-1], b[:-1]), b[-1])


def _lu_solve_shape(a: Shape, factors: Shape, pivots: Shape, b: Shape, transposed: bool) -> Shape:
    same_sizes(square(a), factors)
    same_sizes(a[:-1], pivots)
    return _solution(a, b)


def _spectrum(a: Shape) -> Shape:
    k = _matrix(a)
    expect((k or 0) <= _LARGEST_SPECTRUM, f"a side of at most {_LARGEST_SPECTRUM:,}")
    return (*a[:-2], k)


def _basis(a: Shape, axis: int, full: bool) -> Size:
    """How many vectors a basis has, for the columns (-2) or the rows (-1) of `a`."""
    k = _matrix(a)
    _matrix((a[axis], count := a[axis] if full else k))
    return count


def _qr_shapes(a: Shape, full: bool) -> tuple[Shape, ...]:
    k = _basis(a, -2, full)
    return (*a[:-1], k), (*a[:-2], k, a[-1]), a[:-2]


def _svd_shapes(a: Shape, full: bool) -> tuple[Shape, ...]:
    left, right = _basis(a, -2, full), _basis(a, -1, full)
    return (*a[:-1], left), _spectrum(a), (*a[:-2], right, a[-1]), a[:-2]


# References, for one matrix that is not empty.


def _routine(name: str, a: Array) -> Any:
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(name, dtype=a.dtype)


def _cholesky(a: Array) -> Any:
    return (found := _routine("potrf", a)(a.T))[0].T, found[1]


def _triangular(a: Array, b: Array, lower: bool, transposed: bool) -> Any:
    return _routine("trtrs", a)(a, b, lower=lower, trans=transposed)


def _lu(a: Array) -> Any:
    factors, pivots, info = _routine("getrf", a)(a)
    return factors.T, pivots + 1, info


def _lu_solve(a: Array, factors: Array, pivots: Array, b: Array, transposed: bool) -> Any:
    swaps = np.clip(pivots, 1, len(a)) - 1
    return _routine("getrs", a)(factors.T, swaps, b, trans=transposed)[:1]


def _qr(a: Array, full: bool) -> Any:
    from scipy.linalg import qr

    return *qr(a, mode="full" if full else "economic", check_finite=False), 0


def _eigh(a: Array) -> Any:
    return _routine("syevd", a)(a, lower=True)


def _svd(a: Array, full: bool) -> Any:
    work, _ = _routine("gesdd_lwork", a)(*a.shape, full_matrices=full)
    least = int(work * (1 + 1e-6))  # LAPACK has rounded it to a float.
    return _routine("gesdd", a)(a, full_matrices=full, lwork=min(least, _MOST_ELEMENTS))


# Gradients.


def _lower(x: Tensor, last: int = 0) -> Tensor:
    """`x` with zeros to the right of the diagonal `last`."""
    return where(offsets(x) <= last, x, 0)


def _folded(dx: Tensor) -> Tensor:
    """The gradient for a lower triangle, from that for the symmetric matrix that it stands for."""
    return _lower(dx + where(offsets(dx) < 0, turned(dx), 0))


def first_columns(x: Tensor, like: Tensor) -> Tensor:
    """`x`, cut or padded with zeros to as many columns as `like` has."""
    if x.shape[-1] == like.shape[-1] is not None:
        return x
    return x @ (sources.positions(x, -1)[:, None] == sources.positions(like, -1)).astype(x.dtype)


def _substituted(a: Tensor, b: Tensor, lower: bool, transposed: bool) -> Tensor:
    return call(SOLVE_TRIANGULAR, a, b, lower=lower, transposed=transposed, result=0)


def _cholesky_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    product = turned(y) @ dy
    half = _lower(where(offsets(product) == 0, product * 0.5, product))
    return _folded(_substituted(y, turned(_substituted(y, half, True, True)), True, True))


def _for_matrix(db: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """The gradient for the matrix of a system, from that for its right side and its solution."""
    return -(x @ turned(db) if transposed else db @ turned(x))


def _triangular_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    lower, transposed = y.attrs["lower"], y.attrs["transposed"]
    db = _substituted(y.inputs[0], dy, lower, not transposed)
    if i == 1:
        return db
    da = _for_matrix(db, y, transposed)
    return _lower(da) if lower else where(offsets(da) >= 0, da, 0)


def _lu_solve_grad(dy: Tensor, y: Tensor, i: int) -> Tensor | None:
    if i == 1:  # The gradient for the matrix includes all that passes through its factors.
        return None
    db = call(LU_SOLVE, *y.inputs[:3], dy, transposed=not y.attrs["transposed"])
    return db if i == 3 else _for_matrix(db, y, y.attrs["transposed"])


def _reduced_gradient(dy: Tensor, basis: Tensor, first: Tensor) -> Tensor:
    """The gradient for `first`, the leading columns of a full `basis`, from that for all of it.

    The other columns are any basis of the rest of the space, so a loss can depend only on their
    span. That span turns as `first` does.
    """
    others = where(sources.positions(dy, -1) >= sources.size_of(first, -1), dy, 0)
    return first_columns(dy, first) - basis @ (turned(others) @ first)


def _qr_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    [a], q, r, is_q = y.inputs, sibling(y, 0), sibling(y, 1), y.attrs[RESULT] == 0
    if y.attrs["full"]:
        like = call(QR, a, full=False, result=0)  # Only its shape is used, so it is never computed.
        basis, q, r = q, first_columns(q, like), turned(first_columns(turned(r), like))
        dy = _reduced_gradient(dy, basis, q) if is_q else turned(first_columns(turned(dy), like))
    turn = turned(q) @ dy if is_q else -(dy @ turned(r))
    skew = _lower(turn - turned(turn), -1)
    right = dy + q @ (skew - turn) if is_q else q @ skew
    solved, status = call_all(
        SOLVE_TRIANGULAR, first_columns(r, q), turned(right), lower=False, transposed=False
    )
    ok = checked("qr", None, status, "whose columns are dependent, where it has no gradient")
    da = first_columns(turned(once_checked(ok, solved)), a)
    return da if is_q else da + q @ dy


def resolution(values: Tensor) -> Tensor:
    """For each matrix, the gap up to which its eigenvalues or singular `values` count as equal."""
    return _EQUAL_ULPS * float(np.finfo(values.dtype).eps) * largest(abs(values))


def _inverted(gaps: Tensor, values: Tensor) -> Tensor:
    """The reciprocals of matrices of `gaps`, with 0 for those within the rounding of `values`."""
    is_apart = abs(gaps) > resolution(values)[..., None, None]
    return where(is_apart, 1 / where(is_apart, gaps, 1), 0)


def _eigh_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    values, vectors = sibling(y, 0), sibling(y, 1)
    if y.attrs[RESULT] == 0:
        return _folded((vectors * dy[..., None, :]) @ turned(vectors))
    gaps = values[..., None, :] - values[..., None]
    return _folded(vectors @ (_inverted(gaps, values) * (turned(vectors) @ dy)) @ turned(vectors))


def _svd_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    s, number = sibling(y, 1), y.attrs[RESULT]
    basis, other = sibling(y, 0), turned(sibling(y, 2))
    if number == 2:  # The right vectors are the left ones of the transpose.
        basis, other, dy = other, basis, turned(dy)
    u, v = (first_columns(x, s) if y.attrs["full"] else x for x in (basis, other))
    if number == 1:
        return (u * dy[..., None, :]) @ turned(v)
    dy = _reduced_gradient(dy, basis, u) if y.attrs["full"] else dy
    row, column, turn = s[..., None, :], s[..., None], turned(u) @ dy
    # At repeated values only the first term is lost, which cancels in such results as u @ vh.
    weights = (_inverted(row - column, s) + _inverted(row + column, s)) * 0.5
    left = u @ (weights * (turn - turned(turn)))
    if u.shape[-1] is None or u.shape[-1] != u.shape[-2]:
        left += (dy - u @ turn) * _inverted(row, s)
    return v @ turned(left) if number == 2 else left @ turned(v)


def _batch(b: batching.Batch) -> Tensor:
    """The rule for vmap. If only the right side of a system varies, it just gets more columns."""
    *shared, right = b.inputs
    if not shared or any(b.is_batched[:-1]):
        return batching.leading(b)
    count, *sizes, width = sources.shape(right)
    columns = views.reshape(batching.move(right, 0, len(sizes)), (*sizes, count * width))
    result = b.apply([*shared, columns])
    if b.y.attrs.get(RESULT):
        return batching.repeated(result, b.size)
    return batching.move(views.reshape(result, (*sizes, count, width)), len(sizes), 0)


def _define(
    name: str,
    dtypes: str,
    shape: Callable[..., Any],
    one: Callable[..., Any],
    grad: Callable[..., Any] | None,
    operations: float,
    *flags: str,
) -> Op:
    """Defines an op from `one`, its reference for one matrix.

    `operations` is its cost, in units of the matrix's elements times its shorter side, or times
    the columns of a right side.
    """
    rule = DTypeRule.parse(dtypes := f"{dtypes}, T: float")
    is_single = len(rule.results) == 1

    def on_arrays(a: Array, *others: Array, **attrs: Any) -> list[Array]:
        sizes = shape(a.shape, *(x.shape for x in others), **attrs)
        results = [
            np.zeros(size, a.dtype if kind == "T" else kind)
            for size, kind in zip([sizes] if is_single else sizes, rule.results, strict=True)
        ]
        if op in (CHOLESKY, EIGH, SOLVE_TRIANGULAR):
            a = np.tril(a) if attrs.get("lower", True) else np.triu(a)
        for i in np.ndindex(a.shape[:-2]):
            if not (is_single or np.isfinite(a[i]).all()):
                results[-1][i] = NOT_FINITE
            elif a[i].size:
                for result, value in zip(
                    results, one(a[i], *(x[i] for x in others), **attrs), strict=True
                ):
                    result[i] = value
            else:  # The full basis for an empty matrix is the identity.
                for result in (x for x in results if x.ndim == a.ndim):
                    result[i] = np.eye(*result.shape[-2:])
        return results

    def cost(result: Any, a: Any, *others: Any) -> int:
        return int(
            operations * np.prod(a, dtype=float) * (others[-1][-1] if others else min(a[-2:]))
        )

    attributes = dict.fromkeys(flags, stored.flag)
    op = Op(
        name,
        Kind.COMPOSITE,
        shape,
        (lambda *arrays, **attrs: on_arrays(*arrays, **attrs)[0]) if is_single else on_arrays,
        grad,
        dtypes,
        attributes,
        onnx=onnx.unsupported,
        cost=cost,
        batch=_batch,
    )
    ON_ARRAYS[op] = on_arrays
    return op


# The lower factor of the symmetric matrix that has the input's lower triangle.
CHOLESKY: Op = _define(
    "cholesky", "T -> T int64", lambda a: (square(a), a[:-2]), _cholesky, _cholesky_grad, 1 / 3
)
SOLVE_TRIANGULAR: Op = _define(
    "solve_triangular",
    "T T -> T int64",
    lambda a, b, lower, transposed: ((x := _solution(a, b)), x[:-2]),
    _triangular,
    _triangular_grad,
    1,
    "lower",
    "transposed",
)
# Both factors in one transposed matrix, and the row, from 1, that each row was swapped with.
LU = _define(
    "lu", "T -> T int32 int64", lambda a: (square(a), square(a)[:-1], a[:-2]), _lu, None, 2 / 3
)
# It takes a matrix, which only receives the gradient, its two results of `LU`, and a right side.
LU_SOLVE: Op = _define(
    "lu_solve", "T T int32 T -> T", _lu_solve_shape, _lu_solve, _lu_solve_grad, 2, "transposed"
)
QR: Op = _define("qr", "T -> T T int64", _qr_shapes, _qr, _qr_grad, 4, "full")
# The eigenvalues and eigenvectors of the symmetric matrix that has the input's lower triangle.
EIGH: Op = _define(
    "eigh",
    "T -> T T int64",
    lambda a: (_spectrum(square(a)), square(a), a[:-2]),
    _eigh,
    _eigh_grad,
    9,
)
SVD = _define("svd", "T -> T T T int64", _svd_shapes, _svd, _svd_grad, 22, "full")
