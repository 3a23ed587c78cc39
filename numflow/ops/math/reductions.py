"""Reductions over axes. The ops keep the reduced axes with size 1, and the functions drop them."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow.graph import shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, FLOAT64, INT64
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Mismatch, Shape, is_unit
from numflow.ops import batching, onnx, sources, stored
from numflow.ops.math import elementwise, scalars
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import views

Axes = tuple[int, ...]


def _kept(x: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x))


def _kept_nonempty(x: Shape, axes: Axes) -> Shape:
    if 0 in [x[axis] for axis in axes]:
        raise Mismatch("an empty axis has no largest or smallest element")
    return _kept(x, axes)


def _first_of_adjacent(x: Shape, axes: Axes) -> Axes:
    """Which of some adjacent axes to reduce first, if other axes follow, as an image's channels do.

    With the leading axis left for later, threads can share the work, and each example's part is
    local to its row. With the last one left, a few channels still fill vectors.
    """
    terms = shapes.product(x[axis] for axis in axes[1:])
    has_many = terms is None or terms >= (64 if axes[0] else 16)
    if axes[-1] == len(x) - 1 or len(axes) == 1 or x[axes[0]] == 1:
        return axes
    if axes[0] and (shapes.product(x[axes[-1] + 1 :]) or 16) <= 8:
        return axes[:-1]
    return axes[1:] if has_many else axes


def _primitive(
    name: str,
    dtypes: str,
    shape: Callable[..., Shape],
    function: Callable[..., Any],
    grad: Callable[[Tensor, Tensor, Tensor, Axes], Tensor],
    form: onnx.Form,
) -> Op:
    """Defines a reduction that back ends have a kernel for. `function` is NumPy's."""

    def expand(x: Tensor, axes: Axes) -> Tensor | None:
        """Reduces each group of adjacent axes separately, as a kernel can take only one group."""
        if not axes:
            return x
        cut = builtins.max(i for i, axis in enumerate(axes) if axis - 1 not in axes)
        first = axes[cut:] if cut else _first_of_adjacent(x.shape, axes)
        if not (rest := tuple(axis for axis in axes if axis not in first)):
            return None
        return apply(op, [apply(op, [x], x.dtype, axes=first)], x.dtype, axes=rest)

    op = Op(
        name,
        Kind.REDUCE,
        shape,
        lambda x, axes: function(x, axes, keepdims=True),
        lambda dy, y, i: grad(dy, y, y.inputs[0], y.attrs["axes"]),
        dtypes=dtypes,
        attributes={"axes": stored.sorted_axes},
        onnx=form,
        cost=lambda result, x: math.prod(x),
        rows=lambda y: (0 not in y.attrs["axes"],),
        expand=expand,
        batch=batching.leading,
    )
    return op


def _extreme_grad(dy: Tensor, y: Tensor, x: Tensor, axes: Axes) -> Tensor:
    """The gradient of a maximum or minimum, which is split evenly among ties."""
    hits = (x == y).astype(x.dtype)
    return scalars.chain(hits, dy / sum(hits, axes, keepdims=True))


def _prod_grad(dy: Tensor, y: Tensor, x: Tensor, axes: Axes) -> Tensor:
    """`dy` times the product of the other elements. Zeros are set aside, to avoid dividing by 0."""
    where, is_zero = elementwise.where, x == 0
    nonzero, zero = where(is_zero, 1, x), where(is_zero, x, 0)
    other_zeros = sum(is_zero, axes, keepdims=True) - is_zero
    # A lone other zero is kept as a factor: the value is 0, but the second derivative is not.
    lone_zero = where(other_zeros == 1, sum(zero, axes, keepdims=True) - zero, 0)
    others = prod(nonzero, axes, keepdims=True) / nonzero * where(other_zeros == 0, 1, lone_zero)
    return scalars.chain(dy, others)


def _reduce_onnx(kind: str) -> Callable[..., str]:
    return onnx.widened(
        lambda b, y, x: b.op(kind, x, b.constant(y.attrs["axes"])) if y.attrs["axes"] else x
    )


def _total_onnx(kind: str, reduction: str, start: int) -> onnx.Form:
    """The form of a sum or product. Runtimes reduce int64 in doubles, so int64 is scattered."""

    def form(b: OnnxBuilder, y: Tensor, name: str) -> str:
        x = y.inputs[0]
        is_count = kind == "ReduceSum" and x.op is scalars.CAST and x.inputs[0].dtype.itemsize == 1
        if y.dtype != INT64 or is_count:
            return _reduce_onnx(kind)(b, y, name)
        for axis in y.attrs["axes"]:
            shape, is_kept = b.op("Shape", name), b.constant(np.arange(x.ndim) != axis, BOOL)
            first = b.op("Expand", b.constant(start), b.op("Where", is_kept, shape, b.constant(1)))
            places = b.op("Expand", b.constant(0), shape)
            name = b.op("ScatterElements", first, places, name, axis=axis, reduction=reduction)
        return name

    return form


