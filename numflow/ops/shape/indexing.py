"""Indexing by integer arrays: `take`, `take_along_axis`, and the gathers and scatters of both."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Graph, Tensor
from numflow.graph.dtypes import INT64
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Mismatch, Shape
from numflow.graph.walk import graph_of
from numflow.ops import batching, sources, stored
from numflow.ops.math import elementwise
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import slicing, views
from numflow.ops.stored import StoredNode

MASK_ADVICE = (
    "a tensor mask cannot be an index here, because the result's size would depend on its values. "
    "x[nf.nonzero(mask, size=n)] has a fixed size, and x.at[mask].set(v) changes the chosen "
    "elements. nf.where(mask, x, 0) keeps the shape of x: divide its sum by nf.sum(mask) for the "
    "mean of the chosen elements"
)


def _take_shape(x: Shape, indices: Shape, axis: int) -> Shape:
    return (*x[:axis], *indices, *x[axis + 1 :])


def scatter_shape(
    updates: Shape, indices: Shape, like: Shape, axis: int, span: int = 1, how: str = ""
) -> Shape:
    """The shape rule of scatters. `updates.py` explains `span` and `how`."""
    wanted = *like[:axis], *indices, *like[axis + span :]
    if len(updates) != len(wanted):
        raise Mismatch(f"the updates must have the shape {shapes.show(wanted)}")
    for have, want in zip(updates, wanted, strict=True):
        shapes.same(have, want)
    return like


def _scatter(updates: Array, indices: Array, like: Array, axis: int) -> Array:
    result = np.zeros(like.shape, updates.dtype)
    places: Any = (*[slice(None)] * axis, indices)
    np.add.at(result, places, updates)
    return result


def _put(updates: Array, indices: Array, like: Array, axis: int) -> Array:
    result = np.zeros(like.shape, updates.dtype)
    result[indices[indices >= 0]] = updates[indices >= 0]
    return result


def checked(indices: Tensor, x: Tensor, axis: int, name: str | None = None) -> Tensor:
    """Makes negative `indices` count from 0. An index out of range fails the run, and becomes 0."""
    indices, size = indices.astype(INT64), sources.size_of(x, axis)
    message = f"got the index {{value}}, which is out of range for axis {axis} of size {{limit}}"
    fits = (indices >= -size) & (indices < size)
    ok = elementwise.require(fits, message, indices, size, name=name)
    return elementwise.where(ok, elementwise.where(indices < 0, indices + size, indices), 0)


def gather(x: Tensor, indices: Tensor, axis: int = 0, name: str | None = None) -> Tensor:
    """`take` for int64 indices that are known to be in range."""
    return apply(GATHER, [x, indices], x.dtype, name, axis=axis)


def scatter(updates: Tensor, indices: Tensor, like: Tensor, axis: int = 0) -> Tensor:
    """The gradient of `gather`."""
    return apply(SCATTER, [updates, indices, like], updates.dtype, axis=axis)


def put(updates: Tensor, indices: Tensor, like: Tensor) -> Tensor:
    """A tensor shaped like `like` that has the rows `updates` at `indices`.

    The other rows are undefined and never touched, so their number costs nothing. The int64 indices
    must be below the number of rows. A negative index is skipped, and the last repeat of one wins.
    """
    return apply(PUT, [updates, indices, like], updates.dtype, axis=0)


def _checked_scatter(updates: Tensor, indices: Tensor, like: Tensor, axis: int) -> Tensor:
    return scatter(updates, checked(indices, like, axis), like, axis)


def _take_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    x, indices = y.inputs
    return apply(SCATTER_ADD, [dy, indices, x], dy.dtype, **y.attrs)


def _in_merged_rows(b: batching.Batch, i: int) -> tuple[Tensor, Tensor]:
    """Batched input `i` with the indexed axis second, and indices into those two axes as one."""
    x, indices, axis = b.example(i), b.inputs[1], b.y.attrs["axis"]
    indices = checked(indices, x, axis) if b.y.op.kind is Kind.COMPOSITE else indices
    starts = sources.positions(indices, 0) * sources.size_of(x, axis)
    return batching.move(b.full(i), axis + 1, 1), starts + indices


def _gather_batch(b: batching.Batch) -> Tensor:
    (x, indices), axis = b.inputs, b.y.attrs["axis"]
    if not b.is_batched[0]:
        return batching.move(b.apply(b.inputs), axis, 0)
    if b.is_batched[1]:
        rows, places = _in_merged_rows(b, 0)
        return batching.move(gather(batching.merge(rows), places), 1, axis + 1, places.ndim - 1)
    if indices.scans - x.scans and not indices.ndim and not axis:  # A scan's rows stay first.
        return b.apply([views.swapaxes(x, 0, 1), indices])
    return b.apply(b.inputs, axis=axis + 1)


def _scatter_batch(b: batching.Batch) -> Tensor:
    axis = b.y.attrs["axis"]
    if not b.is_batched[1]:
        return b.apply([*b.inputs[:2], b.full(2)], axis=axis + 1)
    rows, places = _in_merged_rows(b, 2)
    updates = batching.move(b.full(0), axis + 1, 1, places.ndim - 1)
    merged = b.apply([updates, places, batching.merge(rows)], axis=0)
    return batching.move(batching.split(merged, rows), 1, axis + 1)


def _gather_rows(y: Tensor) -> tuple[bool, ...]:
    return y.attrs["axis"] > 0, y.attrs["axis"] == 0 and y.inputs[1].ndim > 0


def _take_onnx(b: OnnxBuilder, y: Tensor, *_: str) -> Tensor | None:
    """Emits a checked `Gather`, as not every runtime checks one. A scan's step needs no check."""
    x, indices = y.inputs
    return gather(x, indices, y.attrs["axis"]) if b.is_step_number(indices) else None


