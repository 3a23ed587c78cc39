"""The product of a sparse matrix and a dense one."""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import INT32
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Mismatch, Shape
from numflow.graph.walk import graph_of
from numflow.ops import batching, sources, stored
from numflow.ops.math import elementwise, reductions
from numflow.ops.shape import filling, indexing, views


def _shape(values: Shape, entries: Shape, x: Shape, transposed: Shape, rows: int) -> Shape:
    for table in entries, transposed:
        shapes.same(table[0], 3)
        shapes.same(table[1], values[0])
    return rows, x[1]


def _check(*inputs: Tensor, rows: int) -> None:
    expect([x.ndim for x in inputs] == [1, 2, 2, 2], "a vector and three matrices")
    expect(inputs[2].shape[0] is not None, "a dense factor with a known number of rows")


def _reference(values: Array, entries: Array, x: Array, transposed: Array, rows: int) -> Array:
    result = np.zeros((rows, x.shape[1]), x.dtype)
    np.add.at(result, entries[0], values[entries[2], None] * x[entries[1]])
    return result


def _expand(values: Tensor, entries: Tensor, x: Tensor, transposed: Tensor, rows: int) -> Tensor:
    """Stores a row of `x` for each entry. The CPU has a kernel that does not."""
    terms = indexing.take(values, entries[2])[:, None] * indexing.take(x, entries[1], 0)
    with x.graph:
        like = filling.zeros((rows, sources.shape(x)[1]), x.dtype)
    return apply(indexing.SCATTER_ADD, [terms, entries[0], like], x.dtype, axis=0)


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    values, entries, x, transposed = y.inputs
    if i:
        return apply(SPARSE_MATMUL, [values, transposed, dy, entries], x.dtype, rows=x.shape[0])
    dots = reductions.sum(indexing.take(dy, entries[0], 0) * indexing.take(x, entries[1], 0), 1)
    return apply(indexing.SCATTER_ADD, [dots, entries[2], values], x.dtype, axis=0)


def _batch(b: batching.Batch) -> Tensor | None:
    """Examples that share the matrix become more columns."""
    if any(is_batched for i, is_batched in enumerate(b.is_batched) if i != 2):
        return None
    x = batching.move(b.inputs[2], 0, 1)
    y = b.apply([*b.inputs[:2], indexing.merge_axes(x, 1, 2), *b.inputs[3:]])
    return batching.move(views.reshape(y, (sources.shape(y)[0], *sources.shape(x)[1:])), 1, 0)


# Inputs: the entries' values; a table of their rows, their columns and the positions of their
# values, sorted by row; the dense factor; and the table of the transpose, for the gradient. An
# entry that is out of range fails the run or is skipped.
SPARSE_MATMUL: Op = Op(
    "sparse_matmul",
    Kind.COMPOSITE,
    _shape,
    _reference,
    _grad,
    dtypes="T int32 T int32 -> T, T: float",
    attributes={"rows": stored.integer(0, 2**31 - 1)},
    check=_check,
    cost=lambda result, values, *others: 2 * values[0] * result[1],
    expand=_expand,
    batch=_batch,
)


def _table(rows: Array, columns: Array) -> Array:
    order = np.argsort(rows, kind="stable")
    return np.stack([rows[order], columns[order], order]).astype(INT32)


def sparse_matmul(matrix: Any, x: Any, *, values: Any = None, name: str | None = None) -> Tensor:
    """`matrix @ x`, for a SciPy sparse matrix or array, and a dense vector or matrix `x`.

    The matrix is copied, in the dtype of `x` if that is a float. `values`, such as learned weights
    of edges, takes the place of `matrix.tocoo().data`. Both `x` and `values` have gradients.
    """
    graph = graph_of([x, values])
    with graph:
        given = [x] if values is None else [x, values]
        x, *given = elementwise.promote("sparse_matmul", *given, kinds="f")
    with checking("sparse_matmul", name, x, *given):
        if not hasattr(matrix, "tocoo") or len(matrix.shape) != 2:
            kind = type(matrix).__name__
            raise Mismatch(f"the first argument must be a SciPy sparse matrix, not this {kind}")
        entries, (height, width) = matrix.tocoo(), map(int, matrix.shape)
        if entries.dtype.kind not in "fiub" or max(height, width, entries.nnz) >= 2**31:
            raise Mismatch("the matrix must be real, with under 2**31 rows, columns and entries")
        if x.ndim not in (1, 2):
            raise Mismatch("the dense factor must be a vector or a matrix")
        shapes.same(width, x.shape[0], f" for a sparse matrix of {height} by {width}")
        if given and (given[0].ndim != 1 or given[0].shape[0] not in (None, entries.nnz)):
            raise Mismatch(f"values must be a vector with the matrix's {entries.nnz} entries")
    with graph:
        values = given[0] if given else sources.constant(entries.data, x.dtype)
    tables = _table(entries.row, entries.col), _table(entries.col, entries.row)
    table, transposed = (sources.hold(table, graph) for table in tables)
    columns = views.broadcast_to(x, (width, *sources.shape(x)[1:])) if x.shape[0] is None else x
    columns = columns if x.ndim == 2 else columns[:, None]
    y = apply(SPARSE_MATMUL, [values, table, columns, transposed], x.dtype, rows=height)
    return sources.named(y if x.ndim == 2 else views.squeeze(y, 1), name)
