"""Ops that turn positions into values and values into positions."""

from __future__ import annotations

from typing import Any

from numflow.graph import shapes
from numflow.graph.build import checking
from numflow.graph.shapes import Mismatch
from numflow.graph.tensor import Tensor
from numflow.ops import elementwise, sources, views


def one_hot(
    indices: Any, depth: Any, *, axis: int = -1, dtype: Any = "float32", name: str | None = None
) -> Tensor:
    """A new axis of size `depth`, with 1 at each index. One out of range gives only zeros."""
    indices = sources.as_tensor(indices, depth.graph if isinstance(depth, Tensor) else None)
    with checking("one_hot", name, indices):
        if indices.dtype.kind not in "iu":
            raise Mismatch("indices must be integers")
        axis = shapes.one_axis(axis, indices.ndim + 1)
        classes = sources.iota([depth] + [1] * (indices.ndim - axis), indices.graph)
    return elementwise.cast(views.expand_dims(indices, axis) == classes, dtype, name=name)
