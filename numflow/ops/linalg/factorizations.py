"""Factorizations, and what follows from them: solutions, inverses, determinants and ranks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow._arguments import optional_name
from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import call, call_all, checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT64
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Mismatch, Shape, is_unit
from numflow.ops import batching, onnx, sources
from numflow.ops.linalg import lapack
from numflow.ops.linalg.diagonal import (
    identity_like,
    largest,
    main_diagonal,
    offsets,
    shorter_side,
    turned,
)
from numflow.ops.linalg.lapack import checked, once_checked
from numflow.ops.math import elementwise, reductions, scalars
from numflow.ops.math.elementwise import where
from numflow.ops.shape import views

_SINGULAR, _NO_CONVERGENCE = "that is singular", "for which LAPACK did not converge"


class EighResult(NamedTuple):
    """The result of `eigh`."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """The result of `qr`."""

    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    """The result of `slogdet`."""

    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    """The result of `svd`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _matrices(what: str, name: str | None, x: Any, rule: Callable[[Shape], Any]) -> Tensor:
    """`x` as a tensor of floats, whose shape `rule` accepts."""
    [matrices] = elementwise.promote(what, x, kinds="f")
    with checking(what, name, matrices):
        rule(matrices.shape)
    return matrices


def _part(name: str | None, role: str) -> str | None:
    return optional_name(name) and f"{name}/{role}"


def _is_wide_or_tall(x: Tensor) -> bool:
    """Whether the full factors may differ from the reduced ones."""
    return x.shape[-1] is None or x.shape[-1] != x.shape[-2]


def cholesky(x: Any, /, *, upper: bool = False, name: str | None = None) -> Tensor:
    """The lower triangular `L` with `L @ L.mT == x`, or its transpose.

    It reads only the lower triangle of `x`, or with `upper` the upper one. A matrix that is not
    positive definite fails the run.
    """
    x = _matrices("cholesky", name, x, lapack.square)
    lower, status = call_all(lapack.CHOLESKY, turned(x) if upper else x)
    ok = checked("cholesky", name, status, "that is not positive definite")
    return once_checked(ok, turned(lower) if upper else lower, name)


def qr(x: Any, /, *, mode: str = "reduced", name: str | None = None) -> QRResult:
    """`Q` with orthonormal columns and the upper triangular `R`, whose product is `x`.

    With `mode="complete"`, `Q` is square. The gradient needs the leading columns to be independent.
    """
    x = _matrices("qr", name, x, shorter_side)
    with checking("qr", name, x):
        expect(mode in ("reduced", "complete"), f"the mode 'reduced' or 'complete', not {mode!r}")
    q, r, status = call_all(lapack.QR, x, full=mode == "complete" and _is_wide_or_tall(x))
    ok = checked("qr", name, status, None)
    return QRResult(once_checked(ok, q, _part(name, "Q")), once_checked(ok, r, _part(name, "R")))


def _eigh(what: str, name: str | None, x: Any) -> list[Tensor]:
    *results, status = call_all(lapack.EIGH, _matrices(what, name, x, lapack.square))
    return [checked(what, name, status, _NO_CONVERGENCE), *results]


