"""Cases for updates, sorting and sparse products."""

import math

import scipy.sparse
from hypothesis import strategies as st

import numflow as nf
from numflow.ops.shape import updates
from op_cases.drawing import FLOATS


def update(c):
    how = c.draw(st.sampled_from(["max", "set", "add"]))
    x = c.tensor(["float32", "int64", *["bool"] * (how == "set")], min_rank=1, least=1)
    shape, axis = c.feeds[x].shape, c.axis(x) % x.ndim
    end = c.draw(st.integers(axis + 1, x.ndim))
    indices = c.positions(math.prod(shape[axis:end]), c.shape()[:2], 0)
    values = c.tensor([x.dtype.name], (*shape[:axis], *c.feeds[indices].shape, *shape[end:]))
    return updates.update(x, indices, values, how, axis, end - axis)


def ordering(function):
    def build(c):
        x = c.tensor(["float32", "float64", "int32"], min_rank=1)
        return function(x, c.axis(x), descending=c.draw(st.booleans()))

    return build


def sparse_matmul(c):
    height, width, dtype = c.size(), c.size(), [c.dtype(FLOATS)]
    matrix = scipy.sparse.coo_array((c.random.random((height, width)) < 0.4).astype(float))
    x, values = (c.tensor(dtype, s, special=False) for s in ((width, c.size()), (matrix.nnz,)))
    return nf.sparse_matmul(matrix, x, values=values)


CASES = {
    "sparse_matmul": sparse_matmul,
    "update": update,
    "sort": ordering(nf.sort),
    "argsort": ordering(nf.argsort),
}
