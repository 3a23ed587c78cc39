"""Tensors that are not computed from others, and shapes that borrow run-time sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow import _memory
from numflow._memory import Array, Blame
from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes, shapes
from numflow.graph.build import apply, blaming, checking
from numflow.graph.dtypes import INT64, DType
from numflow.graph.graph import Graph
from numflow.graph.node import Node, explain
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Mismatch, Shape
from numflow.graph.tensor import Tensor
from numflow.ops.math import elementwise
from numflow.ops.shape import views


class Like(NamedTuple):
    """In a `shape` attribute: the size of axis `axis` of the op's `lender`-th shape-only input."""

    lender: int
    axis: int


Template = tuple[int | Like, ...]


def template(shape: Any, *, lowest: int = 0) -> tuple[Template, list[Tensor]]:
    """A user's shape as an attribute, and the tensors that it borrows sizes from."""
    sizes: list[int | Like] = []
    lenders: list[Tensor] = []
    for size in shapes.as_tuple(shape):
        if isinstance(size, Tensor) and size.op is SIZE:
            sizes.append(Like(len(lenders), size.attrs["axis"]))
            lenders.append(size.inputs[0])
        elif size is None or isinstance(size, Tensor):
            raise Mismatch(f"a run-time size must be an entry of nf.shape(x), not {size!r}")
        elif (number := shapes.whole(size, "a size")) < lowest:
            raise Mismatch(f"a size cannot be {number}")
        else:
            sizes.append(number)
    return tuple(sizes), lenders


def resolve(shape: Template, lenders: Sequence[Shape]) -> Shape:
    return tuple(lenders[s.lender][s.axis] if isinstance(s, Like) else s for s in shape)


def resolve_arrays(shape: Template, lenders: Sequence[Array]) -> Any:
    return resolve(shape, [array.shape for array in lenders])


def _count_up(*lenders: Array, shape: Template) -> Array:
    sizes = resolve_arrays(shape, lenders)
    return np.arange(np.prod(sizes, dtype=INT64)).reshape(sizes)


PLACEHOLDER = Op("placeholder", Kind.SOURCE, lambda shape: shape)
CONSTANT = Op("constant", Kind.SOURCE, lambda value: value.shape, lambda value: value)
SIZE = Op("size", Kind.SOURCE, lambda x, axis: (), lambda x, axis: np.int64(x.shape[axis]), reads=0)
# Each element is its own row-major position. It takes no memory.
IOTA = Op("iota", Kind.SOURCE, lambda *lenders, shape: resolve(shape, lenders), _count_up, reads=0)
# 0, 1, ... up to a count that follows from the state alone, so it is known before the run is
# bound. A count of 0 is the end of the data.
EXTENT = Op("extent", Kind.SOURCE, lambda count: (None,), np.arange, reads=0)


def placeholder(dtype: Any, shape: Sequence[int | None], name: str | None = None) -> Tensor:
    """A tensor that each run must feed. `None` in `shape` is a size that the feed decides."""
    with checking("placeholder", name):
        if shape is None:
            raise Mismatch("the number of axes must be known; use None for each unknown size")
        sizes = tuple(s if s is None else shapes.whole(s, "a size") for s in shapes.as_tuple(shape))
        if any(size is not None and size < 0 for size in sizes):
            raise Mismatch(f"{shapes.show(sizes)} has a negative size; an unknown one is None")
    return apply(PLACEHOLDER, [], dtypes.as_dtype(dtype), name, shape=sizes)


def constant(value: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
    """A copy of `value`. Python floats become float32; arrays keep their dtype.

    A number that is out of the range of `dtype` is refused.
    """
    blame = blaming("constant", name)
    if dtype is None:
        array = snapshot(dtypes.to_array(value, blame), blame)
    else:
        array = dtypes.cast(dtypes.numeric(value, blame), dtypes.as_dtype(dtype), blame)
    return hold(array, context.graph_of(), name)


def snapshot(array: Array, blame: Blame) -> Array:
    """A dense copy, which later changes to `array` do not reach."""
    _memory.require(array.nbytes, blame)
    return np.array(array, order="C")


def hold(array: Array, graph: Graph, name: str | None = None) -> Tensor:
    """A constant that uses the memory of the dense `array`."""
    return apply(CONSTANT, [], array.dtype, name, graph=graph, value=array)


def scalar(value: Any, dtype: DType, graph: Graph) -> Tensor:
    return hold(np.array(value, dtype), graph)


def as_tensor(value: Any, graph: Graph | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Node):
        raise InvalidArgumentError(explain(value, "is an operation, and has no value to work on"))
    with graph or context.graph_of():
        return constant(value)


def shape(x: Any) -> tuple[int | Tensor, ...]:
    """The sizes of `x`: ints, and int64 scalars for those known only at run time.

    The entries can be used wherever a shape is taken.
    """
    x = as_tensor(x)
    return tuple(size_of(x, axis) if size is None else size for axis, size in enumerate(x.shape))


def size_of(x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] is not None:
        return scalar(x.shape[axis], INT64, x.graph)
    return apply(SIZE, [x], INT64, axis=axis % x.ndim)


def iota(sizes: Any, graph: Graph | None = None) -> Tensor:
    attribute, lenders = template(sizes)
    return apply(IOTA, lenders, INT64, graph=graph, shape=attribute)


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's index along `axis`, in a shape that broadcasts against `x`."""
    sizes = shape(x)
    return iota([sizes[axis]] + [1] * (x.ndim - 1 - axis % x.ndim), x.graph)


def _filled(value: int, sizes: Any, dtype: Any, name: str | None) -> Tensor:
    graph = context.graph_of(shapes.as_tuple(sizes))
    return views.broadcast_to(scalar(value, dtypes.as_dtype(dtype), graph), sizes, name=name)


def zeros(shape: Any, dtype: Any = "float32", *, name: str | None = None) -> Tensor:
    """Zeros in the given shape."""
    return _filled(0, shape, dtype, name)


def ones(shape: Any, dtype: Any = "float32", *, name: str | None = None) -> Tensor:
    """Ones in the given shape."""
    return _filled(1, shape, dtype, name)


def full_like(x: Any, value: int, dtype: Any = None, name: str | None = None) -> Tensor:
    x = as_tensor(x)
    with x.graph:
        return _filled(value, shape(x), x.dtype if dtype is None else dtype, name)


def zeros_like(x: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
    """Zeros with the shape of `x`, and by default its dtype."""
    return full_like(x, 0, dtype, name)


def ones_like(x: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
    """Ones with the shape of `x`, and by default its dtype."""
    return full_like(x, 1, dtype, name)


def named(x: Tensor, name: str | None) -> Tensor:
    """`x` under `name`, for a function that turns out to have nothing else to do."""
    return x if name is None else elementwise.identity(x, name=name)