def _load_put(node: StoredNode) -> Tensor:
    """Adds a check of the indices, which the kernel trusts."""
    updates, indices, like = node.inputs
    expect(like.ndim, "rows")
    ok = elementwise.require(indices < sources.size_of(like, 0), "has no row {value}", indices)
    return node.build(inputs=[updates, elementwise.where(ok, indices, -1), like])


def scatter_cost(result: Any, updates: Any, *others: Any) -> int:
    return int(math.prod(updates))


_TAKE_DTYPES, _SCATTER_DTYPES = "T integer -> T", "T integer any -> T, T: number"

# These two trust their indices, so a saved model gets the checked ops below in their place.
GATHER = Op(
    "gather",
    Kind.GATHER,
    _take_shape,
    np.take,
    _take_grad,
    dtypes=_TAKE_DTYPES,
    attributes={"axis": stored.axis()},
    load=lambda node: node.build(TAKE),
    onnx=lambda b, y, x, indices: b.op("Gather", x, indices, axis=y.attrs["axis"]),
    rows=_gather_rows,
    batch=_gather_batch,
)
SCATTER = Op(
    "scatter",
    Kind.SCATTER,
    scatter_shape,
    _scatter,
    dtypes=_SCATTER_DTYPES,
    attributes={"axis": stored.axis(2)},
    load=lambda node: node.build(SCATTER_ADD),
    cost=scatter_cost,
    reads=2,
    batch=_scatter_batch,
)
PUT = Op(
    "put",
    Kind.SCATTER,
    scatter_shape,
    _put,
    dtypes="T int64 any -> T",
    attributes={"axis": stored.integer(0, 0)},
    load=_load_put,
    cost=scatter_cost,
    reads=2,
)
TAKE: Op = Op(
    "take",
    Kind.COMPOSITE,
    _take_shape,
    np.take,
    _take_grad,
    dtypes=_TAKE_DTYPES,
    attributes={"axis": stored.axis()},
    onnx=_take_onnx,
    expand=lambda x, indices, axis: gather(x, checked(indices, x, axis), axis),
    batch=_gather_batch,
)
# Zeros in the shape of the third input, with the first input added at the indices.
SCATTER_ADD: Op = Op(
    "scatter_add",
    Kind.COMPOSITE,
    scatter_shape,
    _scatter,
    lambda dy, y, i: take(dy, y.inputs[1], y.attrs["axis"]),
    dtypes=_SCATTER_DTYPES,
    attributes={"axis": stored.axis(2)},
    onnx=slicing.scatter_onnx(lambda x, indices, axis: take(x, indices, axis)),
    reads=2,
    expand=_checked_scatter,
    batch=_scatter_batch,
)


