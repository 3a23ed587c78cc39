"""Convolutions with too few filters to fill a vector, which then also runs along the width.

Some neighbouring results count as the channels of one. That is a convolution with a wider window
and a longer stride, whose weights are shifted copies of the real ones, with zeros around them.

A zero times a NaN spreads it to the neighbours. So series are left alone: they are often padded
with NaN, which must not reach the earlier results of a causal convolution.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import cast

from numflow.backends.cpu.llvm import processor
from numflow.graph.core import Tensor
from numflow.graph.shapes import Shape
from numflow.ops import sources
from numflow.ops.nn.convolution import CONVOLUTION, WEIGHT_GRADIENT
from numflow.ops.shape import padding, slicing, views
from numflow.ops.shape.padding import Widths
from numflow.ops.shape.windows import Window

_MOST_COST = 0.7  # Of the plain way's.
_LEAST_WIDTH = 16


def pixels_for(y: Shape, weights: Shape, spans: Sequence[Window]) -> int:
    """How many neighbouring results to put in one vector. The batch size has no say."""
    window, width, lanes = spans[-1], y[-2] or 0, processor.vector_bytes() // 4
    is_of_images = len(spans) > 1 and len(weights) == len(y)
    if not is_of_images or not all(weights) or window.dilation > 1 or width < _LEAST_WIDTH:
        return 1
    fitting = (n for n in range(2, lanes // cast(int, weights[-1]) + 1) if width % n == 0)
    costs = {n: _widened(spans, n)[-1].size / (n * window.size) for n in fitting}
    return min((n for n in costs if costs[n] <= _MOST_COST), key=costs.__getitem__, default=1)


def _widened(spans: Sequence[Window], pixels: int) -> tuple[Window, ...]:
    size, stride, _ = spans[-1]
    return *spans[:-1], Window(size + (pixels - 1) * stride, pixels * stride)


def _regrouped(y: Tensor, channels: int) -> Tensor:
    *sizes, width, old = sources.shape(y)
    return views.reshape(y, (*sizes, cast(int, width * old) // channels, channels))


def convolve(x: Tensor, weights: Tensor, spans: Sequence[Window], widths: Widths) -> Tensor:
    pixels = pixels_for(
        CONVOLUTION.shape(x.shape, weights.shape, spans, widths), weights.shape, spans
    )
    bare, stride = ((0, 0),), spans[-1].stride
    shifts = ((i * stride, (pixels - 1 - i) * stride) for i in range(pixels))
    copies = [
        padding.bordered(weights, (*bare * (x.ndim - 3), shift, *bare * 2)) for shift in shifts
    ]
    assert CONVOLUTION.expand is not None
    y = CONVOLUTION.expand(x, slicing.concatenate(copies, -1), _widened(spans, pixels), widths)
    return _regrouped(y, cast(int, weights.shape[-1]))


def weight_gradient(
    x: Tensor, dy: Tensor, weights: Tensor, spans: Sequence[Window], widths: Widths
) -> Tensor:
    pixels, filters = pixels_for(dy.shape, weights.shape, spans), cast(int, weights.shape[-1])
    size, stride, _ = spans[-1]
    dy = _regrouped(views.reshape(dy, (*sources.shape(dy)[:-1], filters)), pixels * filters)
    assert WEIGHT_GRADIENT.expand is not None
    wide = WEIGHT_GRADIENT.expand(x, dy, weights, _widened(spans, pixels), widths)
    copies = (
        wide[..., i * stride : i * stride + size, :, i * filters : (i + 1) * filters]
        for i in range(pixels)
    )
    return cast(Tensor, functools.reduce(operator.add, copies))
