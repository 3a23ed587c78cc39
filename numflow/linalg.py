"""Linear algebra: the array API standard's extension, with `norm` and `solve_triangular`.

The last two axes are the matrices, and any axes before them are a batch. A matrix that cannot be
factored fails the run with an `InvalidArgumentError`.
"""

from numflow.ops.linalg.factorizations import (
    cholesky,
    det,
    eigh,
    eigvalsh,
    inv,
    matrix_power,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    solve_triangular,
    svd,
    svdvals,
)
from numflow.ops.linalg.matmul import matmul
from numflow.ops.linalg.norms import matrix_norm, norm, vector_norm
from numflow.ops.linalg.products import (
    cross,
    diagonal,
    matrix_transpose,
    outer,
    tensordot,
    trace,
    vecdot,
)

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