def _extreme_onnx(kind: str) -> onnx.Form:
    def form(b: OnnxBuilder, y: Tensor, name: str) -> str:
        for axis in y.attrs["axes"]:
            b.require_size(y, y.inputs[0], axis, 1)
        return _reduce_onnx(kind)(b, y, name)

    return scalars.propagating_nan(form, lambda is_nan, axes: max(is_nan, axes, keepdims=True))


def _sum_grad(dy: Tensor, y: Tensor, x: Tensor, axes: Axes) -> Tensor:
    return views.broadcast_to(dy, sources.shape(x))


_TOTAL = "T -> T, T: total"
SUM = _primitive("sum", _TOTAL, _kept, np.sum, _sum_grad, _total_onnx("ReduceSum", "add", 0))
PROD = _primitive("prod", _TOTAL, _kept, np.prod, _prod_grad, _total_onnx("ReduceProd", "mul", 1))
MAX = _primitive("max", "T -> T", _kept_nonempty, np.max, _extreme_grad, _extreme_onnx("ReduceMax"))
MIN = _primitive("min", "T -> T", _kept_nonempty, np.min, _extreme_grad, _extreme_onnx("ReduceMin"))


def _parse_one_axis(value: Any, inputs: Sequence[Tensor]) -> Any:
    expect(len(axes := stored.sorted_axes(value, inputs)) == 1, "one axis")
    return axes


def _position(name: str, extreme: Op, function: Callable[..., Any], kind: str) -> Op:
    """Defines the position of the `extreme`. `function` is NumPy's, and `kind` is ONNX's."""

    def expand(x: Tensor, axes: Axes) -> Tensor:
        hit = x == apply(extreme, [x], x.dtype, axes=axes)
        if x.dtype.kind == "f":
            hit = hit | elementwise.isnan(x)
        candidates = elementwise.where(hit, sources.positions(x, axes[0]), np.iinfo(INT64).max)
        return apply(MIN, [candidates], INT64, axes=axes)

    def reference(x: Any, axes: Axes) -> Any:
        return function(x, axes[0], keepdims=True)

    def form(b: OnnxBuilder, y: Tensor, name: str) -> str:
        x, [axis] = y.inputs[0], y.attrs["axes"]
        b.require_size(y, x, axis, 1)
        found = b.op(kind, b.cast(name, x.dtype, onnx.wide(x.dtype)), axis=axis)
        if x.dtype.kind != "f":
            return found
        # The first NaN wins, which ONNX leaves open.
        first_nan = b.name(argmax(is_nan := elementwise.isnan(x), axis, keepdims=True))
        return b.op("Where", b.name(max(is_nan, axis, keepdims=True)), first_nan, found)

    return Op(
        name,
        Kind.COMPOSITE,
        _kept_nonempty,
        reference,
        dtypes="any -> int64",
        attributes={"axes": _parse_one_axis},
        onnx=form,
        expand=expand,
        batch=batching.leading,
    )


ARGMAX = _position("argmax", MAX, np.argmax, "ArgMax")
ARGMIN = _position("argmin", MIN, np.argmin, "ArgMin")


def _axes(what: str, x: Tensor, axis: Any, name: str | None) -> Axes:
    with checking(what, name, x):
        return tuple(sorted(shapes.many_axes(axis, x.ndim)))


def _reduce(op: Op, x: Any, axis: Any, keepdims: bool, name: str | None) -> Tensor:
    x = sources.as_tensor(x)
    axes = _axes(op.name, x, axis, name)
    rule = op.dtype_rule
    if x.dtype not in rule.allowed(rule.inputs[0]):  # Integers and booleans add up as int64.
        x = x.astype(INT64)
    dtype = rule.result([x.dtype])
    if keepdims:
        return apply(op, [x], dtype, name, axes=axes)
    return views.squeeze(apply(op, [x], dtype, axes=axes), axes, name=name)


def _total(op: Op, x: Any, axis: Any, dtype: Any, keepdims: bool, name: str | None) -> Tensor:
    if dtype is None:
        return _reduce(op, x, axis, keepdims, name)
    total = _reduce(op, elementwise.cast(x, dtype), axis, keepdims, None)
    return elementwise.cast(total, dtype, name=name)