def eigh(x: Any, /, *, name: str | None = None) -> EighResult:
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors as columns.

    It reads only the lower triangle of `x`.
    """
    ok, *results = _eigh("eigh", name, x)
    pairs = zip(results, EighResult._fields, strict=True)
    return EighResult(*(once_checked(ok, y, _part(name, role)) for y, role in pairs))


def eigvalsh(x: Any, /, *, name: str | None = None) -> Tensor:
    """The ascending eigenvalues of a symmetric matrix, of which it reads the lower triangle."""
    ok, values, _ = _eigh("eigvalsh", name, x)
    return once_checked(ok, values, name)


def _svd(what: str, name: str | None, x: Any, full: bool = False) -> list[Tensor]:
    x = _matrices(what, name, x, shorter_side)
    *results, status = call_all(lapack.SVD, x, full=full and _is_wide_or_tall(x))
    ok = checked(what, name, status, _NO_CONVERGENCE)
    return [once_checked(ok, y) for y in results]


def svd(x: Any, /, *, full_matrices: bool = True, name: str | None = None) -> SVDResult:
    """The singular value decomposition: `x` is `U @ diag(S) @ Vh`, and `S` descends.

    Without `full_matrices`, `U` and `Vh` have only one vector for each singular value.
    """
    pairs = zip(_svd("svd", name, x, bool(full_matrices)), SVDResult._fields, strict=True)
    return SVDResult(*(sources.named(y, _part(name, role)) for y, role in pairs))


def svdvals(x: Any, /, *, name: str | None = None) -> Tensor:
    """The singular values, largest first."""
    return sources.named(singular_values("svdvals", name, x), name)


def singular_values(what: str, name: str | None, x: Any) -> Tensor:
    """`svdvals`, with errors that are about the function `what`."""
    return _svd(what, name, x)[1]


def _tolerance(what: str, name: str | None, x: Tensor, rtol: Any) -> Tensor:
    """For each matrix, the fraction of the largest singular value up to which others count as 0."""
    with x.graph:
        if rtol is None:
            longer = elementwise.maximum(*(sources.size_of(x, axis) for axis in (-1, -2)))
            rtol = longer.astype(x.dtype) * float(np.finfo(x.dtype).eps)
        tolerance = elementwise.cast(rtol, x.dtype)
    with checking(what, name, x, tolerance):
        expect(tolerance.ndim <= x.ndim - 2, "at most one rtol for each matrix")
        shapes.broadcast(tolerance.shape, x.shape[:-2])
    return views.broadcast_to(tolerance, sources.shape(x)[:-2])


def _is_kept(values: Tensor, rtol: Tensor) -> Tensor:
    return values > (rtol * largest(values))[..., None]


def matrix_rank(x: Any, /, *, rtol: Any = None, name: str | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest.

    By default `rtol` is the longer side times the dtype's epsilon.
    """
    x = _matrices("matrix_rank", name, x, shorter_side)
    rtol = _tolerance("matrix_rank", name, x, rtol)
    return reductions.sum(_is_kept(singular_values("matrix_rank", name, x), rtol), -1, name=name)


def _pinv_shape(a: Shape, rtol: Shape) -> Shape:
    shorter_side(a)
    return (*lapack.same_sizes(a[:-2], rtol), a[-1], a[-2])


def _pinv_expansion(a: Tensor, rtol: Tensor) -> Tensor:
    u, values, vh = _svd("pinv", None, a)
    is_kept = _is_kept(values, rtol)
    return turned(vh) @ (where(is_kept, 1 / where(is_kept, values, 1), 0)[..., None] * turned(u))


def _pinv_grad(dy: Tensor, y: Tensor, i: int) -> Tensor | None:
    """The gradient at constant rank. That through the SVD would be wrong at repeated values."""
    if i:
        return None
    a = y.inputs[0]
    if is_wide := (a.shape[-1] or np.inf) > (a.shape[-2] or np.inf):
        a, y, dy = map(turned, (a, y, dy))  # So that no product is a square of the longer side.
    columns, rows = turned(dy) @ (y @ turned(y)), turned(y) @ (y @ turned(dy))
    da = columns - a @ (y @ columns) + rows - rows @ (y @ a) - turned(y) @ (dy @ turned(y))
    return turned(da) if is_wide else da


PINV = Op(
    "pinv",
    Kind.COMPOSITE,
    _pinv_shape,
    lambda a, rtol: np.linalg.pinv(a, rtol),
    _pinv_grad,
    dtypes="T T -> T, T: float",
    onnx=onnx.unsupported,
    expand=_pinv_expansion,
    batch=batching.leading,
)


