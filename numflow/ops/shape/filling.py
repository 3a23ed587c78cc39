"""Tensors that are filled with one value. Each is a broadcast, and takes no memory.

The array API standard lets creation functions take a `device`. A session chooses where a graph
runs, so the device of a tensor is its graph: `device=x.device` makes a tensor beside `x`.
"""

from __future__ import annotations

from typing import Any

from numflow.errors import InvalidArgumentError
from numflow.graph import dtypes, shapes
from numflow.graph.build import error_context
from numflow.graph.core import Graph, Tensor
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.shape import views


def graph_for(device: Any, *values: Any) -> Graph:
    """The graph of a new tensor that is made from `values`, for a function's `device`."""
    if device is None:
        return graph_of(values)
    if not isinstance(device, Graph):
        complaint = (
            f"must be None or a tensor's `device`, which is its graph, not {device!r}; the session "
            "chooses between the CPU and a GPU"
        )
        raise InvalidArgumentError(error_context("The device of a tensor")(complaint))
    return graph_of([device.global_step, *values])


def _filled(value: int, sizes: Any, dtype: Any, device: Any, name: str | None) -> Tensor:
    graph = graph_for(device, *shapes.as_tuple(sizes))
    scalar = sources.scalar(value, graph.dtype if dtype is None else dtypes.as_dtype(dtype), graph)
    return views.broadcast_to(scalar, sizes, name=name)


def _filled_like(value: int, x: Any, dtype: Any, device: Any, name: str | None) -> Tensor:
    x = sources.as_tensor(x, graph_for(device, x))
    return _filled(value, sources.shape(x), x.dtype if dtype is None else dtype, x.graph, name)


def zeros(shape: Any, dtype: Any = None, *, device: Any = None, name: str | None = None) -> Tensor:
    """Zeros in the given shape, by default of the graph's dtype."""
    return _filled(0, shape, dtype, device, name)


def ones(shape: Any, dtype: Any = None, *, device: Any = None, name: str | None = None) -> Tensor:
    """Ones in the given shape, by default of the graph's dtype."""
    return _filled(1, shape, dtype, device, name)


def empty(shape: Any, dtype: Any = None, *, device: Any = None, name: str | None = None) -> Tensor:
    """The array API's tensor of unspecified values. They are zeros, which cost no more."""
    return _filled(0, shape, dtype, device, name)


def zeros_like(x: Any, dtype: Any = None, *, device: Any = None, name: str | None = None) -> Tensor:
    """Zeros with the shape of `x`, and by default its dtype."""
    return _filled_like(0, x, dtype, device, name)


def ones_like(x: Any, dtype: Any = None, *, device: Any = None, name: str | None = None) -> Tensor:
    """Ones with the shape of `x`, and by default its dtype."""
    return _filled_like(1, x, dtype, device, name)


def empty_like(x: Any, dtype: Any = None, *, device: Any = None, name: str | None = None) -> Tensor:
    """`empty` with the shape of `x`, and by default its dtype."""
    return _filled_like(0, x, dtype, device, name)


def full(
    shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None, name: str | None = None
) -> Tensor:
    """`fill_value`, which may be a tensor, broadcast to the given shape."""
    with graph_for(device, fill_value, *shapes.as_tuple(shape)):
        if not isinstance(fill_value, Tensor):
            fill_value = sources.constant(fill_value, dtype)
        elif dtype is not None:
            fill_value = fill_value.astype(dtype)
    return views.broadcast_to(fill_value, shape, name=name)


def full_like(
    x: Any, fill_value: Any, dtype: Any = None, *, device: Any = None, name: str | None = None
) -> Tensor:
    """`fill_value` in the shape of `x`, and by default its dtype."""
    x = sources.as_tensor(x, graph_for(device, x, fill_value))
    dtype = x.dtype if dtype is None else dtype
    return full(sources.shape(x), fill_value, dtype, device=x.graph, name=name)
