"""Views: ops that move no data, but give their input's memory another shape and other strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numflow.graph import shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Tensor
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Mismatch, Shape, is_unit
from numflow.graph.walk import graph_of
from numflow.ops import onnx, sources, stored
from numflow.ops.onnx import OnnxBuilder


def _reshape_shape(x: Shape, *shape_inputs: Shape, shape: sources.Template) -> Shape:
    sizes = sources.resolve(shape, shape_inputs)
    if sizes.count(-1) > 1:
        raise Mismatch("only one size can be -1")
    given = [size for size in sizes if size != -1]
    have, want = shapes.product(x), shapes.product(given)
    if have is None or want is None:
        return tuple(None if size == -1 else size for size in sizes)
    if (want == 0 or have % want) if -1 in sizes else have != want:
        raise Mismatch(f"{have} elements do not make the shape {shapes.show(sizes)}")
    return tuple(have // want if size == -1 else size for size in sizes)


def only_moves_units(before: Shape, after: Shape) -> bool:
    """Whether a reshape just adds and drops axes of size 1, so that any strides will do."""
    kept = [size for size in before if not is_unit(size)]
    return kept == [size for size in after if not is_unit(size)] and kept.count(None) < 2


def _reshape_view(strides: Shape, result: Shape, x: Shape, *_: Shape, **attrs: Any) -> Any:
    if not only_moves_units(x, result):
        return 0, shapes.row_major(result)  # The compiler has made the input dense.
    kept = (stride for stride, size in zip(strides, x, strict=True) if not is_unit(size))
    return 0, tuple(0 if is_unit(size) else next(kept) for size in result)


def _reshape_rows(y: Tensor) -> tuple[bool, ...]:
    x = y.inputs[0]
    row = shapes.product(x.shape[1:])
    return (x.ndim > 0 and bool(row) and row == shapes.product(y.shape[1:]),)


def _reshape_onnx(b: OnnxBuilder, y: Tensor, x: str) -> str:
    if y.shape.count(None) == 1 and 0 not in y.shape and _can_infer_size(b, y):
        return b.op("Reshape", x, b.constant([size or -1 for size in y.shape]))
    return b.op("Reshape", x, sources.shape_onnx(b, y), allowzero=1)


def _can_infer_size(b: OnnxBuilder, y: Tensor) -> bool:
    """Whether the one run-time size of the reshape `y` is sure to be what -1 would give."""
    if -1 in y.attrs["shape"]:
        return not any(isinstance(size, sources.Like) for size in y.attrs["shape"])
    before, after = (
        [(z, axis) for axis, size in enumerate(z.shape) if size != 1] for z in (y.inputs[0], y)
    )
    return len(before) == len(after) and all(map(b.is_same_size, before, after))


def _parse_permutation(value: Any, inputs: Sequence[Tensor]) -> Any:
    axes = stored.each(stored.axis())(value, inputs)
    expect(sorted(axes) == list(range(inputs[0].ndim)), "each axis once")
    return axes


def broadcast_rows(y: Tensor) -> tuple[bool, ...]:
    """The `rows` rule of a broadcasting op: an input is row-local unless broadcast across rows."""
    return tuple(x.ndim == y.ndim and not is_unit(x.shape[0]) for x in y.inputs)


def _broadcast_onnx(b: OnnxBuilder, y: Tensor, x: str) -> str:
    for axis in range(-y.ndim, 0):  # `Expand` would also broadcast a run-time size of 1.
        if own := onnx.aligned(y.inputs[:1], axis):
            size = y.attrs["shape"][axis]
            is_run_time = isinstance(size, sources.Like)
            b.require_equal(
                y, [*own, (y.inputs[1 + size.number], size.axis) if is_run_time else size]
            )
    return b.op("Expand", x, sources.shape_onnx(b, y))


def _broadcast_shape(x: Shape, *shape_inputs: Shape, shape: sources.Template) -> Shape:
    sizes = sources.resolve(shape, shape_inputs)
    if len(x) > len(sizes):
        raise Mismatch(f"the shape {shapes.show(sizes)} has fewer axes")
    for have, want in zip(reversed(x), reversed(sizes), strict=False):
        if not is_unit(have):
            shapes.same(have, want, f" in the shape {shapes.show(sizes)}")
    return sizes


def _batch_shape(b: Any) -> tuple[int | Tensor, ...]:
    """The shape of the batched result of a reshape or broadcast, for the `batching.Batch` `b`."""
    return b.size, *sources.shape(b.apply([b.example(0), *b.inputs[1:]]))


def stretch(strides: Shape, shape: Shape, rank: int) -> Shape:
    """The strides of an array that is broadcast to `rank` axes."""
    own = (0 if is_unit(size) else stride for stride, size in zip(strides, shape, strict=True))
    return (*[0] * (rank - len(shape)), *own)


RESHAPE = Op(
    "reshape",
    Kind.VIEW,
    _reshape_shape,
    lambda x, *shape_inputs, shape: x.reshape(sources.resolve_arrays(shape, shape_inputs)),
    lambda dy, y, i: reshape(dy, sources.shape(y.inputs[0])),
    dtypes="T any* -> T",
    attributes={"shape": sources.template_parser(lowest=-1)},
    onnx=_reshape_onnx,
    reads=1,
    rows=_reshape_rows,
    view=_reshape_view,
    batch=lambda b: reshape(b.inputs[0], _batch_shape(b)),
)
TRANSPOSE = Op(
    "transpose",
    Kind.VIEW,
    lambda x, axes: tuple(x[axis] for axis in axes),
    lambda x, axes: x.transpose(axes),
    lambda dy, y, i: transpose(dy, np.argsort(y.attrs["axes"])),
    dtypes="T -> T",
    attributes={"axes": _parse_permutation},
    onnx=lambda b, y, x: b.op("Transpose", x, perm=y.attrs["axes"]) if y.ndim else x,
    rows=lambda y: (y.attrs["axes"][0] == 0,),
    view=lambda strides, result, x, axes: (0, tuple(strides[axis] for axis in axes)),
    batch=lambda b: b.apply(axes=(0, *(axis + 1 for axis in b.y.attrs["axes"]))),
)
BROADCAST_TO = Op(
    "broadcast_to",
    Kind.VIEW,
    _broadcast_shape,
    lambda x, *shape_inputs, shape: np.broadcast_to(x, sources.resolve_arrays(shape, shape_inputs)),
    lambda dy, y, i: dy,  # Autodiff sums every gradient to the shape of its input.
    dtypes="T any* -> T",
    attributes={"shape": sources.template_parser()},
    onnx=_broadcast_onnx,
    reads=1,
    rows=lambda y: broadcast_rows(y)[:1],
    view=lambda strides, result, x, *shape_inputs, shape: (0, stretch(strides, x, len(result))),
    batch=lambda b: broadcast_to(b.aligned(0), _batch_shape(b)),
)


def _with_known_rest(x: Tensor, shape: sources.Template, inputs: list[Tensor]) -> sources.Template:
    """Replaces -1 by a number, if the run-time sizes in `shape` are exactly those of `x`."""
    used = [s.axis if inputs[s.number] is x else -1 for s in shape if isinstance(s, sources.Like)]
    have = math.prod(size for size in x.shape if size is not None)
    want = -math.prod(size for size in shape if isinstance(size, int))
    if sorted(used) != [i for i, size in enumerate(x.shape) if size is None] or want < 1:
        return shape
    if have % want or shape.count(-1) > 1:
        return shape
    return tuple(have // want if size == -1 else size for size in shape)


def _to_shape(op: Op, x: Any, shape: Any, name: str | None, lowest: int) -> Tensor:
    x = sources.as_tensor(x, graph_of([x, *shapes.as_tuple(shape)]))
    with checking(op.name, name, x):
        template, shape_inputs = sources.template(shape, lowest=lowest)
    if -1 in template and shape_inputs:
        template = _with_known_rest(x, template, shape_inputs)
    if template == x.shape:
        return sources.named(x, name)
    return apply(op, [x, *shape_inputs], x.dtype, name, shape=template)


def reshape(x: Any, shape: Any, *, copy: bool | None = None, name: str | None = None) -> Tensor:
    """The elements of `x` in another shape, in which one size may be -1.

    `copy`, from the array API standard, makes no difference: a tensor never changes.
    """
    return _to_shape(RESHAPE, x, shape, name, lowest=-1)


def broadcast_to(x: Any, shape: Any, *, name: str | None = None) -> Tensor:
    """`x` repeated along new axes and axes of size 1."""
    return _to_shape(BROADCAST_TO, x, shape, name, lowest=0)


def transpose(x: Any, axes: Any = None, *, name: str | None = None) -> Tensor:
    """`x` with its axes in the order `axes`, by default reversed."""
    x = sources.as_tensor(x)
    with checking("transpose", name, x):
        order = shapes.many_axes(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
        if len(order) != x.ndim:
            raise Mismatch(f"{axes} does not list all {x.ndim} axes")
    return apply(TRANSPOSE, [x], x.dtype, name, axes=order)


def swapaxes(x: Any, axis1: int, axis2: int, *, name: str | None = None) -> Tensor:
    """`x` with two axes exchanged."""
    x = sources.as_tensor(x)
    with checking("swapaxes", name, x):
        a, b = shapes.one_axis(axis1, x.ndim), shapes.one_axis(axis2, x.ndim)
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)], name=name)


def expand_dims(x: Any, axis: Any = 0, *, name: str | None = None) -> Tensor:
    """`x` with axes of size 1 at the given positions of the result."""
    x = sources.as_tensor(x)
    rank = x.ndim + len(shapes.as_tuple(axis))
    with checking("expand_dims", name, x):
        new = shapes.many_axes(shapes.as_tuple(axis), rank)
    old = iter(sources.shape(x))
    return reshape(x, [1 if axis in new else next(old) for axis in range(rank)], name=name)


def squeeze(x: Any, axis: Any = None, *, name: str | None = None) -> Tensor:
    """`x` without the given axes of size 1, by default all that are known to be 1."""
    x = sources.as_tensor(x)
    with checking("squeeze", name, x):
        axes = shapes.many_axes(axis, x.ndim)
        if axis is None:
            axes = tuple(i for i in axes if x.shape[i] == 1)
        elif any(x.shape[i] not in (1, None) for i in axes):
            raise Mismatch(f"axis {axis} is not of size 1")
    return reshape(x, [size for i, size in enumerate(sources.shape(x)) if i not in axes], name=name)
