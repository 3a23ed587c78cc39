"""Tensors that are not computed from others, and shape attributes that hold run-time sizes.

A *shape input* is an input of which an op uses only the shape. An op that must produce a run-time
size, such as a reshape to `nf.shape(x)`, takes `x` as a shape input and refers to its axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow import _memory
from numflow._memory import Array, ErrorContext
from numflow.errors import InvalidArgumentError
from numflow.graph import dtypes, shapes
from numflow.graph.build import apply, checking, error_context
from numflow.graph.core import METHODS, Graph, Node, Tensor
from numflow.graph.dtypes import INT64, DType
from numflow.graph.op import Kind, Op, Parser, expect
from numflow.graph.shapes import Mismatch, Shape
from numflow.graph.walk import explain, graph_of
from numflow.ops import stored
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.stored import StoredNode


class Like(NamedTuple):
    """In a `shape` attribute: the size of axis `axis` of the op's shape input `number`."""

    number: int
    axis: int


Template = tuple[int | Like, ...]


def template(shape: Any, *, lowest: int = 0) -> tuple[Template, list[Tensor]]:
    """Converts a user's shape to an attribute, and lists the shape inputs that it refers to."""
    sizes: list[int | Like] = []
    shape_inputs: list[Tensor] = []
    for size in shapes.as_tuple(shape):
        if isinstance(size, Tensor) and size.op is not SIZE:
            size = METHODS["as_size"](size)  # It needs ops that build on this module.
        if isinstance(size, Tensor):
            sizes.append(Like(len(shape_inputs), size.attrs["axis"]))
            shape_inputs.append(size.inputs[0])
        elif size is None:
            raise Mismatch(f"a run-time size must be an entry of nf.shape(x), not {size!r}")
        elif (number := shapes.whole(size, "a size")) < lowest:
            raise Mismatch(f"a size cannot be {number}")
        else:
            sizes.append(number)
    return tuple(sizes), shape_inputs


def template_parser(lowest: int = 0) -> Parser:
    """A parser of a stored `Template`, in which no size is below `lowest`."""
    whole = stored.checked_integer
    return stored.each(
        lambda size, inputs: (
            Like(*map(whole, size)) if isinstance(size, list) else whole(size, lowest)
        )
    )


def resolve(shape: Template, shape_inputs: Sequence[Shape]) -> Shape:
    """The shape that a template stands for, given the shapes of the op's shape inputs."""
    return tuple(shape_inputs[s.number][s.axis] if isinstance(s, Like) else s for s in shape)


def resolve_arrays(shape: Template, shape_inputs: Sequence[Array]) -> Any:
    return resolve(shape, [array.shape for array in shape_inputs])


def shape_onnx(b: OnnxBuilder, y: Tensor) -> str:
    """Emits the shape of `y`, whose op has a `shape` attribute, as an ONNX vector."""
    if None not in y.shape:
        return b.constant(y.shape)
    shape_inputs = y.inputs[y.op.reads :]
    sizes = (
        b.size(shape_inputs[s.number], s.axis) if isinstance(s, Like) else b.constant([s])
        for s in y.attrs["shape"]
    )
    return b.op("Concat", *sizes, axis=0)


def load_array(node: StoredNode) -> Tensor:
    """Loads a constant or a variable, as a constant that shares the memory of the file's array."""
    array = node.model.arrays[node.attrs["array"]]
    dtypes.as_dtype(array.dtype)
    return hold(array, node.model.graph)


def stored_scalar(x: Tensor) -> int:
    """The value of `x`, for a `load` that needs it to be a scalar constant."""
    expect(x.op is CONSTANT and not x.ndim, f"{x.name!r} to be a stored scalar")
    return int(x.attrs["value"])


def _iota_onnx(b: OnnxBuilder, y: Tensor) -> str:
    count = b.op("ReduceProd", shape := shape_onnx(b, y), keepdims=0) if y.ndim else b.constant(1)
    numbers = b.op("Range", b.constant(0), count, b.constant(1))
    return b.op("Reshape", numbers, shape, allowzero=1) if y.ndim else b.constant(0)


def _count_up(*shape_inputs: Array, shape: Template) -> Array:
    sizes = resolve_arrays(shape, shape_inputs)
    return np.arange(np.prod(sizes, dtype=INT64)).reshape(sizes)