def scatter_mode(op: Op, attrs: Mapping[str, Any]) -> tuple[str, int, bool]:
    """What a scatter's kernel does.

    Returns "set", "add" or "max"; the end of the indexed axes; and whether it starts from zeros.
    """
    how = attrs.get("how", "set" if op is PUT else "add")
    return how, attrs["axis"] + attrs.get("span", 1), op is SCATTER


def as_indices(indices: Any, graph: Graph) -> Tensor:
    """`indices` as a tensor of integers. Raises `Mismatch` if they are anything else."""
    is_empty = isinstance(indices, list | tuple | range) and not indices
    tensor = sources.as_tensor(np.zeros(0, INT64) if is_empty else indices, graph)
    if tensor.dtype.kind not in "iu":
        raise Mismatch(MASK_ADVICE if tensor.dtype.kind == "b" else "indices must be integers")
    return tensor


def take(x: Any, indices: Any, axis: int | None = None, *, name: str | None = None) -> Tensor:
    """The entries of `x` at `indices` along `axis`, or of the flattened `x` if it is `None`.

    Negative indices count from the end. One that is out of range fails the run.
    """
    graph = graph_of([x, indices])
    x = sources.as_tensor(x, graph)
    if axis is None:
        x, axis = views.reshape(x, -1), 0
    with checking("take", name, x):
        indices, axis = as_indices(indices, graph), shapes.one_axis(axis, x.ndim)
    return apply(TAKE, [x, indices], x.dtype, name, axis=axis)


def take_along_axis(
    x: Any, indices: Any, axis: int | None = -1, *, name: str | None = None
) -> Tensor:
    """For each line of `x` along `axis`, its entries at the same line of `indices`.

    Both have the same number of axes, and the other axes broadcast. Negative indices count from the
    end, and one that is out of range fails the run.
    """
    graph = graph_of([x, indices])
    x = sources.as_tensor(x, graph)
    if axis is None:
        x, axis = views.reshape(x, -1), 0
    with checking("take_along_axis", name, x):
        indices, axis = as_indices(indices, graph), shapes.one_axis(axis, x.ndim)
    with checking("take_along_axis", name, x, indices):
        if indices.ndim != x.ndim:
            raise Mismatch("they must have the same number of axes")
        shapes.broadcast(*((*y.shape[:axis], 1, *y.shape[axis + 1 :]) for y in (x, indices)))
    indices = checked(indices, x, axis, f"{name or 'take_along_axis'}/check")
    return gather_along(x, indices, axis, name)


def gather_along(x: Tensor, indices: Tensor, axis: int, name: str | None = None) -> Tensor:
    """`take_along_axis` for int64 indices that are known to be in range."""
    return gather(views.reshape(x, -1), positions_along(x, indices, axis), 0, name)


def positions_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The positions in the flattened `x` that `gather_along` reads."""
    places = {a: indices if a == axis else sources.positions(x, a) for a in range(x.ndim)}
    return flat_positions(x, places)


def flat_positions(x: Tensor, places: Mapping[int, Tensor]) -> Tensor:
    """Positions along some axes of `x`, as positions along the one axis that those merge into."""
    (_, flat), *others = places.items()
    for axis, place in others:
        flat = flat * sources.size_of(x, axis) + place
    return flat


def merged_positions(x: Tensor, axis: int, span: int) -> Tensor:
    """The vector of positions along the axis that `span` axes of `x`, from `axis`, merge into."""
    return views.reshape(sources.iota(sources.shape(x)[axis : axis + span], x.graph), -1)


def merge_axes(x: Tensor, axis: int, span: int) -> Tensor:
    """`x` with `span` axes, from `axis`, as one. Unlike a size of -1, this suits an empty `x`."""
    if span == 1:
        return x
    sizes, [size] = sources.shape(x), sources.shape(merged_positions(x, axis, span))
    return views.reshape(x, (*sizes[:axis], size, *sizes[axis + span :]))
