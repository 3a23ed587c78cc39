"""Layers that shrink or flatten the axes between the batch and the channels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numflow.errors import InvalidArgumentError
from numflow.graph import shapes
from numflow.graph.core import Tensor, type_of
from numflow.nn.layer import layer_error
from numflow.nn.layers import Weightless
from numflow.nn.windowed import Windowed
from numflow.ops import api as ops
from numflow.ops.nn.convolution import average_pool, max_pool


class _Pool(Windowed, Weightless):
    """The base class of the layers that reduce each window to one value for each channel."""

    def __init__(
        self,
        size: int | Sequence[int] = 2,
        *,
        stride: int | Sequence[int] | None = None,
        padding: Any = "valid",
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(size, size if stride is None else stride, 1, padding, name, dtype)
        if any(max(p) >= w.size for p, w in zip(self._padding or (), self._windows, strict=False)):
            raise InvalidArgumentError(f"The padding {padding} must be less than the size {size}.")


class _MaxPool(_Pool):
    """Max pooling over any number of spatial axes."""

    def call(self, x: Any) -> Tensor:
        x = self._input(x)
        return max_pool(x, self._windows, self._padding_for(x))


class _AvgPool(_Pool):
    """Average pooling over any number of spatial axes."""

    def call(self, x: Any) -> Tensor:
        x = self._input(x)
        return average_pool(x, self._windows, self._padding_for(x))


class MaxPool1D(_MaxPool):
    """Max pooling of (batch, length, channels), with the arguments of `MaxPool2D`."""

    _rank = 1


class MaxPool2D(_MaxPool):
    """Takes the largest element of each window. In a tie, the gradient goes to the first.

    `stride` is `size` by default. `padding` is as for `Conv2D`, and is never the largest.
    """

    _rank = 2


class AvgPool1D(_AvgPool):
    """Average pooling of (batch, length, channels), with the arguments of `AvgPool2D`."""

    _rank = 1


class AvgPool2D(_AvgPool):
    """Takes the mean of each window, not counting padding. The arguments are as for `MaxPool2D`."""

    _rank = 2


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