PLACEHOLDER = Op(
    "placeholder",
    Kind.SOURCE,
    lambda shape: shape,
    dtypes="-> any",
    load=lambda node: placeholder(node.dtype, node.shape),
)
CONSTANT: Op = Op(
    "constant",
    Kind.SOURCE,
    lambda value: value.shape,
    lambda value: value,
    dtypes="-> any",
    attributes={"array": stored.text},  # A file holds the value apart, under this name.
    load=load_array,
    onnx=lambda b, y: b.constant(y.attrs["value"], y.dtype, y.name),
)
SIZE = Op(
    "size",
    Kind.SOURCE,
    lambda x, axis: (),
    lambda x, axis: np.int64(x.shape[axis]),
    dtypes="any -> int64",
    attributes={"axis": stored.axis()},
    onnx=lambda b, y: b.op("Squeeze", b.size(y.inputs[0], y.attrs["axis"])),
    reads=0,
)
# Each element is its own row-major position. The tensor takes no memory.
IOTA = Op(
    "iota",
    Kind.SOURCE,
    lambda *shape_inputs, shape: resolve(shape, shape_inputs),
    _count_up,
    dtypes="any* -> int64",
    attributes={"shape": template_parser()},
    onnx=_iota_onnx,
    reads=0,
)
# The numbers 0, 1, ... up to a dataset's batch size. That size follows from the session's state
# alone, so it is known before the run is bound. A size of 0 means the end of the data.
BATCH_RANGE = Op("extent", Kind.SOURCE, lambda count: (None,), np.arange, reads=0)
IDENTITY = Op(
    "identity",
    Kind.COMPOSITE,
    lambda x: x,
    lambda x: x,
    lambda dy, y, i: dy,
    dtypes="T -> T",
    elementwise=True,
    expand=lambda x: x,
)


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
    """A copy of `value`. Python floats get the graph's dtype; arrays keep their own.

    A number that is out of the range of `dtype` is refused.
    """
    in_context = error_context("constant", name)
    if dtype is None:
        array = snapshot(dtypes.to_array(value, in_context), in_context)
    else:
        array = dtypes.cast(dtypes.numeric(value, in_context), dtypes.as_dtype(dtype), in_context)
    return hold(array, graph_of(), name)


def snapshot(array: Array, in_context: ErrorContext) -> Array:
    """A dense copy of `array`, which later changes to the original do not affect."""
    _memory.require(array.nbytes, in_context)
    return np.array(array, order="C")


def hold(array: Array, graph: Graph, name: str | None = None) -> Tensor:
    """A constant that uses the memory of the dense `array`."""
    return apply(CONSTANT, [], array.dtype, name, graph=graph, value=array)


def scalar(value: Any, dtype: DType, graph: Graph) -> Tensor:
    return hold(np.array(value, dtype), graph)


def as_tensor(value: Any, graph: Graph | None = None) -> Tensor:
    """Returns a tensor unchanged, and makes any other value a constant in `graph`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Node):
        raise InvalidArgumentError(explain(value, "is an operation, and has no value to work on"))
    with graph or graph_of():
        return constant(value)


def shape(x: Any) -> tuple[int | Tensor, ...]:
    """The sizes of `x`: ints, and int64 scalars for those known only at run time.

    The entries, and formulas of them such as `n * 2` or `n - 1`, can be used in any shape.
    """
    x = as_tensor(x)
    return tuple(size_of(x, axis) if size is None else size for axis, size in enumerate(x.shape))


def size_of(x: Tensor, axis: int) -> Tensor:
    """The size of an axis of `x` as an int64 scalar, which is a constant if the size is known."""
    if x.shape[axis] is not None:
        return scalar(x.shape[axis], INT64, x.graph)
    return apply(SIZE, [x], INT64, axis=axis % x.ndim)


def iota(sizes: Any, graph: Graph | None = None) -> Tensor:
    """The numbers 0, 1, 2 and so on, in row-major order in the shape `sizes`."""
    attribute, shape_inputs = template(sizes)
    return apply(IOTA, shape_inputs, INT64, graph=graph, shape=attribute)


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's index along `axis`, in a shape that broadcasts against `x`."""
    sizes = shape(x)
    return iota([sizes[axis]] + [1] * (x.ndim - 1 - axis % x.ndim), x.graph)


def named(x: Tensor, name: str | None) -> Tensor:
    """Returns `x` under `name`, for a function that turns out to have nothing else to do."""
    return x if name is None else apply(IDENTITY, [x], x.dtype, name)
