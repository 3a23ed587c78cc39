"""Ops that turn positions into values: one-hot, scatter, and segments' sums and maxima."""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow._arguments import optional_name
from numflow.graph import shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.shape import filling, indexing, updates, views


def one_hot(
    indices: Any, depth: Any, *, axis: int = -1, dtype: Any = None, name: str | None = None
) -> Tensor:
    """A new axis of size `depth`, with 1 at each index.

    A negative index gives only zeros, as for an ignored label. One too large fails the run.
    """
    indices = sources.as_tensor(indices, depth.graph if isinstance(depth, Tensor) else None)
    with checking("one_hot", name, indices):
        if indices.dtype.kind not in "iu":
            raise Mismatch("indices must be integers")
        axis = shapes.one_axis(axis, indices.ndim + 1)
        classes = sources.iota([depth] + [1] * (indices.ndim - axis), indices.graph)
    size = sources.size_of(classes, 0)
    message = "got the index {value}, which is out of range for a depth of {limit}"
    check = f"{optional_name(name) or 'one_hot'}/check"
    ok = elementwise.require(indices < size, message, indices, size, name=check)
    indices = elementwise.where(ok, indices, 0)
    dtype = indices.graph.dtype if dtype is None else dtype
    return elementwise.cast(views.expand_dims(indices, axis) == classes, dtype, name=name)


def scatter_add(
    x: Any, indices: Any, updates: Any, axis: int = 0, *, name: str | None = None
) -> Tensor:
    """`x` with `updates` added where `take(x, indices, axis)` reads, as `np.add.at` does in place.

    Repeated indices all count, and one out of range fails the run. `updates` may broadcast.
    """
    with graph_of([x, indices, updates]):
        x, updates = elementwise.promote("scatter_add", x, updates)
        is_empty = isinstance(indices, list | tuple) and not indices
        indices = sources.as_tensor(np.zeros(0, INT64) if is_empty else indices)
    with checking("scatter_add", name, x, indices, updates):
        if indices.dtype.kind not in "iu" or x.dtype == BOOL:
            raise Mismatch("it adds numbers at integer indices")
        axis = shapes.one_axis(axis, x.ndim)
    sizes = sources.shape(x)
    shape = *sizes[:axis], *sources.shape(indices), *sizes[axis + 1 :]
    inputs = [views.broadcast_to(updates, shape), indices, x]
    return elementwise.add(x, apply(indexing.SCATTER_ADD, inputs, x.dtype, axis=axis), name=name)


def _segments(what: str, x: Any, ids: Any, count: Any, name: str | None) -> tuple[Tensor, ...]:
    """`x`, the checked `ids`, and zeros in the shape of the result."""
    graph = graph_of([x, ids, count])
    x = sources.as_tensor(x, graph)
    x = x.astype(INT64) if x.dtype == BOOL else x
    with checking(what, name, x):
        ids = indexing.as_indices(ids, graph).astype(INT64)
    with checking(what, name, x, ids), graph:
        if ids.ndim > x.ndim:
            raise Mismatch("the ids must have the shape of the first axes of the values")
        for size, other in zip(x.shape, ids.shape, strict=False):
            shapes.same(size, other)
        limit = sources.size_of(segments := sources.iota([count]), 0)
        zeros = filling.zeros((*sources.shape(segments), *sources.shape(x)[ids.ndim :]), x.dtype)
    message, check = "got the id {value}, but the count is {limit}", f"{name or what}/check"
    ok = elementwise.require((ids >= 0) & (ids < limit), message, ids, limit, name=check)
    return x, elementwise.where(ok, ids, 0), zeros


def segment_sum(x: Any, ids: Any, count: Any, *, name: str | None = None) -> Tensor:
    """`count` rows, of which row i is the sum of the rows of `x` whose entry in `ids` is i.

    The ids may be in any order. One that is negative or too large fails the run.
    """
    x, ids, zeros = _segments("segment_sum", x, ids, count, name)
    x = x if x.dtype.kind == "f" else x.astype(INT64)
    return sources.named(updates.update(zeros.astype(x.dtype), ids, x, "add"), name)


def segment_max(x: Any, ids: Any, count: Any, *, name: str | None = None) -> Tensor:
    """Like `segment_sum`, but the maximum. An empty segment gives -inf, or the least integer."""
    x, ids, zeros = _segments("segment_max", x, ids, count, name)
    lowest = -np.inf if x.dtype.kind == "f" else int(np.iinfo(x.dtype).min)
    return sources.named(updates.update(zeros + lowest, ids, x, "max"), name)
