"""Resizing of the spatial axes, by interpolation or by adaptive pooling. Each axis goes in turn."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from numflow._arguments import integer, real
from numflow.errors import InvalidArgumentError
from numflow.graph.build import checking
from numflow.graph.core import Tensor, type_of
from numflow.graph.op import expect
from numflow.graph.shapes import as_tuple
from numflow.nn.layer import layer_error
from numflow.nn.layers import Weightless
from numflow.nn.vision.geometry import repeated
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.math import elementwise

_METHODS = "nearest", "linear", "cubic"
_SLOPE = -0.75  # Of Keys's cubic kernel at distance 1, as in PyTorch and OpenCV.


def _along(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    """`vector` with trailing axes of size 1, so that it lines up with `axis` of `x`."""
    return ops.expand_dims(vector, range(vector.ndim, vector.ndim + x.ndim - 1 - axis))


def _nearest(x: Tensor, axis: int, new: Any) -> Tensor:
    old = sources.shape(x)[axis]
    return ops.take(x, (2 * sources.iota([new], x.graph) + 1) * old // (2 * new), axis)


def _cubic(distance: Tensor, is_inner: bool) -> Tensor:
    if is_inner:
        return ((_SLOPE + 2) * distance - (_SLOPE + 3)) * distance * distance + 1
    return (((distance - 5) * distance + 8) * distance - 4) * _SLOPE


def _interpolated(x: Tensor, axis: int, new: Any, is_cubic: bool, align_corners: bool) -> Tensor:
    """Each result's position is a ratio of integers, so that it is exact for any length."""
    old, numbers = sources.shape(x)[axis], sources.iota([new], x.graph)
    top, bottom = (2 * numbers + 1) * old - new, 2 * new
    if align_corners:
        top, bottom = numbers * (old - 1), ops.maximum(new - 1, 1).astype("int64")
    below, past = top // bottom, (top % bottom).astype(x.dtype) / ops.cast(bottom, x.dtype)
    weights = {0: 1 - past, 1: past}
    if is_cubic:
        weights = {tap: _cubic(abs(past - tap), tap in (0, 1)) for tap in (-1, 0, 1, 2)}
    terms = (
        ops.take(x, ops.clip(below + tap, 0, old - 1), axis) * _along(weight, x, axis)
        for tap, weight in weights.items()
    )
    return functools.reduce(operator.add, terms)


def _check_choices(size: Any, scale: Any, method: str, align_corners: bool) -> None:
    if (size is None) == (scale is None):
        raise InvalidArgumentError("Resizing needs either a size or a scale.")
    for factor in () if scale is None else as_tuple(scale):
        if not real("scale", factor):
            raise InvalidArgumentError("scale must be above 0.")
    for new in () if size is None else as_tuple(size):
        if not isinstance(new, Tensor):
            integer("A resized axis", new, 1)
    if method not in _METHODS:
        raise InvalidArgumentError(f"method must be one of {_METHODS}, not {method!r}.")
    if align_corners and method == "nearest":
        raise InvalidArgumentError("align_corners has no meaning with the method 'nearest'.")


