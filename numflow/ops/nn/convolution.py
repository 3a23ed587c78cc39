"""Convolution and pooling, over any number of axes between the batch and the channels."""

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
from numflow.ops import batching, sources, stored
from numflow.ops.linalg import tensordot
from numflow.ops.math import elementwise, reductions, scalars
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import padding, slicing, views, windows
from numflow.ops.shape.padding import Widths
from numflow.ops.shape.windows import Window

# Up to this many elements, one map reads a window in place. A reduction needs a copy first.
_MAX_TAPS = 16
_MANY_CHANNELS = 16  # As wide as the tile of a matrix product.


def _slid(x: Tensor, spans: Sequence[Window], widths: Widths, border: float = 0) -> Tensor:
    """Pads `x` and slides windows over it.

    The result's axes are the batch, then for each of `spans` the windows and their elements, and
    then the channels.
    """
    x = padding.bordered(x, ((0, 0), *widths, (0, 0)), border)
    for i, window in enumerate(spans):
        x = windows.slide(x, 1 + 2 * i, window)
    return x


def _within(rank: int) -> tuple[int, ...]:
    """The axes that run within a window, in a result of `_slid`."""
    return tuple(range(2, rank - 1, 2))


def _patches(x: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    """The windows of `x`, with the axes: batch, windows, elements of a window, channels."""
    slid = _slid(x, spans, widths)
    return views.transpose(slid, (0, *range(1, slid.ndim - 1, 2), *_within(slid.ndim), -1))


def _shape(x: Shape, weights: Shape, spans: Sequence[Window], widths: Widths) -> Shape:
    padded = padding.PAD.shape(x[1:-1], (), widths)
    counts = (windows.WINDOWS.shape([n], 0, w)[0] for n, w in zip(padded, spans, strict=True))
    return x[0], *counts, weights[-1]


def _reference(x: Array, weights: Array, spans: Sequence[Window], widths: Widths) -> Array:
    x = np.pad(x, ((0, 0), *widths, (0, 0)))
    for i, window in enumerate(spans):
        x = np.take(x, windows.positions(x.shape[1 + 2 * i], window), 1 + 2 * i)
    return np.tensordot(x, weights, ((*_within(x.ndim), -1), range(len(spans) + 1)))


def _expand(x: Tensor, weights: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    matrix = views.reshape(weights, (-1, weights.shape[-1]))
    return tensordot.tensordot(_patches(x, spans, widths), matrix, len(spans) + 1)


def _input_grad(
    dy: Tensor, x: Tensor, weights: Tensor, spans: Sequence[Window], widths: Widths
) -> Tensor:
    """The gradient of a convolution for its input.

    Along the leading axes of stride 1, it is a convolution with the weights mirrored. Along the
    other axes, the windows' gradients are computed and then added up. The second way also suits the
    last axis if there are few channels, because it makes the matrix product wider.
    """
    rank, pairs = len(spans), zip(spans, widths, strict=True)
    suits = [window.stride == 1 and max(width) < window.span for window, width in pairs]
    suits[-1] &= cast(int, weights.shape[-2]) >= _MANY_CHANNELS
    count = [*suits, False].index(False)
    unit, bare, rest = (Window(1),), ((0, 0),), rank - count
    pairs = zip(spans[:count], widths[:count], strict=True)
    margins = tuple((w.span - 1 - before, w.span - 1 - after) for w, (before, after) in pairs)
    patches = _patches(dy, (*spans[:count], *unit * rest), margins + bare * rest)
    mirrored = weights[(slice(None, None, -1),) * count]
    mirrored = views.transpose(mirrored, (*range(count), -1, *range(count, rank + 1)))
    matrix = views.reshape(mirrored, (shapes.product(mirrored.shape[: count + 1]), -1))
    dx = tensordot.tensordot(patches, matrix, rank + 1)
    view = (
        _patches(x, (*unit * count, *spans[count:]), bare * count + widths[count:]) if rest else x
    )
    dx = views.reshape(dx, sources.shape(view)) if rest else dx
    while view is not x:
        assert view.op.grad is not None
        dx, view = cast(Tensor, view.op.grad(dx, view, 0)), view.inputs[0]
    return dx


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    x, weights = y.inputs
    if i == 0:
        return _input_grad(dy, x, weights, **y.attrs)
    return tensordot.gradient_of_matrix(dy, _patches(x, **y.attrs))


def _check(x: Tensor, weights: Tensor, spans: Sequence[Window], widths: Widths) -> None:
    rank = 2 + len(spans)
    tensordot.check_weights(weights, rank)
    sizes = *(window.size for window in spans), x.shape[-1]
    is_match = x.ndim == rank > 2 and all(map(shapes.same, sizes, weights.shape))
    expect(is_match, "weights that suit its windows")


def _channels_first(b: OnnxBuilder, x: Tensor, spans: Any, emit: Callable[..., str]) -> str:
    """Calls `emit(x, **window_attributes)` with the channels on axis 1, as ONNX has them."""
    inner = range(1, x.ndim - 1)
    attrs = zip(("kernel_shape", "strides", "dilations"), zip(*spans, strict=True), strict=True)
    y = emit(b.op("Transpose", b.name(x), perm=[0, x.ndim - 1, *inner]), **dict(attrs))
    return b.op("Transpose", y, perm=[0, *(axis + 1 for axis in inner), 1])


def _convolution_onnx(b: OnnxBuilder, y: Tensor, _: str, weights: str) -> str | None:
    spans, widths = y.attrs["spans"], y.attrs["widths"]
    for axis, (window, width) in enumerate(zip(spans, widths, strict=True), 1):
        b.require_size(y, y.inputs[0], axis, window.span - sum(width))
    if y.dtype != FLOAT32:  # Runtimes have `Conv` and the pooling operators only for float32.
        return None
    weights = b.op("Transpose", weights, perm=[y.ndim - 1, y.ndim - 2, *range(y.ndim - 2)])

    def emit(x: str, **attrs: Any) -> str:
        return b.op("Conv", x, weights, pads=padding.onnx_pads(widths), **attrs)

    return _channels_first(b, y.inputs[0], spans, emit)


CONVOLUTION = Op(
    "convolution",
    Kind.COMPOSITE,
    _shape,
    _reference,
    _grad,
    dtypes="T T -> T, T: float",
    attributes={"spans": stored.each(windows.parse_window), "widths": padding.parse_widths},
    check=_check,
    load=tensordot.load_product,
    onnx=_convolution_onnx,
    expand=_expand,
    batch=batching.in_rows,
)


def convolve(
    x: Tensor, weights: Tensor, spans: tuple[Window, ...], widths: Widths, groups: int
) -> Tensor:
    """Cross-correlates `x` with `weights`, of the shape (*window, a group's inputs, filters)."""
    if groups == 1:
        return apply(CONVOLUTION, [x, weights], x.dtype, spans=spans, widths=widths)
    *sizes, inputs, filters = cast(tuple[int, ...], weights.shape)
    if groups == filters and inputs == 1:  # Each channel has one filter of its own.
        spread = views.expand_dims(views.squeeze(weights, -2), range(0, 2 * len(spans), 2))
        return apply(WINDOW_SUM, [_slid(x, spans, widths) * spread], x.dtype)
    patches, taps = _patches(x, spans, widths), math.prod(sizes)
    places = sources.shape(patches)[: 1 + len(spans)]
    rows = views.transpose(views.reshape(patches, (-1, taps, groups, inputs)), (2, 0, 1, 3))
    columns = views.swapaxes(views.reshape(weights, (taps * inputs, groups, -1)), 0, 1)
    products = views.reshape(rows, (groups, -1, taps * inputs)) @ columns
    return views.reshape(views.swapaxes(products, 0, 1), (*places, filters))


def _sizes(slid: Tensor) -> list[int]:
    return [cast(int, slid.shape[axis]) for axis in _within(slid.ndim)]


def _taps(slid: Tensor) -> list[Tensor] | None:
    """A view of each element of a window, across all windows; `None` for large windows."""
    if math.prod(_sizes(slid)) > _MAX_TAPS:
        return None
    whole = slicing.WHOLE
    return [
        slicing.sliced(slid, (whole, *(entry for i in at for entry in (whole, i)), whole))
        for at in itertools.product(*map(range, _sizes(slid)))
    ]


def _spread(x: Tensor, slid: Tensor) -> Tensor:
    return views.expand_dims(x, _within(slid.ndim))


def _max_grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    """The gradient of max pooling, which goes wholly to the first largest element of a window."""
    slid, where = y.inputs[0], elementwise.where
    count = math.prod(_sizes(slid))
    if count == 1:
        return _spread(dy, slid)
    layout = [size for own in _sizes(slid) for size in (own, 1)]
    numbers = sources.hold(np.arange(count, dtype=INT32).reshape(layout), y.graph)
    if taps := _taps(slid):
        first = sources.scalar(count - 1, INT32, y.graph)
        for number in reversed(range(count - 1)):
            first = where(taps[number] < y, first, number)
    else:
        first = reductions.min(where(slid < _spread(y, slid), count, numbers), _within(slid.ndim))
    chosen = where(_spread(first, slid) == numbers, _spread(dy, slid), 0)
    return views.broadcast_to(chosen, sources.shape(slid))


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
    return _channels_first(b, x, spans, after_relu if is_quick else with_second_pass)


def _sum_pool_onnx(b: OnnxBuilder, y: Tensor, x: Tensor, spans: Sequence[Window]) -> str:
    count = b.constant(math.prod(window.size for window in spans), y.dtype)
    return b.op("Mul", _channels_first(b, x, spans, functools.partial(b.op, "AveragePool")), count)


def _pooling(name: str, combine: Any, grad: Any, emit: Callable[..., str]) -> Op:
    """Defines the reduction `name` within each window of a result of `_slid`.

    `combine` reduces two tensors, and `emit(builder, y, x, spans)` pools the unslid `x` in ONNX.
    """

    def check(slid: Tensor) -> None:
        expect(slid.ndim > 2 and slid.ndim % 2 == 0 and all(slid.shape[2:-1:2]), "windows")

    def form(b: OnnxBuilder, y: Tensor, _: str) -> str | None:
        x, spans = y.inputs[0], list[Window]()
        for axis in reversed(range(1, x.ndim - 1, 2)):
            if x.op is not windows.WINDOWS or x.attrs["axis"] != axis:
                return None
            windows.require_fit(b, y, x)  # The pooling operator replaces this node and its check.
            x, spans = x.inputs[0], [x.attrs["window"], *spans]
        return emit(b, y, x, spans) if y.dtype == FLOAT32 and len(spans) <= 3 else None

    def shape(slid: Shape) -> Shape:
        return slid[0], *slid[1::2]

    def reference(slid: Any) -> Any:
        return getattr(np, name)(slid, _within(slid.ndim))

    def expand(slid: Tensor) -> Any:
        if taps := _taps(slid):
            return functools.reduce(combine, taps)
        return getattr(reductions, name)(slid, _within(slid.ndim))

    return Op(
        f"window_{name}",
        Kind.COMPOSITE,
        shape,
        reference,
        grad,
        dtypes="T -> T, T: float",
        check=check,
        onnx=form,
        expand=expand,
        # An example's rows become windows of one element, so that nothing is copied.
        batch=lambda b: b.apply([views.expand_dims(b.inputs[0], 2)]),
    )


WINDOW_MAX = _pooling("max", elementwise.maximum, _max_grad, _max_pool_onnx)
WINDOW_SUM = _pooling(
    "sum",
    operator.add,
    lambda dy, y, i: views.broadcast_to(_spread(dy, y.inputs[0]), sources.shape(y.inputs[0])),
    _sum_pool_onnx,
)


def max_pool(x: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    """The largest element of each window, leaving out the padding."""
    return apply(WINDOW_MAX, [_slid(x, spans, widths, -math.inf)], x.dtype)


def average_pool(x: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    """The mean of each window, leaving out the padding."""
    count: Any = math.prod(window.size for window in spans)
    if any(map(any, widths)):
        ones = views.broadcast_to(
            sources.scalar(1, x.dtype, x.graph), (1, *sources.shape(x)[1:-1], 1)
        )
        count = apply(WINDOW_SUM, [_slid(ones, spans, widths)], x.dtype)
    return elementwise.divide(apply(WINDOW_SUM, [_slid(x, spans, widths)], x.dtype), count)
