"""Pooling, over any number of axes between the batch and the channels."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, FLOAT32, INT32
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Shape
from numflow.ops import sources
from numflow.ops.math import elementwise, reductions, scalars
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import filling, padding, slicing, views, windows
from numflow.ops.shape.padding import Widths
from numflow.ops.shape.windows import Window

# Up to this many elements, one map reads a window in place. A reduction needs a copy first.
MAX_TAPS = 16


def slid_over(x: Tensor, spans: Sequence[Window], widths: Widths, border: float = 0) -> Tensor:
    """Pads `x` and slides windows over it.

    The result's axes are the batch, then for each of `spans` the windows and their elements, and
    then the channels.
    """
    x = padding.bordered(x, ((0, 0), *widths, (0, 0)), border)
    for i, window in enumerate(spans):
        x = windows.slide(x, 1 + 2 * i, window)
    return x


def within(rank: int) -> tuple[int, ...]:
    """The axes that run within a window, in a result of `slid_over`."""
    return tuple(range(2, rank - 1, 2))


def spread(x: Tensor, slid: Tensor) -> Tensor:
    """`x`, which has an element for each window, in a shape that broadcasts against `slid`."""
    return views.expand_dims(x, within(slid.ndim))


def channels_first(b: OnnxBuilder, x: Tensor, spans: Any, emit: Callable[..., str]) -> str:
    """Calls `emit(x, **window_attributes)` with the channels on axis 1, as ONNX has them."""
    inner = range(1, x.ndim - 1)
    attrs = zip(("kernel_shape", "strides", "dilations"), zip(*spans, strict=True), strict=True)
    y = emit(b.op("Transpose", b.name(x), perm=[0, x.ndim - 1, *inner]), **dict(attrs))
    return b.op("Transpose", y, perm=[0, *(axis + 1 for axis in inner), 1])


def _sizes(slid: Tensor) -> list[int]:
    return [cast(int, slid.shape[axis]) for axis in within(slid.ndim)]


def _taps(slid: Tensor) -> list[Tensor] | None:
    """A view of each element of a window, across all windows; `None` for large windows."""
    if math.prod(_sizes(slid)) > MAX_TAPS:
        return None
    whole = slicing.WHOLE
    return [
        slicing.sliced(slid, (whole, *(entry for i in at for entry in (whole, i)), whole))
        for at in itertools.product(*map(range, _sizes(slid)))
    ]


def _pooled_shape(slid: Shape) -> Shape:
    return slid[0], *slid[1::2]


def _check_windows(slid: Tensor) -> None:
    expect(slid.ndim > 2 and slid.ndim % 2 == 0 and all(slid.shape[2:-1:2]), "windows")


def _max_gradient_shape(dy: Shape, slid: Shape, y: Shape) -> Shape:
    expect(len(dy) == len(y) == len(_pooled_shape(slid)), "an element for each window")
    for size, *others in zip(_pooled_shape(slid), dy, y, strict=True):
        functools.reduce(shapes.same, others, size)
    return slid


def _max_gradient_reference(dy: Array, slid: Array, y: Array) -> Array:
    result, is_left = np.zeros_like(slid), np.ones(y.shape, bool)
    taps = list(np.ndindex(*slid.shape[2:-1:2]))
    for tap in taps:
        index: Any = (slice(None), *(entry for i in tap for entry in (slice(None), i)))
        is_less = (slid[index] < y) & (tap != taps[-1])
        result[index], is_left = np.where(is_left & ~is_less, dy, 0), is_left & is_less
    return result


def _max_gradient_grad(slopes: Tensor, dx: Tensor, i: int) -> Tensor | None:
    if i:
        return None
    dy, slid, y = dx.inputs
    marks = apply(WINDOW_MAX_GRADIENT, [filling.full_like(dy, 1), slid, y], dx.dtype)
    return apply(WINDOW_SUM, [elementwise.where(marks == 1, slopes, 0)], dx.dtype)


def _expand_max_gradient(dy: Tensor, slid: Tensor, y: Tensor) -> Tensor:
    count, where = math.prod(_sizes(slid)), elementwise.where
    if count == 1:
        return spread(dy, slid)
    layout = [size for own in _sizes(slid) for size in (own, 1)]
    numbers = sources.hold(np.arange(count, dtype=INT32).reshape(layout), y.graph)
    if taps := _taps(slid):
        first = sources.scalar(count - 1, INT32, y.graph)
        for number in reversed(range(count - 1)):
            first = where(taps[number] < y, first, number)
    else:
        first = reductions.min(where(slid < spread(y, slid), count, numbers), within(slid.ndim))
    chosen = where(spread(first, slid) == numbers, spread(dy, slid), 0)
    return views.broadcast_to(chosen, sources.shape(slid))


# Gives all of a window's gradient to its first largest element. The last input is the maxima.
WINDOW_MAX_GRADIENT: Op = Op(
    "window_max_gradient",
    Kind.COMPOSITE,
    _max_gradient_shape,
    _max_gradient_reference,
    _max_gradient_grad,
    dtypes="T T T -> T, T: float",
    check=lambda dy, slid, y: _check_windows(slid),
    strided=True,
    rows=lambda y: (True,) * 3,
    expand=_expand_max_gradient,
)


def _max_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    return apply(WINDOW_MAX_GRADIENT, [dy, y.inputs[0], y], y.dtype)


def _max_pool_onnx(b: OnnxBuilder, y: Tensor, x: Tensor, spans: Sequence[Window]) -> str:
    """Emits `MaxPool`, corrected: it may skip NaN, and give the lowest finite number for -inf."""

    def number(value: Any) -> str:
        return b.constant(value, FLOAT32)

    def with_second_pass(x: str, **attrs: Any) -> str:
        """If the input has such values, a second `MaxPool` finds the windows that hold them."""

        def repair(result: str, x: str) -> str:
            is_above = b.cast(b.op("Greater", x, number(-math.inf)), BOOL, FLOAT32)
            rank = b.op("MaxPool", b.op("Where", b.op("IsNaN", x), number(2), is_above), **attrs)
            for mark, value in (0, -math.inf), (2, math.nan):
                result = b.op("Where", b.op("Equal", rank, number(mark)), number(value), result)
            return result

        result = b.op("MaxPool", x, **attrs)
        # Pooling and then summing is faster than a single `ReduceSum`.
        total = b.op("ReduceSum", b.op("GlobalAveragePool", x), keepdims=0)
        has_no_nan = b.op("Not", b.op("IsNaN", total))
        lowest = b.op("ReduceMin", result, keepdims=0)
        is_right = b.op("And", has_no_nan, b.op("Greater", lowest, number(np.finfo(FLOAT32).min)))
        return b.repaired(result, y, is_right, repair, x)

    def after_relu(x: str, **attrs: Any) -> str:
        """A quicker way: with no negative input, relu(-a window's sum) is 0, or else NaN."""
        weights = number(np.full((channels, 1, *attrs["kernel_shape"]), -1))
        zero_or_nan = b.op("Relu", b.op("Conv", x, weights, group=channels, **attrs))
        return b.op("Add", b.op("MaxPool", x, **attrs), zero_or_nan)

    # onnxruntime has quick depthwise convolutions only for whole vectors of 8 channels.
    channels = x.shape[-1] or 0
    is_quick = x.op is scalars.RELU and channels and channels % 8 == 0
    return channels_first(b, x, spans, after_relu if is_quick else with_second_pass)


def _sum_pool_onnx(b: OnnxBuilder, y: Tensor, x: Tensor, spans: Sequence[Window]) -> str:
    count = b.constant(math.prod(window.size for window in spans), y.dtype)
    return b.op("Mul", channels_first(b, x, spans, functools.partial(b.op, "AveragePool")), count)


def _pooling(name: str, combine: Any, grad: Any, emit: Callable[..., str]) -> Op:
    """Defines the reduction `name` within each window of a result of `slid_over`.

    `combine` reduces two tensors, and `emit(builder, y, x, spans)` pools the unslid `x` in ONNX.
    """

    def form(b: OnnxBuilder, y: Tensor, _: str) -> str | None:
        x, spans = y.inputs[0], list[Window]()
        for axis in reversed(range(1, x.ndim - 1, 2)):
            if x.op is not windows.WINDOWS or x.attrs["axis"] != axis:
                return None
            windows.require_fit(b, y, x)  # The pooling operator replaces this node and its check.
            x, spans = x.inputs[0], [x.attrs["window"], *spans]
        return emit(b, y, x, spans) if y.dtype == FLOAT32 and len(spans) <= 3 else None

    def reference(slid: Any) -> Any:
        return getattr(np, name)(slid, within(slid.ndim))

    def expand(slid: Tensor) -> Any:
        if taps := _taps(slid):
            return functools.reduce(combine, taps)
        return getattr(reductions, name)(slid, within(slid.ndim))

    return Op(
        f"window_{name}",
        Kind.COMPOSITE,
        _pooled_shape,
        reference,
        grad,
        dtypes="T -> T, T: float",
        check=_check_windows,
        onnx=form,
        expand=expand,
        # An example's rows become windows of one element, so that nothing is copied.
        batch=lambda b: b.apply([views.expand_dims(b.inputs[0], 2)]),
    )


WINDOW_MAX = _pooling("max", elementwise.maximum, _max_grad, _max_pool_onnx)
WINDOW_SUM = _pooling(
    "sum",
    operator.add,
    lambda dy, y, i: views.broadcast_to(spread(dy, y.inputs[0]), sources.shape(y.inputs[0])),
    _sum_pool_onnx,
)


def max_pool(x: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    """The largest element of each window, leaving out the padding."""
    return apply(WINDOW_MAX, [slid_over(x, spans, widths, -math.inf)], x.dtype)


def average_pool(x: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    """The mean of each window, leaving out the padding."""
    count: Any = math.prod(window.size for window in spans)
    if any(map(any, widths)):
        ones = views.broadcast_to(
            sources.scalar(1, x.dtype, x.graph), (1, *sources.shape(x)[1:-1], 1)
        )
        count = apply(WINDOW_SUM, [slid_over(ones, spans, widths)], x.dtype)
    return elementwise.divide(apply(WINDOW_SUM, [slid_over(x, spans, widths)], x.dtype), count)
