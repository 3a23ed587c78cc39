"""Convolution and pooling, over any number of axes between the batch and the channels."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.dtypes import INT32
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Shape
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.linalg import tensordot
from numflow.ops.math import elementwise, reductions
from numflow.ops.shape import padding, slicing, views, windows
from numflow.ops.shape.padding import Widths
from numflow.ops.shape.windows import Window

# Up to this many elements, one map reads a window in place. A reduction needs a copy first.
_MAX_TAPS = 16
_MANY_CHANNELS = 16  # As wide as the tile of a matrix product.


def _slid(x: Tensor, spans: Sequence[Window], widths: Widths, border: float = 0) -> Tensor:
    """The axes are: the batch; for each of `spans`, the windows and their elements; channels."""
    x = padding.bordered(x, ((0, 0), *widths, (0, 0)), border)
    for i, window in enumerate(spans):
        x = windows.slide(x, 1 + 2 * i, window)
    return x


def _within(rank: int) -> tuple[int, ...]:
    """The axes that run within a window, in a result of `_slid`."""
    return tuple(range(2, rank - 1, 2))


def _patches(x: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    """The axes are: the batch, the windows' places, the places within a window, channels."""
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
    """Along the first axes without a stride, this is a convolution with the weights mirrored.

    Along the others, the windows' gradients are made and then added up. That suits the last axis
    too if the channels are few, because it makes the product wider.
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


CONVOLUTION = Op("convolution", Kind.COMPOSITE, _shape, _reference, _grad, expand=_expand)


def convolve(
    x: Tensor, weights: Tensor, spans: tuple[Window, ...], widths: Widths, groups: int
) -> Tensor:
    """Cross-correlation with `weights`, whose axes are the window's, a group's inputs, filters."""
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
    """For each element of a window in turn, that element of every window; unless there are many."""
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
    """All of it goes to the first largest element of each window."""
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


def _pooling(name: str, combine: Any, grad: Any) -> Op:
    def shape(slid: Shape) -> Shape:
        return slid[0], *slid[1::2]

    def reference(slid: Any) -> Any:
        return getattr(np, name)(slid, _within(slid.ndim))

    def expand(slid: Tensor) -> Any:
        if taps := _taps(slid):
            return functools.reduce(combine, taps)
        return getattr(reductions, name)(slid, _within(slid.ndim))

    return Op(f"window_{name}", Kind.COMPOSITE, shape, reference, grad, expand=expand)


WINDOW_MAX = _pooling("max", lambda a, b: elementwise.maximum(a, b), _max_grad)
WINDOW_SUM = _pooling(
    "sum",
    operator.add,
    lambda dy, y, i: views.broadcast_to(_spread(dy, y.inputs[0]), sources.shape(y.inputs[0])),
)


def max_pool(x: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    return apply(WINDOW_MAX, [_slid(x, spans, widths, -math.inf)], x.dtype)


def average_pool(x: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    """Padding does not count."""
    count: Any = math.prod(window.size for window in spans)
    if any(map(any, widths)):
        ones = views.broadcast_to(
            sources.scalar(1, x.dtype, x.graph), (1, *sources.shape(x)[1:-1], 1)
        )
        count = apply(WINDOW_SUM, [_slid(ones, spans, widths)], x.dtype)
    return elementwise.divide(apply(WINDOW_SUM, [_slid(x, spans, widths)], x.dtype), count)
