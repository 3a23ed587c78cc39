"""Layers that shrink or flatten the axes between the batch and the channels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.graph import shapes
from numflow.graph.build import blaming
from numflow.graph.tensor import Tensor, type_of
from numflow.nn.layers import Weightless
from numflow.nn.windowed import Windowed
from numflow.ops.nn.convolution import average_pool, max_pool


class _Pool(Windowed, Weightless):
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
    def call(self, x: Any) -> Tensor:
        x = self._input(x)
        return max_pool(x, self._windows, self._widths(x))


class _AvgPool(_Pool):
    def call(self, x: Any) -> Tensor:
        x = self._input(x)
        return average_pool(x, self._windows, self._widths(x))


class MaxPool1D(_MaxPool):
    """As `MaxPool2D`, on (batch, length, channels)."""

    _rank = 1


class MaxPool2D(_MaxPool):
    """The largest element of each window. The gradient goes to the first of equal ones.

    `stride` is `size` by default. `padding` is as for `Conv2D`, and is never the largest.
    """

    _rank = 2


class AvgPool1D(_AvgPool):
    """As `AvgPool2D`, on (batch, length, channels)."""

    _rank = 1


class AvgPool2D(_AvgPool):
    """The mean of each window. The arguments are those of `MaxPool2D`; padding does not count."""

    _rank = 2


def _with_axes(x: Any, layer: Weightless, least: int) -> Tensor:
    tensor = layer._cast(x)
    if tensor.ndim < least:
        complaint = f"needs a batch with at least {least} axes, not {type_of(tensor)}"
        raise InvalidArgumentError(blaming("The layer")(complaint))
    return tensor


class GlobalMaxPool(Weightless):
    """From (batch, ..., channels) to (batch, channels), by `nf.max`."""

    def call(self, x: Any) -> Tensor:
        x = _with_axes(x, self, 3)
        return nf.max(x, range(1, x.ndim - 1))


class GlobalAvgPool(Weightless):
    """From (batch, ..., channels) to (batch, channels), by `nf.mean`."""

    def call(self, x: Any) -> Tensor:
        x = _with_axes(x, self, 3)
        return nf.mean(x, range(1, x.ndim - 1))


class Flatten(Weightless):
    """Each example as one row, in row-major order."""

    def call(self, x: Any) -> Tensor:
        x = _with_axes(x, self, 1)
        width = shapes.product(x.shape[1:])
        return nf.reshape(x, (nf.shape(x)[0], -1 if width is None else width))
