"""The kernels that call LAPACK, for each matrix of a batch. `ops/linalg/lapack.py` has their ops.

After its op's arrays, a kernel takes the addresses of its routines, and scratch arrays. LAPACK sees
only those: it overwrites its input, wants columns where numflow has rows, and may round differently
at another alignment. It never gets NaN or infinity to factor, on which some routines do not return.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from numflow._memory import Array

_NOT_FINITE = -1
_TILE = 16
_A, _L, _N, _S, _T, _U, _V = b"ALNSTUV"  # LAPACK's options.


@intrinsic
def _call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Calls a routine with a tuple of integers, letters and arrays, and returns its `info`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def pointer(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return cgutils.create_struct_proxy(kind)(context, builder, value).data
            number = context.cast(builder, value, kind, types.int32)
            return cgutils.alloca_once_value(builder, number)  # A letter is its first byte.

        info = cgutils.alloca_once_value(builder, ir.IntType(32)(0))
        pointers = [*map(pointer, arguments, cgutils.unpack_tuple(builder, values[1])), info]
        routine = ir.FunctionType(ir.VoidType(), [x.type for x in pointers])
        builder.call(builder.inttoptr(values[0], routine.as_pointer()), pointers)
        return builder.load(info)

    return types.int32(types.int64, arguments), emit


@register_jitable
def _transpose(target: Array, source: Array) -> None:
    """Copies the transpose of `source` to `target`, as far as the two overlap."""
    rows, columns = min(len(target), source.shape[1]), min(len(source), target.shape[1])
    for start in range(0, columns, _TILE):
        for i in range(rows):
            for j in range(start, min(start + _TILE, columns)):
                target[uint64(i), uint64(j)] = source[uint64(j), uint64(i)]


@register_jitable
def _is_finite(matrix: Array) -> bool:
    is_finite = True
    for x in matrix.flat:
        is_finite &= abs(x) < np.inf
    return is_finite


@register_jitable
def _mirror(target: Array, source: Array) -> None:
    """Copies the symmetric matrix that has the lower triangle of `source`."""
    _transpose(target, source)
    for i in range(len(source)):
        for j in range(i):
            target[i, j] = source[i, j]


@njit
def cholesky(a: Array, lower: Array, status: Array, potrf: int, own: Array) -> None:
    n = len(own)
    for p in range(len(a)):
        _mirror(own, a[p])
        status[p] = _call(potrf, (_U, n, own, max(n, 1))) if _is_finite(own) else _NOT_FINITE
        for i in range(n):
            for j in range(n):
                lower[p, i, j] = own[i, j] if j <= i else 0


@njit
def solve_triangular(
    a: Array,
    b: Array,
    x: Array,
    status: Array,
    trtrs: int,
    own: Array,
    columns: Array,
    lower: bool,
    transposed: bool,
) -> None:
    count, n = columns.shape
    half, side, step = _U if lower else _L, _N if transposed else _T, max(n, 1)
    for p in range(len(a)):
        for i in range(n):
            for j in range(n):
                own[i, j] = a[p, i, j] if (j <= i if lower else j >= i) else 0
        _transpose(columns, b[p])
        status[p] = _NOT_FINITE
        if _is_finite(own):
            status[p] = _call(trtrs, (half, side, _N, n, count, own, step, columns, step))
        _transpose(x[p], columns)


@njit
def lu(a: Array, factors: Array, pivots: Array, status: Array, getrf: int, own: Array) -> None:
    n = len(own)
    for p in range(len(a)):
        _transpose(own, a[p])
        for i in range(n):
            pivots[p, i] = i + 1
        status[p] = _NOT_FINITE
        if _is_finite(own):
            status[p] = _call(getrf, (n, n, own, max(n, 1), pivots[p]))
        for i in range(n):
            for j in range(n):
                factors[p, i, j] = own[i, j]


@njit
def lu_solve(
    a: Array,
    factors: Array,
    pivots: Array,
    b: Array,
    x: Array,
    getrs: int,
    own: Array,
    columns: Array,
    swaps: Array,
    transposed: bool,
) -> None:
    count, n = columns.shape
    side, step = _T if transposed else _N, max(n, 1)
    for p in range(len(a)):
        for i in range(n):
            swaps[i] = min(max(pivots[p, i], 1), n)  # A damaged file could hold any.
            for j in range(n):
                own[i, j] = factors[p, i, j]
        _transpose(columns, b[p])
        _call(getrs, (side, n, count, own, step, swaps, columns, step))
        _transpose(x[p], columns)


@njit
def qr(
    a: Array,
    q: Array,
    r: Array,
    status: Array,
    geqrf: int,
    orgqr: int,
    own: Array,
    scales: Array,
    work: Array,
) -> None:
    _, m, n = a.shape
    width, step = q.shape[2], max(m, 1)
    for p in range(len(a)):
        _transpose(own, a[p])
        status[p] = 0 if _is_finite(a[p]) else _NOT_FINITE
        if not status[p]:
            _call(geqrf, (m, n, own, step, scales, work, len(work)))
        for i in range(width):
            for j in range(n):
                r[p, i, j] = own[j, i] if j >= i else 0
        if not status[p]:
            _call(orgqr, (m, width, len(scales), own, step, scales, work, len(work)))
        _transpose(q[p], own)


@njit
def eigh(
    a: Array,
    values: Array,
    vectors: Array,
    status: Array,
    syevd: int,
    own: Array,
    found: Array,
    work: Array,
    integers: Array,
) -> None:
    n = len(own)
    for p in range(len(a)):
        _mirror(own, a[p])
        arguments = _V, _L, n, own, max(n, 1), found, work, len(work), integers, len(integers)
        status[p] = _call(syevd, arguments) if _is_finite(own) else _NOT_FINITE
        for i in range(n):
            values[p, i] = found[i]
        _transpose(vectors[p], own)


@njit
def svd(
    a: Array,
    u: Array,
    values: Array,
    vh: Array,
    status: Array,
    gesdd: int,
    own: Array,
    left: Array,
    found: Array,
    right: Array,
    work: Array,
    integers: Array,
    full: bool,
) -> None:
    n, m = own.shape
    for p in range(len(a)):
        _transpose(own, a[p])
        status[p] = 0 if _is_finite(own) else _NOT_FINITE
        if m == 0 or n == 0:  # LAPACK would leave the full factors unset.
            for factor in left, right:
                for i in range(len(factor)):
                    for j in range(factor.shape[1]):
                        factor[i, j] = i == j
        elif not status[p]:
            matrix = _A if full else _S, m, n, own, m
            results = found, left, m, right, right.shape[1]
            status[p] = _call(gesdd, matrix + results + (work, len(work), integers))
        for i in range(len(found)):
            values[p, i] = found[i]
        _transpose(u[p], left)
        _transpose(vh[p], right)
