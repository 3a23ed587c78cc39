"""Products of rows that are looked up in a small table, such as the embeddings of characters.

With far more lookups than rows, most of such a product repeats itself. So the table is multiplied,
and the product's rows are looked up. The two products of the gradient shrink likewise, if the
gradient's rows are first summed by index. Only the rounding changes.
"""

from __future__ import annotations

import math

from numflow.backends.cpu.kernels.offered import Candidate, Rewrite, offer
from numflow.graph.core import Tensor
from numflow.graph.shapes import Shape
from numflow.ops import sources
from numflow.ops.linalg import matmul
from numflow.ops.math import elementwise, scalars
from numflow.ops.shape import filling, indexing, views

MIN_WIDTH = 64  # With shorter rows, multiplying takes no longer than looking up.
_USES = 4  # The least number of lookups for each row of the table.
_ASSUMED_ROWS = 8  # Of a batch of run-time size. So a batch of 1 at worst doubles the product.
_MOST_TERMS = 16  # In a sum of products.


@offer(matmul.MATMUL)
def _product(node: Candidate) -> Rewrite | None:
    a, b = node.inputs
    is_wide = b.ndim == 2 and max(a.shape[-1] or 0, a.shape[0] or 0) >= MIN_WIDTH
    is_plain = node.dtype.kind == "f" and b.shape[0] != 1  # Else it may become a multiplication.
    return Rewrite(_through_table) if is_wide and is_plain else None


@offer(indexing.SCATTER)
def _scatter(node: Candidate) -> Rewrite | None:
    is_of_rows = node.attrs["axis"] == 0 and node.dtype.kind == "f"
    return (
        Rewrite(_summed_first) if is_of_rows and _pays(node.shape, node.inputs[1].shape) else None
    )


def _pays(table: Shape, indices: Shape) -> bool:
    lookups = math.prod(filter(None, indices)) * (_ASSUMED_ROWS if None in indices else 1)
    if len(table) != 2 or 0 in indices or not table[0] or not table[1]:
        return False
    return table[1] >= MIN_WIDTH and lookups >= _USES * table[0]


def _keeps_rows(x: Tensor) -> bool:
    """Whether `x` has the rows of its input, along the last axis, in another arrangement."""
    if x.op is views.TRANSPOSE:
        return bool(x.attrs["axes"][-1:] == (x.ndim - 1,))
    return x.op in (scalars.COPY, views.RESHAPE) and _width(x) == _width(x.inputs[0]) != 0


def _width(x: Tensor) -> int:
    return (x.shape[-1] or 0) if x.ndim else 0


def _with_rows_of(indices: Tensor, x: Tensor) -> Tensor:
    """`indices` in the shape of `x` without its last axis."""
    return views.reshape(indices, sources.shape(x)[:-1])


def _lookup(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """If `x` is worth treating as `table[indices]`, the table and the indices."""
    moves: list[Tensor] = []
    while _keeps_rows(x):
        moves.append(x)
        x = x.inputs[0]
    if x.op is not indexing.GATHER or x.attrs["axis"] or not _pays(*(y.shape for y in x.inputs)):
        return None
    table, indices = x.inputs
    for move in reversed(moves):
        if move.op is views.TRANSPOSE:
            indices = views.transpose(indices, move.attrs["axes"][:-1])
        elif move.op is views.RESHAPE:
            indices = _with_rows_of(indices, move)
    return table, indices


def _before_moves(x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The tensor that the rows of `x` come from, and `indices` arranged as its rows are."""
    while _keeps_rows(x):
        if x.op is views.TRANSPOSE:
            axes = x.attrs["axes"]
            indices = views.transpose(indices, [axes.index(axis) for axis in range(x.ndim - 1)])
        elif x.op is views.RESHAPE:
            indices = _with_rows_of(indices, x.inputs[0])
        x = x.inputs[0]
    return x, indices


def _sums(x: Tensor, indices: Tensor, rows: int) -> Tensor:
    """For each index below `rows`, the sum of the rows of `x` that have it."""
    x, indices = _before_moves(x, indices)
    return indexing.scatter(x, indices, sources.iota([rows, _width(x)], x.graph))


def _where_used(x: Tensor, indices: Tensor) -> Tensor:
    """`x` with zeros in the rows that no index names. A NaN there must not spread."""
    ones = filling.ones_like(views.expand_dims(indices, -1), x.dtype)
    return elementwise.where(_sums(ones, indices, x.shape[0] or 0) > 0, x, 0)


def _through_table(a: Tensor, b: Tensor) -> Tensor | None:
    """Rewrites `table[indices] @ b`, and `table[indices].T @ b`."""
    if _width(b) and (found := _lookup(a)):
        return indexing.gather(found[0] @ b, found[1])
    is_turned = a.op is views.TRANSPOSE and a.attrs["axes"] == (1, 0)
    if _width(b) and is_turned and (found := _lookup(a.inputs[0])):
        table, indices = found
        return _where_used(table, indices).T @ _sums(b, indices, table.shape[0] or 0)
    return None


def _summed_first(updates: Tensor, indices: Tensor, like: Tensor, axis: int) -> Tensor | None:
    """Rewrites the scatter of a product, or of a sum of products, into a small table."""
    x, indices = _before_moves(updates, indices)
    terms, total = [x], None
    for term in terms:
        if term.op is scalars.ADD and len(terms) < 2 * _MOST_TERMS:
            terms += term.inputs
        elif term.op is not matmul.MATMUL or term.shape != x.shape or term.inputs[1].ndim != 2:
            return None
    products = [term.inputs for term in terms if term.op is matmul.MATMUL]
    if not all(_width(a) for a, _ in products):
        return None
    for a, b in products:
        part = _sums(a, indices, like.shape[0] or 0) @ b
        total = part if total is None else total + part
    assert total is not None
    return _where_used(total, indices)
