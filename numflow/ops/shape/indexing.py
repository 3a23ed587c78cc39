"""Indexing by integer arrays: `take`, the gathers and scatters behind it, and `x[...]`."""

from __future__ import annotations

import math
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


def _take_shape(x: Shape, indices: Shape, axis: int) -> Shape:
    return (*x[:axis], *indices, *x[axis + 1 :])


def _scatter_shape(updates: Shape, indices: Shape, like: Shape, axis: int) -> Shape:
    for have, want in zip(updates, _take_shape(like, indices, axis), strict=True):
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


def checked(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """Makes negative `indices` count from 0. An index out of range fails the run, and becomes 0."""
    indices, size = indices.astype(INT64), sources.size_of(x, axis)
    message = f"got the index {{value}}, which is out of range for axis {axis} of size {{limit}}"
    ok = elementwise.require((indices >= -size) & (indices < size), message, indices, size)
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
    if indices.scans and not indices.ndim and not axis:  # A scan's rows stay on the first axis.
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


def _scatter_cost(result: Any, updates: Any, indices: Any) -> int:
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
    _scatter_shape,
    _scatter,
    dtypes=_SCATTER_DTYPES,
    attributes={"axis": stored.axis(2)},
    load=lambda node: node.build(SCATTER_ADD),
    cost=_scatter_cost,
    reads=2,
    batch=_scatter_batch,
)
PUT = Op(
    "put",
    Kind.SCATTER,
    _scatter_shape,
    _put,
    dtypes="T int64 any -> T",
    attributes={"axis": stored.integer(0, 0)},
    load=_load_put,
    cost=_scatter_cost,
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
    _scatter_shape,
    _scatter,
    lambda dy, y, i: take(dy, y.inputs[1], y.attrs["axis"]),
    dtypes=_SCATTER_DTYPES,
    attributes={"axis": stored.axis(2)},
    onnx=slicing.scatter_onnx(lambda x, indices, axis: take(x, indices, axis)),
    reads=2,
    expand=_checked_scatter,
    batch=_scatter_batch,
)


def _require_integers(indices: Tensor) -> None:
    if indices.dtype.kind == "b":
        raise Mismatch(
            "a mask cannot be an index, because the result's size would depend on its values. For "
            "a NumPy mask, index with np.nonzero(mask). nf.where(mask, x, 0) keeps the shape of x: "
            "divide its sum by nf.sum(mask) for the mean of the chosen elements"
        )
    if indices.dtype.kind not in "iu":
        raise Mismatch("indices must be integers")


def _as_indices(indices: Any, graph: Graph) -> Tensor:
    is_empty = isinstance(indices, list | tuple | range) and not indices
    return sources.as_tensor(np.zeros(0, INT64) if is_empty else indices, graph)


def take(x: Any, indices: Any, axis: int | None = None, *, name: str | None = None) -> Tensor:
    """The entries of `x` at `indices` along `axis`, or of the flattened `x` if it is `None`.

    Negative indices count from the end. One that is out of range fails the run.
    """
    graph = graph_of([x, indices])
    x, indices = sources.as_tensor(x, graph), _as_indices(indices, graph)
    if axis is None:
        x, axis = views.reshape(x, -1), 0
    with checking("take", name, x, indices):
        _require_integers(indices)
        axis = shapes.one_axis(axis, x.ndim)
    return apply(TAKE, [x, indices], x.dtype, name, axis=axis)


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | list | tuple | range) or getattr(item, "ndim", 0) > 0


def _spell_out(index: Any, rank: int) -> list[Any]:
    """Expands `...` and missing axes, so that `index` has an item for each axis and each `None`."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, item in enumerate(items) if item is ...]
    missing = rank - sum(item is not None and item is not ... for item in items)
    if len(ellipses) > 1 or missing < 0:
        raise Mismatch("there are too many indices")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def _entry(item: Any) -> Any:
    if _is_array(item):
        return slicing.WHOLE
    if not isinstance(item, slice):
        return shapes.whole(item, "an index")
    bounds = item.start, item.stop, item.step
    entry = tuple(b if b is None else shapes.whole(b, "a slice's bound") for b in bounds)
    if entry[2] == 0:
        raise Mismatch("a slice's step cannot be 0")
    return entry


def subscript(x: Tensor, index: Any) -> Tensor:
    """`x[index]`: integers, slices, `...`, `None`, and arrays of integers, as in NumPy."""
    with checking("slice", None, x):
        items = _spell_out(index, x.ndim)
        entries = tuple(_entry(item) for item in items if item is not None)
    if any(entry != slicing.WHOLE for entry in entries):
        x = slicing.sliced(x, entries)
    kept = [item for item in items if item is None or isinstance(item, slice) or _is_array(item)]
    if new_axes := [axis for axis, item in enumerate(kept) if item is None]:
        x = views.expand_dims(x, new_axes)
    arrays = {axis: item for axis, item in enumerate(kept) if _is_array(item)}
    return _pick(x, arrays, _are_apart(index)) if arrays else x


def _are_apart(index: Any) -> bool:
    """Whether a slice, `...` or `None` stands between two of the arrays and integers of `index`."""
    items = index if isinstance(index, tuple) else [index]
    picks = [i for i, v in enumerate(items) if not (v is None or v is ... or isinstance(v, slice))]
    return picks[-1] - picks[0] >= len(picks)


def _pick(x: Tensor, arrays: dict[int, Any], to_front: bool) -> Tensor:
    """Indexes some axes of `x` by `arrays`, which broadcast together (NumPy's advanced indexing).

    The arrays' shape takes the place of those axes, or with `to_front` it comes first.
    """
    first = 0 if to_front else min(arrays)
    if list(arrays) == [first]:
        return take(x, arrays[first], first)
    indices = {axis: _as_indices(item, x.graph) for axis, item in arrays.items()}
    with checking("slice", None, x, *indices.values()):
        for item in indices.values():
            _require_integers(item)
        shapes.broadcast(*(item.shape for item in indices.values()))
    flat: Any = 0
    for axis, item in indices.items():
        flat = flat * sources.size_of(x, axis) + checked(item, x, axis)
    others = [axis for axis in range(x.ndim) if axis not in arrays]
    sizes = [sources.shape(x)[axis] for axis in others]
    merged: Any = [x.shape[axis] for axis in arrays]
    x = views.transpose(x, [*others[:first], *arrays, *others[first:]])
    sizes.insert(first, -1 if None in merged else math.prod(merged))
    return gather(views.reshape(x, sizes), flat, first)