def resize(
    x: Any,
    size: Any = None,
    *,
    scale: Any = None,
    method: str = "nearest",
    align_corners: bool = False,
    name: str | None = None,
) -> Tensor:
    """Resizes the axes of `x`, (batch, ..., channels), between the first and the last.

    Args:
        size: The new size of each such axis, or one for all. It may hold entries of `nf.shape`.
        scale: In place of `size`, a factor for each axis or for all. Sizes are rounded down.
        method: "nearest", which keeps any dtype, "linear" or "cubic". None of them smooths an image
            before shrinking it; `AdaptiveAvgPool` does.
        align_corners: Whether the centres of the corner pixels stay in place, instead of the edges.
    """
    _check_choices(size, scale, method, align_corners)
    x = sources.as_tensor(x)
    [x] = [x] if method == "nearest" else elementwise.promote("resize", x, kinds="f")
    with checking("resize", name, x):
        expect(x.ndim > 2 and 0 not in x.shape[1:-1], "(batch, ..., channels), with some pixels")
    given = (
        repeated("size", size, x.ndim - 2)
        if scale is None
        else repeated("scale", scale, x.ndim - 2)
    )
    with x.graph, checking("resize", name, x):
        for axis, new in enumerate(given, 1):
            old, factor = sources.shape(x)[axis], None
            if scale is not None:
                factor = Fraction(real("scale", new)).limit_denominator(10_000)
                new = old * factor.numerator // factor.denominator
            if not isinstance(new, Tensor):
                new = integer("A resized axis", new, 1)
                factor = None if isinstance(old, Tensor) else Fraction(new, old)
            if factor == 1:
                continue
            if method != "nearest":
                x = _interpolated(x, axis, new, method == "cubic", align_corners)
            elif factor and factor.denominator == 1:
                x = ops.repeat(x, factor.numerator, axis=axis)
            else:
                x = _nearest(x, axis, new)
    return sources.named(x, name)


class Resize(Weightless):
    """`resize` as a layer. `Resize(scale=2)` doubles an image by repeating its pixels."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        *,
        scale: float | Sequence[float] | None = None,
        method: str = "nearest",
        align_corners: bool = False,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        _check_choices(size, scale, method, align_corners)
        self.size, self.scale, self.method, self.align_corners = size, scale, method, align_corners

    def call(self, x: Any) -> Tensor:
        x, method, align_corners = self._cast(x), self.method, self.align_corners
        return resize(x, self.size, scale=self.scale, method=method, align_corners=align_corners)


class _AdaptivePool(Weightless):
    """The base class of the layers that pool each spatial axis to a given size."""

    _border: float

    def __init__(
        self, size: int | Sequence[int], *, name: str | None = None, dtype: Any = None
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.size = tuple(integer("size", n, 1) for n in as_tuple(size))

    def _reduce(self, bins: Tensor, axis: int, counts: Any) -> Tensor:
        """Reduces `axis` of `bins`. A bin has `counts` elements, and then `_border`."""
        raise NotImplementedError

    def call(self, x: Any) -> Tensor:
        x = pooled = self._cast(x)
        if x.ndim < 3 or 0 in x.shape[1:-1]:
            raise layer_error(f"needs (batch, ..., channels), with some pixels, not {type_of(x)}")
        for axis, new in enumerate(repeated("size", self.size, x.ndim - 2), 1):
            pooled = self._pool_axis(pooled, axis, new)
        return pooled

    def _pool_axis(self, x: Tensor, axis: int, new: int) -> Tensor:
        shape = sources.shape(x)
        if isinstance(old := shape[axis], int) and old % new == 0:
            bins = ops.reshape(x, (*shape[:axis], new, old // new, *shape[axis + 1 :]))
            return self._reduce(bins, axis + 1, old // new)
        numbers = sources.iota([new], x.graph)
        starts, ends = numbers * old // new, ((numbers + 1) * old + new - 1) // new
        places = starts[:, None] + sources.iota([old // new + 2], x.graph)
        bins = ops.take(x, ops.minimum(places, old - 1), axis)
        bins = ops.where(_along(places < ends[:, None], x, axis), bins, self._border)
        return self._reduce(bins, axis + 1, _along((ends - starts).astype(x.dtype), x, axis))


class AdaptiveAvgPool(_AdaptivePool):
    """Averages (batch, ..., channels) down to `size`: one number, or one for each spatial axis.

    Of n elements, result i covers those from floor(i n / size) up to ceil((i + 1) n / size).
    """

    _border = 0

    def _reduce(self, bins: Tensor, axis: int, counts: Any) -> Tensor:
        return ops.divide(ops.sum(bins, axis), counts)


class AdaptiveMaxPool(_AdaptivePool):
    """Takes the largest of the elements that `AdaptiveAvgPool` averages, by `nf.max`."""

    _border = -math.inf

    def _reduce(self, bins: Tensor, axis: int, counts: Any) -> Tensor:
        return ops.max(bins, axis)
