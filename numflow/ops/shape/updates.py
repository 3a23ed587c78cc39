"""`update`, the op behind `x.at[index]`: a copy of a tensor with values set, added or maximised.

The op sees `span` neighbouring axes of the tensor, from `axis`, as one axis, so that any index
needs no transpose and no reshape. That lets the compiler update a variable or a carry in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL
from numflow.graph.op import Kind, Op, expect
from numflow.ops import batching, onnx, sources, stored
from numflow.ops.math import elementwise, scalars
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import filling, indexing, slicing, views
from numflow.ops.stored import StoredNode


def update(
    x: Tensor, indices: Tensor, values: Tensor, how: str, axis: int = 0, span: int = 1
) -> Tensor:
    """`x` with `values` at int64 `indices` that are known to be in range.

    `how` is "set", "add" or "max". The values are applied in order, so the last one set wins.
    """
    return apply(UPDATE, [values, indices, x], x.dtype, axis=axis, span=span, how=how)


def _reference(values: Array, indices: Array, x: Array, axis: int, span: int, how: str) -> Array:
    size = shapes.product(x.shape[axis : axis + span])
    result = np.array(x).reshape(*x.shape[:axis], size or 0, *x.shape[axis + span :])
    places: Any = (*[slice(None)] * axis, indices)
    if how == "set":
        result[places] = values
    else:
        (np.add if how == "add" else np.maximum).at(result, places, values)
    return result.reshape(x.shape)


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    (values, indices, x), axis, span = y.inputs, y.attrs["axis"], y.attrs["span"]

    def picked(whole: Tensor) -> Tensor:
        return indexing.gather(indexing.merge_axes(whole, axis, span), indices, axis)

    if y.attrs["how"] == "add":
        return dy if i else picked(dy)
    if y.attrs["how"] == "max":  # As in `nf.max`, ties share the gradient evenly.
        hits, own_hits = (values == picked(y)).astype(y.dtype), (x == y).astype(y.dtype)
        share = dy / update(own_hits, indices, hits, "add", axis, span)
        return scalars.chain(own_hits, share) if i else scalars.chain(hits, picked(share))
    if i:
        return update(dy, indices, filling.zeros_like(values), "set", axis, span)
    if not indices.ndim:
        return picked(dy)
    turns = sources.iota(sources.shape(indices), y.graph)
    nobody = filling.zeros_like(indexing.merged_positions(x, axis, span))
    is_last = indexing.gather(update(nobody, indices, turns, "set"), indices) == turns
    is_last = views.expand_dims(is_last, range(indices.ndim, values.ndim - axis))
    return elementwise.where(is_last, picked(dy), 0)


def _onnx(b: OnnxBuilder, y: Tensor, *_: str) -> str:
    """ONNX leaves open which of repeated indices is stored, and what a maximum does with NaN."""
    (values, indices, x), axis, span = y.inputs, y.attrs["axis"], y.attrs["span"]
    x, wide = indexing.merge_axes(x, axis, span), onnx.wide(y.dtype)
    values, flat = indexing.merge_axes(values, axis, indices.ndim), indices.reshape(-1)
    if y.attrs["how"] == "set":  # Each place takes the latest of its old and new values.
        old = sources.iota([sources.shape(x)[axis]], y.graph)
        new = sources.iota(sources.shape(flat), y.graph) + sources.size_of(old, 0)
        latest = b.op("ScatterElements", *map(b.name, (old, flat, new)), reduction="max")
        result = b.op("Gather", b.name(slicing.concatenate([x, values], axis)), latest, axis=axis)
    else:
        places = views.expand_dims(flat, range(1, x.ndim - axis))
        places = views.broadcast_to(places, sources.shape(values))

        def scattered(old: Tensor, new: Tensor, how: str) -> str:
            names = map(b.name, (old.astype(wide), places, new.astype(wide)))
            return b.op("ScatterElements", *names, axis=axis, reduction=how)

        result = scattered(x, values, y.attrs["how"])
        if y.attrs["how"] == "max" and wide.kind == "f":
            nans = b.cast(scattered(x != x, values != values, "add"), wide, BOOL)
            result = b.op("Where", nans, b.constant(np.nan, wide), result)
        result = b.cast(result, wide, y.dtype)
    return b.op("Reshape", result, b.op("Shape", b.name(y.inputs[2])), allowzero=1)


def _batch(b: batching.Batch) -> Tensor:
    """Batched indices make the batch axis one of the indexed axes, next to the others."""
    if not b.is_batched[1]:
        return b.apply([b.full(0), b.inputs[1], b.full(2)], axis=b.y.attrs["axis"] + 1)
    axis, span, indices = b.y.attrs["axis"], b.y.attrs["span"], b.inputs[1]
    size = sources.size_of(indexing.merged_positions(b.example(2), axis, span), 0)
    values, x = (batching.move(b.full(i), 0, axis) for i in (0, 2))
    places = sources.positions(indices, 0) * size + indices
    return batching.move(b.apply([values, places, x], span=span + 1), axis, 0)


def _parse_how(value: Any, inputs: Sequence[Tensor]) -> Any:
    expect(value in ("set", "add", "max"), '"set", "add" or "max"')
    return value


def _check(values: Tensor, indices: Tensor, x: Tensor, axis: int, span: int, how: str) -> None:
    expect(axis + span <= x.ndim, f"{axis + span} axes")
    expect(how == "set" or x.dtype != BOOL, "numbers")


def _load(node: StoredNode) -> Tensor:
    """Adds a check of the indices, which the kernels trust."""
    values, indices, x = node.inputs
    places = indexing.merged_positions(x, node.attrs["axis"], node.attrs["span"])
    return node.build(inputs=[values, indexing.checked(indices, places, 0), x])


UPDATE: Op = Op(
    "update",
    Kind.SCATTER,
    indexing.scatter_shape,
    _reference,
    _grad,
    dtypes="T int64 T -> T",
    attributes={"axis": stored.axis(2), "span": stored.integer(1, 32), "how": _parse_how},
    check=_check,
    load=_load,
    onnx=_onnx,
    cost=indexing.scatter_cost,
    batch=_batch,
)