def pinv(x: Any, /, *, rtol: Any = None, name: str | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as 0.

    By default `rtol` is as in `matrix_rank`. The gradient takes those values to be exactly 0.
    """
    x = _matrices("pinv", name, x, shorter_side)
    return call(PINV, x, _tolerance("pinv", name, x, rtol), name=name)


# Systems of equations.


def _system(what: str, name: str | None, a: Any, b: Any) -> Sequence[Tensor]:
    a, b = elementwise.promote(what, a, b, kinds="f")
    with checking(what, name, a, b):
        expect(b.ndim, "a vector or matrices as the right side")
        shapes.same(lapack.square(a.shape)[-1], b.shape[-min(b.ndim, 2)])
        shapes.broadcast(a.shape[:-2], b.shape[:-2])
    return a, b


def _solved(solver: Callable[..., Tensor], parts: Sequence[Tensor], b: Tensor) -> Tensor:
    """`solver(*parts, b)` with the batch axes broadcast. The first of `parts` is the matrices."""
    a, sizes = parts[0], sources.shape(b)
    if b.ndim == 1:
        return views.squeeze(_solved(solver, parts, b[:, None]), -1)
    if a.ndim == 2 < b.ndim:  # One system with many right sides.
        order = (b.ndim - 2, *range(b.ndim - 2), b.ndim - 1)
        width = functools.reduce(operator.mul, (sizes[i] for i in order[1:]))
        x = solver(*parts, views.reshape(views.transpose(b, order), (sizes[-2], width)))
        return views.transpose(views.reshape(x, [sizes[i] for i in order]), np.argsort(order))
    rank = max(a.ndim, b.ndim)
    own, other = ((1,) * (rank - x.ndim) + sources.shape(x)[:-2] for x in (a, b))
    batch = [n if isinstance(m, int) and is_unit(m) else m for m, n in zip(own, other, strict=True)]
    parts = [views.broadcast_to(x, (*batch, *sources.shape(x)[a.ndim - 2 :])) for x in parts]
    return solver(*parts, views.broadcast_to(b, (*batch, *sizes[-2:])))


def solve_triangular(a: Any, b: Any, *, lower: bool = False, name: str | None = None) -> Tensor:
    """The `x` with `a @ x == b`, from only the upper or the `lower` triangle of `a`.

    `b` is as in `solve`. A zero on the diagonal fails the run.
    """
    a, b = _system("solve_triangular", name, a, b)

    def solver(a: Tensor, b: Tensor) -> Tensor:
        x, status = call_all(lapack.SOLVE_TRIANGULAR, a, b, lower=bool(lower), transposed=False)
        return once_checked(checked("solve_triangular", name, status, _SINGULAR), x)

    return sources.named(_solved(solver, [a], b), name)


def _factored(what: str, name: str | None, a: Tensor, complaint: str | None) -> list[Tensor]:
    """The first three inputs of `LU_SOLVE`. Whatever uses them runs the checks."""
    factors, pivots, status = call_all(lapack.LU, a, name=f"{optional_name(name) or what}/lu")
    return [a, factors, once_checked(checked(what, name, status, complaint), pivots)]


_lu_solve = functools.partial(call, lapack.LU_SOLVE, transposed=False)


def solve(x1: Any, x2: Any, /, *, name: str | None = None) -> Tensor:
    """The `x` with `x1 @ x == x2`. `x2` is one vector, or matrices; batch axes broadcast.

    A singular matrix fails the run.
    """
    a, b = _system("solve", name, x1, x2)
    return sources.named(_solved(_lu_solve, _factored("solve", name, a, _SINGULAR), b), name)


def _inverse(a: Tensor, factors: Tensor, pivots: Tensor, *, transposed: bool = False) -> Tensor:
    ones = views.broadcast_to(identity_like(a), sources.shape(a))
    return call(lapack.LU_SOLVE, a, factors, pivots, ones, transposed=transposed)


def inv(x: Any, /, *, name: str | None = None) -> Tensor:
    """The inverse. A singular matrix fails the run."""
    x = _matrices("inv", name, x, lapack.square)
    return sources.named(_inverse(*_factored("inv", name, x, _SINGULAR)), name)


def matrix_power(x: Any, n: int, /, *, name: str | None = None) -> Tensor:
    """`x` multiplied by itself `n` times. A negative `n` gives a power of the inverse."""
    x = sources.as_tensor(x)
    with checking("matrix_power", name, x):
        lapack.square(x.shape)
        if abs(n := shapes.whole(n, "the power")) >= 2**63:
            raise Mismatch(f"the power {n} is too large")
    if x.shape[-1] is None or x.shape[-2] is None:  # This fails the run unless they are equal.
        x = views.broadcast_to(x, sources.shape(turned(x)))
    if n == 0:
        return views.broadcast_to(identity_like(x), sources.shape(x), name=name)
    if n < 0:
        x = _matrices("matrix_power", name, x, lapack.square)
        x = _inverse(*_factored("matrix_power", name, x, _SINGULAR))
    power: Tensor = x
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power @ x if bit == "1" else power @ power
    return sources.named(power, name)


# Determinants. Their ops take what `_factored` gives.


def _determinant_shape(a: Shape, factors: Shape, pivots: Shape) -> Shape:
    return lapack.same_sizes(lapack.same_sizes(lapack.square(a), factors)[:-1], pivots)[:-1]


def _signed_pivots(factors: Tensor, pivots: Tensor) -> Tensor:
    """Numbers whose product is the determinant."""
    diagonal = main_diagonal(factors)
    return where(pivots == sources.positions(pivots, -1) + 1, diagonal, -diagonal)


def _signed_reference(factors: Array, pivots: Array) -> Any:
    is_in_place = pivots == np.arange(1, pivots.shape[-1] + 1)
    return np.diagonal(factors, 0, -2, -1) * np.where(is_in_place, 1.0, -1.0)


def _sign(terms: Tensor) -> Tensor:
    return reductions.prod(elementwise.sign(terms), -1) + 0  # Never -0.


def _log_size(terms: Tensor) -> Tensor:
    return reductions.sum(elementwise.log(abs(terms)), -1)


def _det_expansion(a: Tensor, factors: Tensor, pivots: Tensor) -> Tensor:
    terms = _signed_pivots(factors, pivots).astype(FLOAT64)
    product = reductions.prod(terms, -1)  # A part of it may overflow where the whole does not.
    is_sound = elementwise.isfinite(product) & (product != 0)
    return where(is_sound, product, _sign(terms) * elementwise.exp(_log_size(terms))).astype(
        a.dtype
    )


def _det_grad(dy: Tensor, y: Tensor, i: int) -> Tensor | None:
    """The determinant times the transposed inverse, of a matrix that is at most a rounding away.

    The product is accurate however small a pivot is, since both come from the same factors. So a
    singular matrix only needs its zero pivots made tiny.
    """
    if i:
        return None
    (a, factors), pivots = (x.astype(FLOAT64) for x in y.inputs[:2]), y.inputs[2]
    tiny = reductions.sum(abs(factors) * 2.0**-56, (-2, -1), keepdims=True)
    factors = where(
        (offsets(factors) == 0) & (factors == 0), where(tiny > 0, tiny, 1e-100), factors
    )
    scale = (dy * call(DET, a, factors, pivots))[..., None, None]
    return (scale * _inverse(a, factors, pivots, transposed=True)).astype(y.dtype)


def _log_det_grad(dy: Tensor, y: Tensor, i: int) -> Tensor | None:
    return None if i else scalars.chain(dy[..., None, None], _inverse(*y.inputs, transposed=True))


_determinant = functools.partial(
    Op,
    kind=Kind.COMPOSITE,
    shape=_determinant_shape,
    dtypes="T T int32 -> T, T: float",
    onnx=onnx.unsupported,
    batch=batching.leading,
)
DET: Op = _determinant(
    "det",
    reference=lambda a, *lu: np.prod(_signed_reference(*lu), -1),
    grad=_det_grad,
    expand=_det_expansion,
)
LOG_DET = _determinant(
    "log_det",
    reference=lambda a, *lu: np.sum(np.log(np.abs(_signed_reference(*lu))), -1),
    grad=_log_det_grad,
    expand=lambda a, *lu: _log_size(_signed_pivots(*lu)),
)
OPS = PINV, DET, LOG_DET  # Like LAPACK's ops, they treat the matrices of a batch apart.


def det(x: Any, /, *, name: str | None = None) -> Tensor:
    """The determinant. At a singular matrix it is 0, and its gradient is still the cofactors."""
    x = _matrices("det", name, x, lapack.square)
    return call(DET, *_factored("det", name, x, None), name=name)


def slogdet(x: Any, /, *, name: str | None = None) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its size. A singular matrix gives 0 and -inf."""
    parts = _factored("slogdet", name, _matrices("slogdet", name, x, lapack.square), None)
    sign = _sign(elementwise.stop_gradient(_signed_pivots(*parts[1:])))
    logarithm = call(LOG_DET, *parts, name=_part(name, "logabsdet"))
    return SlogdetResult(sources.named(sign, _part(name, "sign")), logarithm)
