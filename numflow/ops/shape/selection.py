"""Ops that turn positions into values or values into positions: one-hot, scatter and top k."""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow._arguments import optional_name
from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, FLOAT64, INT64
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Mismatch, Shape
from numflow.graph.walk import graph_of
from numflow.ops import batching, onnx, sources, stored
from numflow.ops.math import elementwise, reductions
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import indexing, slicing, views

MAX_K = 1024  # Where a device has no kernel, each of the k largest takes a few calls.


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


def _top_shape(x: Shape, k: int) -> Shape:
    if x[-1] is not None and x[-1] < k:
        raise Mismatch(f"an axis of size {x[-1]} has no {k} largest elements")
    return (*x[:-1], k)


def _top_reference(x: Array, k: int) -> Any:
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]


def _top_positions(x: Tensor, k: int) -> Tensor:
    """Takes `argmax` k times. A mask marks what was taken, as the lowest value could tie."""
    where, positions = elementwise.where, sources.positions(x, -1)
    if k == 0:
        return views.broadcast_to(sources.scalar(0, INT64, x.graph), (*sources.shape(x)[:-1], 0))
    lowest = -np.inf if x.dtype.kind == "f" else int(np.iinfo(x.dtype).min)
    is_left, found = sources.scalar(True, BOOL, x.graph), []
    for _ in range(k):
        top = reductions.max(where(is_left, x, lowest), -1, keepdims=True)
        candidates = where(is_left & ((x == top) | (x != x)), positions, np.iinfo(INT64).max)
        found.append(reductions.min(candidates, -1, keepdims=True))
        is_left = is_left & (positions != found[-1])
    return slicing.concatenate(found, -1)


def _top_onnx(b: OnnxBuilder, y: Tensor, _: str) -> str | None:
    x, k = y.inputs[0], y.attrs["k"]
    b.require_size(y, x, y.ndim - 1, k)
    if x.dtype.kind == "f":  # NaN must rank highest: infinity becomes finite, and NaN infinity.
        x = elementwise.minimum(x.astype(FLOAT64), float(np.finfo(FLOAT64).max))
        x = elementwise.where(elementwise.isnan(x), np.inf, x)
    if not k:
        return None
    return b.op("TopK", b.name(x.astype(onnx.wide(x.dtype))), b.constant([k]), results=2)


# The positions of the k largest elements along the last axis.
TOP_K = Op(
    "top_k",
    Kind.COMPOSITE,
    _top_shape,
    _top_reference,
    dtypes="number -> int64",
    attributes={"k": stored.integer(0, MAX_K)},
    onnx=_top_onnx,
    expand=_top_positions,
    batch=batching.leading,
)


def top_k(x: Any, k: int, axis: int = -1, *, name: str | None = None) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along `axis`, largest first, and their int64 positions.

    NaN is the largest of all, and of equal elements the first comes first. The results are named
    `<name>/values` and `<name>/indices`.
    """
    x = sources.as_tensor(x)
    with checking("top_k", name, x):
        axis, k = shapes.one_axis(axis, x.ndim), shapes.whole(k, "k")
        if not 0 <= k <= MAX_K:
            raise Mismatch(f"k must be from 0 to {MAX_K}, not {k}")
    lines = views.swapaxes(x, axis, -1)
    indices = apply(TOP_K, [lines.astype(INT64) if x.dtype == BOOL else lines], INT64, k=k)
    starts = sources.iota((*sources.shape(lines)[:-1], 1), x.graph) * sources.size_of(lines, -1)
    values = indexing.take(lines, starts + indices)
    return (
        views.swapaxes(values, axis, -1, name=name and f"{name}/values"),
        views.swapaxes(indices, axis, -1, name=name and f"{name}/indices"),
    )
