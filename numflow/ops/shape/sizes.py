"""Arithmetic on run-time sizes, so that `n * 2` or `n + 1` may stand in a shape.

A shape can refer only to the axes of tensors. So a formula of sizes becomes the length of a tensor
that is built to match it. Only that tensor's shape is used, so it is never computed.
"""

from __future__ import annotations

from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.dtypes import INT64
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Mismatch, Shape
from numflow.ops import onnx, sources
from numflow.ops.math import scalars
from numflow.ops.shape import slicing, views

_ARITHMETIC = scalars.ADD, scalars.SUBTRACT, scalars.MULTIPLY, scalars.FLOOR_DIVIDE


def is_size(x: Tensor) -> bool:
    """Whether `x` is an entry of `nf.shape`, or a formula of such entries and integers."""
    if x.op not in _ARITHMETIC or x.shape or x.dtype != INT64:
        return x.op is sources.SIZE
    return all(y.op is sources.CONSTANT or is_size(y) for y in x.inputs)


def as_size(formula: Tensor) -> int | Tensor:
    """`formula`, which combines entries of `nf.shape` and integers, as one such entry."""
    if formula.op is sources.SIZE:
        return formula
    if not is_size(formula):
        raise Mismatch(
            "a run-time size must be an entry of nf.shape(x), or a formula of such entries with "
            f"+, -, * and //, not {formula!r}"
        )
    a, b = (
        int(x.attrs["value"]) if x.op is sources.CONSTANT else as_size(x) for x in formula.inputs
    )
    if isinstance(a, int) and isinstance(b, int):
        assert formula.op.reference
        return int(formula.op.reference(a, b))
    if formula.op in (scalars.ADD, scalars.MULTIPLY) and isinstance(a, int):
        a, b = b, a
    if isinstance(b, int) and b == (formula.op in (scalars.MULTIPLY, scalars.FLOOR_DIVIDE)):
        return a
    with formula.graph:
        return sources.shape(_as_long_as(formula, a, b))[0]


def _as_long_as(formula: Tensor, a: int | Tensor, b: int | Tensor) -> Tensor:
    """A tensor whose length is the op of `formula`, applied to the sizes `a` and `b`."""
    first = sources.iota([a])
    if formula.op is scalars.MULTIPLY:
        return views.reshape(sources.iota([a, b]), -1)
    if formula.op is scalars.FLOOR_DIVIDE:
        if not isinstance(b, int):
            return views.reshape(first, [-1, b])
        if b < 1:
            raise Mismatch(f"a size cannot be divided by {b}")
        return slicing.along(first, 0, (b - 1, None, b))
    is_difference = formula.op is scalars.SUBTRACT
    if isinstance(b, int) and b < 0:
        is_difference, b = not is_difference, -b
    both = [first, sources.iota([b])]
    return apply(SHORTEN, both, INT64) if is_difference else slicing.concatenate(both)


def _shorten_shape(x: Shape, like: Shape) -> Shape:
    if x[0] is None or like[0] is None:
        return (None,)
    if x[0] < like[0]:
        raise Mismatch(f"the size {x[0]} - {like[0]} is negative")
    return (x[0] - like[0],)


def _shorten_onnx(b: onnx.OnnxBuilder, y: Tensor, x: str) -> str:
    length = b.op("Sub", *(b.size(vector, 0) for vector in y.inputs))
    b.require(y, b.op("GreaterOrEqual", length, b.constant([0])))
    return b.op("Slice", x, b.constant([0]), length)


# The start of a vector, which is shorter than the whole by the length of the shape input.
SHORTEN = Op(
    "shorten",
    Kind.VIEW,
    _shorten_shape,
    lambda x, like: x[: len(x) - len(like)],
    dtypes="int64 any -> int64",
    check=lambda x, like: expect(x.ndim == like.ndim == 1, "two vectors"),
    onnx=_shorten_onnx,
    reads=1,
    rows=lambda y: (False,),
    view=lambda strides, *shapes: (0, strides),
)
