"""The means and variances of channels, for batch and group normalization."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from numflow._memory import Array
from numflow.graph.build import call_all, sibling
from numflow.graph.core import Tensor
from numflow.graph.op import RESULT, Kind, Op, expect
from numflow.graph.shapes import Shape
from numflow.ops import sources, stored
from numflow.ops.math import elementwise, reductions
from numflow.ops.math.scalars import chain
from numflow.ops.shape import views


class Statistics(NamedTuple):
    """Means and variances, in shapes that broadcast against the input.

    A mean is `center + offset`. The center is the mean as the dtype rounds it, and has no gradient.
    That keeps a small spread around a large mean, and spares the gradient a pass over the input.
    """

    center: Tensor
    offset: Tensor
    variance: Tensor

    def normalize(self, x: Tensor, eps: float, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        """`(x - mean) / sqrt(variance + eps) * scale + bias`."""
        factor = (1 if scale is None else scale) / elementwise.sqrt(self.variance + eps)
        return (x - self.center) * factor + ((0 if bias is None else bias) - self.offset * factor)


def _measured(x: Tensor, axes: Sequence[int]) -> Statistics:
    """The statistics over `axes`, by the corrected two-pass algorithm of `reductions.moments`."""
    center = reductions.mean(x, axes, keepdims=True)
    # If the two sums shared one difference, it might be stored.
    offset = -reductions.mean(center - x, axes, keepdims=True)
    squares = reductions.mean(elementwise.square(x - center), axes, keepdims=True)
    excess = elementwise.square(offset)
    variance = squares - elementwise.where(elementwise.isfinite(excess), excess, 0)
    return Statistics(center, offset, elementwise.relu(variance))


def _merged(parts: Statistics, shape: Sequence[Any], axis: int) -> Statistics:
    """The statistics of unions of equally large sets, which lie along `axis` of `shape`."""
    centers, offsets, variances = (views.reshape(x, shape) for x in parts)
    center = reductions.mean(centers, axis, keepdims=True)
    means = (centers - center) + offsets
    offset = reductions.mean(means, axis, keepdims=True)
    variances += elementwise.square(means - offset)
    return Statistics(center, offset, reductions.mean(variances, axis, keepdims=True))


def _expand(x: Tensor, groups: int) -> tuple[Tensor, ...]:
    """Measures each channel of each image first, so that threads need not share pixels."""
    batch, channels = sources.shape(x)[0], cast(int, x.shape[-1])
    if groups:
        own = _measured(x, range(1, x.ndim - 1))
        center, offset, variance = _merged(own, grouped := (batch, groups, channels // groups), 2)
    elif x.ndim > 2:
        center, offset, variance = _merged(_measured(x, range(1, x.ndim - 1)), (batch, channels), 0)
    else:
        center, offset, variance = _measured(x, [0])
    mean = center + offset
    results = mean, offset - (mean - center), variance
    if not groups:
        return tuple(views.reshape(y, channels) for y in results)
    shape = sources.shape(own.center)
    return tuple(views.reshape(views.broadcast_to(y, grouped), shape) for y in results)


def _shape(x: Shape, groups: int) -> tuple[Shape, ...]:
    return ((x[0], *[1] * (len(x) - 2), x[-1]) if groups else x[-1:],) * 3


def _reference(x: Array, groups: int) -> tuple[Array, ...]:
    shape, size = _shape(x.shape, groups)[0], x.shape[-1] // (groups or x.shape[-1])
    rows = math.prod(x.shape[:-1][bool(groups) :])
    sets = x.reshape(len(x) if groups else 1, rows, groups or x.shape[-1], size)
    mean = sets.sum((1, 3), keepdims=True) / (rows * size)
    variance = np.square(sets - mean).sum((1, 3), keepdims=True) / (rows * size)
    mean, variance = (np.repeat(y, size).reshape(cast(Any, shape)) for y in (mean, variance))
    return mean, mean - mean, variance


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor | None:
    if y.attrs[RESULT] == 0:
        return None
    x, groups = y.inputs[0], y.attrs["groups"]
    sizes = sources.shape(x)
    if groups:
        grouped = sizes[0], groups, cast(int, x.shape[-1]) // groups
        means = reductions.mean(views.reshape(dy, grouped), 2, keepdims=True)
        dy = views.reshape(views.broadcast_to(means, grouped), sources.shape(y))
    dy /= elementwise.cast(sources.as_tensor(math.prod(sizes[bool(groups) : -1]), x.graph), x.dtype)
    if y.attrs[RESULT] == 1:
        return views.broadcast_to(dy, sizes)
    return chain(dy + dy, (x - sibling(y, 0)) - sibling(y, 1))


def _check(x: Tensor, groups: int) -> None:
    channels = x.shape[-1] if x.ndim > 1 else None
    expect(channels and channels % (groups or 1) == 0, "a batch whose channels are in equal groups")


CHANNEL_STATISTICS = Op(
    "channel_statistics",
    Kind.COMPOSITE,
    _shape,
    _reference,
    _grad,
    dtypes="T -> T T T, T: float",
    attributes={"groups": lambda value, xs: stored.checked_integer(value)},
    check=_check,
    expand=_expand,
)


def channel_statistics(x: Tensor, groups: int = 0) -> Statistics:
    """The statistics of each channel over the batch, or of `groups` of them in each example."""
    return Statistics(*call_all(CHANNEL_STATISTICS, x, groups=groups))
