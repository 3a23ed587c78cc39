"""Tensors that are filled with one number. Each is a broadcast scalar, and takes no memory."""

from __future__ import annotations

from typing import Any

from numflow.graph import dtypes, shapes
from numflow.graph.core import Tensor
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.shape import views


def _filled(value: int, sizes: Any, dtype: Any, name: str | None) -> Tensor:
    graph = graph_of(shapes.as_tuple(sizes))
    scalar = sources.scalar(value, graph.dtype if dtype is None else dtypes.as_dtype(dtype), graph)
    return views.broadcast_to(scalar, sizes, name=name)


def zeros(shape: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
    """Zeros in the given shape."""
    return _filled(0, shape, dtype, name)


def ones(shape: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
    """Ones in the given shape."""
    return _filled(1, shape, dtype, name)


def full_like(x: Any, value: int, dtype: Any = None, name: str | None = None) -> Tensor:
    """`value` in the shape of `x`, and by default its dtype."""
    x = sources.as_tensor(x)
    with x.graph:
        return _filled(value, sources.shape(x), x.dtype if dtype is None else dtype, name)


def zeros_like(x: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
    """Zeros with the shape of `x`, and by default its dtype."""
    return full_like(x, 0, dtype, name)


def ones_like(x: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
    """Ones with the shape of `x`, and by default its dtype."""
    return full_like(x, 1, dtype, name)
