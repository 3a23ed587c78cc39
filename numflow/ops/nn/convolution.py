"""Convolution and its gradients, over any number of axes between the batch and the channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT32
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Shape
from numflow.ops import batching, sources, stored
from numflow.ops.linalg import tensordot
from numflow.ops.math import reductions
from numflow.ops.nn.pooling import WINDOW_SUM, channels_first, slid_over, spread, within
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import filling, padding, views, windows
from numflow.ops.shape.padding import Widths
from numflow.ops.shape.windows import Window

_MANY_CHANNELS = 16  # As wide as the tile of a matrix product.


def _patches(x: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    """The windows of `x`, with the axes: batch, windows, elements of a window, channels."""
    slid = slid_over(x, spans, widths)
    return views.transpose(slid, (0, *range(1, slid.ndim - 1, 2), *within(slid.ndim), -1))


def _is_depthwise(weights: Shape, spans: Sequence[Window]) -> bool:
    return len(weights) == len(spans) + 1


def is_pointwise(weights: Shape, spans: Sequence[Window], widths: Widths) -> bool:
    """Whether a convolution is just a product of each pixel with one matrix."""
    is_plain = all(window[:2] == (1, 1) for window in spans) and not any(map(any, widths))
    return is_plain and not _is_depthwise(weights, spans)


def _shape(x: Shape, weights: Shape, spans: Sequence[Window], widths: Widths) -> Shape:
    for size, own in zip((*(window.size for window in spans), x[-1]), weights, strict=False):
        shapes.same(size, own)
    padded = padding.PAD.shape(x[1:-1], (), widths)
    counts = (windows.WINDOWS.shape([n], 0, w)[0] for n, w in zip(padded, spans, strict=True))
    return x[0], *counts, weights[-1]


def _gradient_shape(own: Shape, x: Shape, weights: Shape, dy: Shape, **attrs: Any) -> Shape:
    for size, wanted in zip(dy, _shape(x, weights, **attrs), strict=True):
        shapes.same(size, wanted)
    return own


def _window_arrays(x: Array, spans: Sequence[Window], widths: Widths) -> Array:
    """`_patches` in NumPy."""
    x = np.pad(x, ((0, 0), *widths, (0, 0)))
    for i, window in enumerate(spans):
        x = np.take(x, windows.positions(x.shape[1 + 2 * i], window), 1 + 2 * i)
    return x.transpose(0, *range(1, x.ndim - 1, 2), *within(x.ndim), -1)


def _reference(x: Array, weights: Array, spans: Sequence[Window], widths: Widths) -> Any:
    patches, rank = _window_arrays(x, spans, widths), len(spans)
    if _is_depthwise(weights.shape, spans):
        return (patches * weights).sum(tuple(range(-1 - rank, -1)))
    return np.tensordot(patches, weights, rank + 1)


def _input_reference(
    dy: Array, weights: Array, x: Array, spans: Sequence[Window], widths: Widths
) -> Array:
    if _is_depthwise(weights.shape, spans):
        slopes = np.expand_dims(dy, tuple(range(-1 - len(spans), -1))) * weights
    else:
        slopes = np.tensordot(dy, weights, (-1, -1))
    places = _window_arrays(np.arange(1, x.size + 1).reshape(x.shape), spans, widths)
    totals = np.bincount(places.ravel(), slopes.ravel(), x.size + 1)  # The padding is number 0.
    return totals[1:].reshape(x.shape).astype(dy.dtype)


def _weight_reference(
    x: Array, dy: Array, weights: Array, spans: Sequence[Window], widths: Widths
) -> Any:
    patches, places = _window_arrays(x, spans, widths), tuple(range(1 + len(spans)))
    if _is_depthwise(weights.shape, spans):
        return (patches * np.expand_dims(dy, tuple(range(-1 - len(spans), -1)))).sum(places)
    return np.tensordot(patches, dy, (places, places))


def _interleaved(weights: Tensor) -> Tensor:
    """Depthwise weights, in a shape that broadcasts against a result of `slid_over`."""
    return views.expand_dims(weights, range(0, 2 * weights.ndim - 2, 2))


def _expand(x: Tensor, weights: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    if _is_depthwise(weights.shape, spans):
        return apply(WINDOW_SUM, [slid_over(x, spans, widths) * _interleaved(weights)], x.dtype)
    matrix = views.reshape(weights, (-1, weights.shape[-1]))
    return tensordot.tensordot(_patches(x, spans, widths), matrix, len(spans) + 1)


def _added_up(slopes: Tensor, view: Tensor, x: Tensor) -> Tensor:
    """The gradient for `x`, given the `slopes` for `view`, which holds windows of `x`."""
    while view is not x:
        assert view.op.grad is not None
        slopes, view = cast(Tensor, view.op.grad(slopes, view, 0)), view.inputs[0]
    return slopes


def _expand_input_gradient(
    dy: Tensor, weights: Tensor, x: Tensor, spans: Sequence[Window], widths: Widths
) -> Tensor:
    """Along the leading axes of stride 1, this is a convolution with the weights mirrored.

    Along the other axes, the windows' gradients are computed and then added up. The second way also
    suits the last axis if there are few channels, because it makes the matrix product wider.
    """
    if _is_depthwise(weights.shape, spans):
        slid = slid_over(x, spans, widths)
        return _added_up(spread(dy, slid) * _interleaved(weights), slid, x)
    rank, pairs = len(spans), zip(spans, widths, strict=True)
    suits = [window.stride == 1 and max(width) < window.span for window, width in pairs]
    suits[-1] &= (weights.shape[-2] or 0) >= _MANY_CHANNELS or spans[-1].size == 1
    count = [*suits, False].index(False)
    unit, bare, rest = (Window(1),), ((0, 0),), rank - count
    pairs = zip(spans[:count], widths[:count], strict=True)
    margins = tuple((w.span - 1 - before, w.span - 1 - after) for w, (before, after) in pairs)
    mirrored = weights[(slice(None, None, -1),) * count]
    mirrored = views.transpose(mirrored, (*range(count), -1, *range(count, rank + 1)))
    if not rest:
        return apply(CONVOLUTION, [dy, mirrored], dy.dtype, spans=spans, widths=margins)
    patches = _patches(dy, (*spans[:count], *unit * rest), margins + bare * rest)
    matrix = views.reshape(mirrored, (shapes.product(mirrored.shape[: count + 1]), -1))
    view = _patches(x, (*unit * count, *spans[count:]), bare * count + widths[count:])
    slopes = tensordot.tensordot(patches, matrix, rank + 1)
    return _added_up(views.reshape(slopes, sources.shape(view)), view, x)


def _expand_weight_gradient(
    x: Tensor, dy: Tensor, weights: Tensor, spans: Sequence[Window], widths: Widths
) -> Tensor:
    if _is_depthwise(weights.shape, spans):
        slid = slid_over(x, spans, widths)
        return reductions.sum(slid * spread(dy, slid), (0, *range(1, slid.ndim - 1, 2)))
    if dy.shape[-1] is None:
        dy = views.reshape(dy, (*sources.shape(dy)[:-1], weights.shape[-1]))
    return tensordot.gradient_of_matrix(dy, _patches(x, spans, widths))


def _check(x: Tensor, weights: Tensor, spans: Sequence[Window], widths: Widths) -> None:
    rank = 2 + len(spans)
    tensordot.check_weights(weights, rank - _is_depthwise(weights.shape, spans))
    expect(x.ndim == rank > 2, "weights that suit its windows")


def _check_gradient(x: Tensor, weights: Tensor, dy: Tensor, **attrs: Any) -> None:
    _check(x, weights, **attrs)
    expect(dy.ndim == x.ndim and None not in weights.shape, "a result and weights of known sizes")


def _convolution_onnx(b: OnnxBuilder, y: Tensor, _: str, weights: str) -> str | None:
    spans, widths, groups = y.attrs["spans"], y.attrs["widths"], 1
    for axis, (window, width) in enumerate(zip(spans, widths, strict=True), 1):
        b.require_size(y, y.inputs[0], axis, window.span - sum(width))
    if y.dtype != FLOAT32:  # Runtimes have `Conv` and the pooling operators only for float32.
        return None
    if _is_depthwise(y.inputs[1].shape, spans):
        weights, groups = b.op("Unsqueeze", weights, b.constant([-2])), cast(int, y.shape[-1])
    weights = b.op("Transpose", weights, perm=[y.ndim - 1, y.ndim - 2, *range(y.ndim - 2)])

    def emit(x: str, **attrs: Any) -> str:
        return b.op("Conv", x, weights, pads=padding.onnx_pads(widths), group=groups, **attrs)

    return channels_first(b, y.inputs[0], spans, emit)


# Each of the three ops is linear in what it reads, and its gradients are the other two.


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    x, weights = y.inputs
    op, inputs = (WEIGHT_GRADIENT, [x, dy, weights]) if i else (INPUT_GRADIENT, [dy, weights, x])
    return apply(op, inputs, y.dtype, **y.attrs)


def _input_grad(slope: Tensor, dx: Tensor, i: int) -> Tensor:
    dy, weights, _ = dx.inputs
    op, inputs = (WEIGHT_GRADIENT, [slope, dy, weights]) if i else (CONVOLUTION, [slope, weights])
    return apply(op, inputs, dx.dtype, **dx.attrs)


def _weight_grad(slope: Tensor, dw: Tensor, i: int) -> Tensor:
    x, dy, _ = dw.inputs
    op, inputs = (CONVOLUTION, [x, slope]) if i else (INPUT_GRADIENT, [dy, slope, x])
    return apply(op, inputs, dw.dtype, **dw.attrs)


def _input_gradient_batch(b: batching.Batch) -> Tensor | None:
    """With shared weights, the examples become more rows, as in `batching.in_rows`."""
    if b.is_batched[1]:
        return None
    dy, weights, x = b.inputs
    rows = batching.merge(dy)
    with x.graph:
        like = filling.zeros((sources.shape(rows)[0], *sources.shape(x)[1:]), x.dtype)
    return batching.split(b.apply([rows, weights, like]), dy)


def _cost(y: Sequence[int], weights: Sequence[int]) -> int:
    """The operations of the direct method, for any of the three ops."""
    return 2 * math.prod(y) * math.prod(weights[:-1])


_ATTRIBUTES = {"spans": stored.each(windows.parse_window), "widths": padding.parse_widths}

# The weights are (*window, channels, filters), or (*window, channels) for a depthwise convolution.
CONVOLUTION: Op = Op(
    "convolution",
    Kind.COMPOSITE,
    _shape,
    _reference,
    _grad,
    dtypes="T T -> T, T: float",
    attributes=_ATTRIBUTES,
    check=_check,
    load=tensordot.load_product,
    onnx=_convolution_onnx,
    cost=lambda y, x, weights: _cost(y, weights),
    rows=lambda y: (True, False),
    expand=_expand,
    batch=batching.in_rows,
)
# The last input of each gradient gives the shape of its result.
INPUT_GRADIENT: Op = Op(
    "convolution_input_gradient",
    Kind.COMPOSITE,
    lambda dy, weights, x, **attrs: _gradient_shape(x, x, weights, dy, **attrs),
    _input_reference,
    _input_grad,
    dtypes="T T T -> T, T: float",
    attributes=_ATTRIBUTES,
    check=lambda dy, weights, x, **attrs: _check_gradient(x, weights, dy, **attrs),
    load=tensordot.load_product,
    cost=lambda dx, dy, weights: _cost(dy, weights),
    reads=2,
    rows=lambda y: (True, False),
    expand=_expand_input_gradient,
    batch=_input_gradient_batch,
)
WEIGHT_GRADIENT: Op = Op(
    "convolution_weight_gradient",
    Kind.COMPOSITE,
    lambda x, dy, weights, **attrs: _gradient_shape(weights, x, weights, dy, **attrs),
    _weight_reference,
    _weight_grad,
    dtypes="T T T -> T, T: float",
    attributes=_ATTRIBUTES,
    check=lambda x, dy, weights, **attrs: _check_gradient(x, weights, dy, **attrs),
    load=tensordot.load_product,
    reads=2,
    expand=_expand_weight_gradient,
)


def convolve(
    x: Tensor, weights: Tensor, spans: tuple[Window, ...], widths: Widths, groups: int
) -> Tensor:
    """Cross-correlates `x` with `weights`, of the shape (*window, a group's inputs, filters)."""
    if groups == 1:
        return apply(CONVOLUTION, [x, weights], x.dtype, spans=spans, widths=widths)
    *sizes, inputs, filters = cast(tuple[int, ...], weights.shape)
    if inputs == 1:  # Each channel has filters of its own, and is repeated for them.
        if filters > groups:
            *places, _ = sources.shape(x)
            x = views.broadcast_to(views.expand_dims(x, -1), (*places, groups, filters // groups))
            x = views.reshape(x, (*places, filters))
        return convolve(x, views.squeeze(weights, -2), spans, widths, groups=1)
    patches, taps = _patches(x, spans, widths), math.prod(sizes)
    places = [*sources.shape(patches)[: 1 + len(spans)]]
    rows = views.transpose(views.reshape(patches, (-1, taps, groups, inputs)), (2, 0, 1, 3))
    columns = views.swapaxes(views.reshape(weights, (taps * inputs, groups, -1)), 0, 1)
    products = views.reshape(rows, (groups, -1, taps * inputs)) @ columns
    return views.reshape(views.swapaxes(products, 0, 1), (*places, filters))
