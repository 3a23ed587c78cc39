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
from numflow.ops import batching, sources
from numflow.ops.math import elementwise, reductions
from numflow.ops.shape import filling, indexing, views


def _shape(values: Shape, x: Shape, *structures: Shape) -> Shape:
    starts, entries, transposed_starts, transposed_entries = structures
    for table in entries, transposed_entries:
        shapes.same(table[0], 3)
        shapes.same(table[1], values[0])
    if not starts[0] or not transposed_starts[0]:
        raise Mismatch("the size of the matrix must be known")
    shapes.same(transposed_starts[0] - 1, x[0])
    return starts[0] - 1, x[1]


def _check(*inputs: Tensor) -> None:
    expect([x.ndim for x in inputs] == [1, 2] * 3, "three pairs of a vector and a matrix")


def _reference(values: Array, x: Array, starts: Array, entries: Array, *_: Array) -> Array:
    result = np.zeros((len(starts) - 1, x.shape[1]), x.dtype)
    np.add.at(result, entries[0], values[entries[2], None] * x[entries[1]])
    return result


def _expand(values: Tensor, x: Tensor, starts: Tensor, entries: Tensor, *_: Tensor) -> Tensor:
    """Stores a row of `x` for each entry. The CPU has a kernel that does not."""
    terms = indexing.take(values, entries[2])[:, None] * indexing.take(x, entries[1], 0)
    with x.graph:
        like = filling.zeros((*sources.shape(starts[1:]), sources.shape(x)[1]), x.dtype)
    return apply(indexing.SCATTER_ADD, [terms, entries[0], like], x.dtype, axis=0)


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    values, x, starts, entries, *transposed = y.inputs
    if i:
        return apply(SPARSE_MATMUL, [values, dy, *transposed, starts, entries], x.dtype)
    dots = reductions.sum(indexing.take(dy, entries[0], 0) * indexing.take(x, entries[1], 0), 1)
    return apply(indexing.SCATTER_ADD, [dots, entries[2], values], x.dtype, axis=0)


def _batch(b: batching.Batch) -> Tensor | None:
    """Examples that share the matrix become more columns."""
    if any(is_batched for i, is_batched in enumerate(b.is_batched) if i != 1):
        return None
    x = batching.move(b.inputs[1], 0, 1)
    y = b.apply([b.inputs[0], indexing.merge_axes(x, 1, 2), *b.inputs[2:]])
    return batching.move(views.reshape(y, (sources.shape(y)[0], *sources.shape(x)[1:])), 1, 0)


# Inputs: the entries' values, the dense factor, the matrix's `_structure`, and that of its
# transpose for the gradient. An entry out of range fails the run or is skipped.
SPARSE_MATMUL: Op = Op(
    "sparse_matmul",
    Kind.COMPOSITE,
    _shape,
    _reference,
    _grad,
    dtypes="T T int32 int32 int32 int32 -> T, T: float",
    check=_check,
    cost=lambda result, values, *others: 2 * values[0] * result[1],
    expand=_expand,
    batch=_batch,
)


def _structure(rows: Array, columns: Array, height: int) -> tuple[Array, Array]:
    """Where each row starts, and the entries by row: their rows, columns and values' positions."""
    order = np.argsort(rows, kind="stable")
    starts = np.searchsorted(rows[order], np.arange(height + 1))
    return starts.astype(INT32), np.stack([rows[order], columns[order], order]).astype(INT32)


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
    own = _structure(entries.row, entries.col, height)
    tables = (sources.hold(t, graph) for t in (*own, *_structure(entries.col, entries.row, width)))
    y = apply(SPARSE_MATMUL, [values, x if x.ndim == 2 else x[:, None], *tables], x.dtype)
    return sources.named(y if x.ndim == 2 else views.squeeze(y, 1), name)
