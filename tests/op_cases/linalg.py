"""Cases of the factorizations. The matrices are well conditioned, with distinct spectra."""

import os

import numpy as np

import numflow as nf
from op_cases.drawing import ALL, FLOATS

# Numba compiles each kernel for each dtype. tests/slow/test_compositions.py has float32 too.
DTYPES = FLOATS if os.environ.get("HYPOTHESIS_PROFILE") == "fuzz" else ["float64"]


def matrices(c, dtype, batch, m, n, is_symmetric=False):
    """Their singular values lie evenly from 1 to 2."""
    k = min(m, n)
    u, v = (np.linalg.qr(c.random.standard_normal((*batch, size, k)))[0] for size in (m, n))
    return fed(c, ((u * np.linspace(1, 2, k)) @ (u if is_symmetric else v).mT).astype(dtype))


def fed(c, array):
    """All sizes are left to run time, so that the examples share their kernels."""
    c.feeds[x := nf.placeholder(array.dtype, [None] * array.ndim)] = array
    return x


def side(c):
    return min(c.size(), 5)


def batch(c):
    return (side(c),)


def of_square(function, is_symmetric=False):
    return lambda c: function(matrices(c, c.dtype(DTYPES), batch(c), n := side(c), n, is_symmetric))


def of_any(function):
    return lambda c: function(matrices(c, c.dtype(DTYPES), batch(c), side(c), side(c)))


def of_system(function):
    def build(c):
        dtype, sizes, n = c.dtype(DTYPES), batch(c), side(c)
        a = matrices(c, dtype, sizes, n, n, is_symmetric=function is not nf.linalg.solve)
        return function(a, fed(c, c.values(dtype, (*sizes, n, side(c)), special=False)))

    return build


def together(*results):
    return nf.concatenate([nf.reshape(x, -1) for x in results])


def qr(x):
    return together(*nf.linalg.qr(x))


def eigh(x):
    """Squares, because a vector's sign can flip with the least change."""
    values, vectors = nf.linalg.eigh(x)
    return together(values, vectors * vectors)


def svd(x):
    u, values, vh = nf.linalg.svd(x, full_matrices=False)
    return together(u * u, values, vh * vh, u @ vh)


CASES = {
    "cholesky": of_square(nf.linalg.cholesky, is_symmetric=True),
    "det": of_square(nf.linalg.det),
    "diagonal": lambda c: nf.linalg.diagonal(c.tensor(ALL, min_rank=2)),
    "eigh": of_square(eigh, is_symmetric=True),
    "log_det": of_square(lambda x: nf.linalg.slogdet(x).logabsdet),
    "lu": of_square(nf.linalg.inv),
    "lu_solve": of_system(nf.linalg.solve),
    "pinv": of_any(nf.linalg.pinv),
    "qr": of_any(qr),
    "solve_triangular": of_system(nf.linalg.solve_triangular),
    "svd": of_any(svd),
}