def sum(
    x: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The pairwise sum over `axis`: one, several, or by default all.

    With `dtype`, the terms and the result are cast to it. Without, integers sum as int64.
    """
    return _total(SUM, x, axis, dtype, keepdims, name)


def prod(
    x: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The product over `axis`, in the dtype that `sum` would give."""
    return _total(PROD, x, axis, dtype, keepdims, name)


def max(x: Any, axis: Any = None, *, keepdims: bool = False, name: str | None = None) -> Tensor:
    """The largest element over `axis`, or NaN if there is one."""
    return _reduce(MAX, x, axis, keepdims, name)


def min(x: Any, axis: Any = None, *, keepdims: bool = False, name: str | None = None) -> Tensor:
    """The smallest element over `axis`, or NaN if there is one."""
    return _reduce(MIN, x, axis, keepdims, name)


def _count(x: Tensor, axes: Axes) -> Any:
    sizes = sources.shape(x)
    count = functools.reduce(operator.mul, [sizes[axis] for axis in axes], 1)
    return count.astype(x.dtype) if isinstance(count, Tensor) else count


def _as_float(x: Any) -> Tensor:
    tensor = sources.as_tensor(x)
    return tensor if tensor.dtype.kind == "f" else tensor.astype(FLOAT64)


def mean(x: Any, axis: Any = None, *, keepdims: bool = False, name: str | None = None) -> Tensor:
    """The mean over `axis`. That of integers or booleans is float64."""
    x = _as_float(x)
    axes = _axes("mean", x, axis, name)
    return elementwise.divide(sum(x, axes, keepdims=keepdims), _count(x, axes), name=name)


class Moments(NamedTuple):
    """The mean of some elements, their deviations from it, and the sum of those squared."""

    mean: Tensor
    deviations: Tensor
    squares: Tensor


def moments(x: Tensor, axes: Axes) -> Moments:
    """The moments of `x` over `axes`, which keep a size of 1, by the corrected two-pass algorithm.

    The rounding error of a large mean can exceed the spread around it. That error is the mean of
    the deviations, so it is measured and subtracted. In exact arithmetic the error is 0 for any
    `x`, so it has no gradient.
    """
    rough = mean(x, axes, keepdims=True)
    offsets = x - rough
    error = mean(elementwise.stop_gradient(offsets), axes, keepdims=True)
    squares = sum(elementwise.square(offsets), axes, keepdims=True)
    excess = elementwise.minimum(squares, _count(x, axes) * elementwise.square(error))
    excess = elementwise.where(elementwise.isfinite(excess), excess, 0)
    return Moments(rough + error, offsets - error, squares - elementwise.stop_gradient(excess))


def var(
    x: Any,
    axis: Any = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    keepdims: bool = False,
    name: str | None = None,
) -> Tensor:
    """The sum of squared deviations over `axis`, divided by the count less `ddof`.

    `correction` is the array API's name for `ddof`.
    """
    x = _as_float(x)
    with checking("var", name, x):
        if correction is not None and ddof:
            raise Mismatch("ddof and correction are the same thing, so give only one")
        ddof = ddof if correction is None else correction
        if not isinstance(ddof, int | float | np.number | Tensor):
            raise Mismatch(f"ddof must be a number, not {ddof!r}")
    axes = _axes("var", x, axis, name)
    total = sum(moments(x, axes).deviations ** 2, axes, keepdims=keepdims)
    count = _count(x, axes) - ddof
    count = elementwise.relu(count) if isinstance(count, Tensor) else builtins.max(count, 0)
    return elementwise.divide(total, count, name=name)


def std(
    x: Any,
    axis: Any = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    keepdims: bool = False,
    name: str | None = None,
) -> Tensor:
    """The square root of `var`."""
    variance = var(x, axis, ddof=ddof, correction=correction, keepdims=keepdims)
    return elementwise.sqrt(variance, name=name)


def count_true(what: str, x: Tensor, axis: Any, keepdims: bool, name: str | None = None) -> Tensor:
    """The sum of the booleans `x`, for the function `what`, which an error names."""
    return sum(x, _axes(what, x, axis, name), keepdims=keepdims, name=name)


def any(x: Any, axis: Any = None, *, keepdims: bool = False, name: str | None = None) -> Tensor:
    """Whether some element over `axis` is not zero."""
    count = count_true("any", elementwise.cast(x, BOOL), axis, keepdims)
    return elementwise.greater(count, 0, name=name)


def all(x: Any, axis: Any = None, *, keepdims: bool = False, name: str | None = None) -> Tensor:
    """Whether no element over `axis` is zero."""
    count = count_true("all", elementwise.logical_not(x), axis, keepdims)
    return elementwise.equal(count, 0, name=name)


def _locate(op: Op, x: Any, axis: int | None, keepdims: bool, name: str | None) -> Tensor:
    x = sources.as_tensor(x)
    if axis is None:
        flat = _reduce(op, views.reshape(x, -1), 0, False, None)
        return views.reshape(flat, [1] * x.ndim if keepdims else (), name=name)
    with checking(op.name, name, x):
        axis = shapes.one_axis(axis, x.ndim)
    return _reduce(op, x, axis, keepdims, name)


def argmax(
    x: Any, axis: int | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The int64 position of the first largest element, or of the first NaN."""
    return _locate(ARGMAX, x, axis, keepdims, name)


def argmin(
    x: Any, axis: int | None = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The int64 position of the first smallest element, or of the first NaN."""
    return _locate(ARGMIN, x, axis, keepdims, name)


def sum_to(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient` summed over the axes along which `x` was broadcast, in the shape of `x`."""
    if gradient.shape == x.shape:
        return gradient
    extra = gradient.ndim - x.ndim
    axes = [
        axis
        for axis, size in enumerate(gradient.shape)
        if not is_unit(size) and (axis < extra or is_unit(x.shape[axis - extra]))
    ]
    if axes:
        gradient = sum(gradient, axes, keepdims=True)
    return views.reshape(gradient, sources.shape(x))
