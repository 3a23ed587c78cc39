"""Layers that shrink or flatten the axes between the batch and the channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numflow.errors import InvalidArgumentError
from numflow.graph import shapes
from numflow.graph.core import Tensor, type_of
from numflow.nn.layer import layer_error
from numflow.nn.layers import Weightless, require_floats
from numflow.nn.vision.geometry import Geometry, with_spatial_axes
from numflow.ops import api as ops
from numflow.ops.nn.pooling import average_pool, max_pool


class _Pool(Weightless):
    """The base class of the layers that reduce each window to one value for each channel."""

    _rank: int

    def __init__(
        self,
        size: int | Sequence[int] = 2,
        *,
        stride: int | Sequence[int] | None = None,
        padding: Any = "valid",
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        require_floats(self)
        stride = size if stride is None else stride
        self._geometry = windows, widths = Geometry.parse(self._rank, size, stride, 1, padding)
        if any(max(pair) >= w.size for pair, w in zip(widths or (), windows, strict=False)):
            raise InvalidArgumentError(f"The padding {padding} must be less than the size {size}.")


class _MaxPool(_Pool):
    """Max pooling over any number of spatial axes."""

    def call(self, x: Any) -> Tensor:
        x = with_spatial_axes(self._cast(x), self._rank)
        padded, widths = self._geometry.padded(x, value=-math.inf)
        return max_pool(padded, self._geometry.windows, widths)


class _AvgPool(_Pool):
    """Average pooling over any number of spatial axes."""

    def call(self, x: Any) -> Tensor:
        x = with_spatial_axes(self._cast(x), self._rank)
        padded, widths = self._geometry.padded(x)
        means = average_pool(padded, self._geometry.windows, widths)
        if padded is x:
            return means
        inside, _ = self._geometry.padded(ops.ones((1, *ops.shape(x)[1:-1], 1), x.dtype))
        return ops.divide(means, average_pool(inside, self._geometry.windows, widths))


class MaxPool1D(_MaxPool):
    """Max pooling of (batch, length, channels), with the arguments of `MaxPool2D`."""

    _rank = 1


class MaxPool2D(_MaxPool):
    """Takes the largest element of each window. In a tie, the gradient goes to the first.

    `stride` is `size` by default. `padding` is as for `Conv2D`, and is never the largest.
    """

    _rank = 2


class MaxPool3D(_MaxPool):
    """Max pooling of (batch, depth, height, width, channels), with `MaxPool2D`'s arguments."""

    _rank = 3


class AvgPool1D(_AvgPool):
    """Average pooling of (batch, length, channels), with the arguments of `AvgPool2D`."""

    _rank = 1


class AvgPool2D(_AvgPool):
    """Takes the mean of each window, not counting padding. The arguments are as for `MaxPool2D`."""

    _rank = 2


class AvgPool3D(_AvgPool):
    """Average pooling of (batch, depth, height, width, channels), with `AvgPool2D`'s arguments."""

    _rank = 3


def _with_axes(tensor: Tensor, least: int) -> Tensor:
    """Returns `tensor`, after checking that it has at least `least` axes."""
    if tensor.ndim < least:
        complaint = f"needs a batch with at least {least} axes, not {type_of(tensor)}"
        raise layer_error(complaint)
    return tensor


class GlobalMaxPool(Weightless):
    """Reduces (batch, ..., channels) to (batch, channels) with `nf.max`."""

    def call(self, x: Any) -> Tensor:
        x = _with_axes(self._cast(x), 3)
        return ops.max(x, range(1, x.ndim - 1))


class GlobalAvgPool(Weightless):
    """Reduces (batch, ..., channels) to (batch, channels) with `nf.mean`."""

    def call(self, x: Any) -> Tensor:
        x = _with_axes(self._cast(x), 3)
        return ops.mean(x, range(1, x.ndim - 1))


class Flatten(Weightless):
    """Reshapes each example into one row, in row-major order."""

    def call(self, x: Any) -> Tensor:
        x = _with_axes(self._cast(x), 1)
        width = shapes.product(x.shape[1:])
        return ops.reshape(x, (ops.shape(x)[0], -1 if width is None else width))
