"""The offers of the kernels that call LAPACK: their routines, working memory and costs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from numflow.backends import lapack as library
from numflow.backends.cpu.kernels.offered import Candidate, Offer, offer
from numflow.backends.cpu.kernels.written import Argument, Buffer, Scratch
from numflow.graph.dtypes import INT32
from numflow.graph.op import RESULT, Op
from numflow.ops.linalg import lapack

_BLOCK = 64  # No routine works on more columns at a time.
_MOST_WORK = 2**31 - 1

Extras = Callable[..., Iterable[Argument]]


def _calls(op: Op, *routines: str, cycles: float) -> Callable[[Extras], Extras]:
    """Offers the kernel of the op's name, which spends about `cycles` on each of n³ steps.

    The decorated function takes the op's arrays and attributes, and returns the arguments that
    follow the addresses of `routines`.
    """

    def register(others: Extras) -> Extras:
        @offer(op)
        def choose(node: Candidate) -> Offer:
            a, attrs = node.inputs[0], {k: v for k, v in node.attrs.items() if k != RESULT}
            dtype, size = a.dtype, min(size or 100 for size in a.shape[-2:])

            def extras(*arrays: Buffer) -> Iterable[Argument]:
                return *(library.address(x, dtype) for x in routines), *others(*arrays, **attrs)

            return Offer(f"lapack.{op.name}", a.ndim - 2, 8 + cycles * size, extras)

        return others

    return register


def _columns(x: Buffer) -> Scratch:
    """Room for one matrix or vector of the batch `x`, in LAPACK's order."""
    return Scratch(x.shape[:0:-1], x.dtype)


def _work(a: Buffer, size: int) -> Scratch:
    return Scratch((min(size + 1, _MOST_WORK),), a.dtype)


@_calls(lapack.CHOLESKY, "potrf", cycles=0.02)
@_calls(lapack.LU, "getrf", cycles=0.04)
def _square(a: Buffer, *_: Any) -> Iterable[Argument]:
    return [_columns(a)]


@_calls(lapack.SOLVE_TRIANGULAR, "trtrs", cycles=0.02)
def _triangular(a: Buffer, b: Buffer, *_: Any, lower: bool, transposed: bool) -> Iterable[Argument]:
    return _columns(a), _columns(b), lower, transposed


@_calls(lapack.LU_SOLVE, "getrs", cycles=0.02)
def _lu_solve(*arrays: Buffer, transposed: bool) -> Iterable[Argument]:
    _, factors, pivots, b, _ = arrays
    return _columns(factors), _columns(b), _columns(pivots), transposed


@_calls(lapack.QR, "geqrf", "orgqr", cycles=0.2)
def _qr(a: Buffer, q: Buffer, *_: Any, full: bool) -> Iterable[Argument]:
    m, n = a.shape[1:]
    width = max(n, q.shape[2])
    return Scratch((width, m), a.dtype), Scratch((min(m, n),), a.dtype), _work(a, _BLOCK * width)


@_calls(lapack.EIGH, "syevd", cycles=1)
def _eigh(a: Buffer, values: Buffer, *_: Any) -> Iterable[Argument]:
    n = a.shape[1]
    work = _work(a, (2 * n + 6 + _BLOCK) * n)
    return _columns(a), _columns(values), work, Scratch((5 * n + 3,), INT32)


@_calls(lapack.SVD, "gesdd", cycles=2)
def _svd(*arrays: Buffer, full: bool) -> Iterable[Argument]:
    a = arrays[0]
    k, longer = sorted(a.shape[1:])
    work = _work(a, (4 * k + 7 + 3 * _BLOCK) * k + longer * (_BLOCK if full else 1))
    return *map(_columns, arrays[:4]), work, Scratch((8 * k,), INT32), full
