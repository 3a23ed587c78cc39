"""The CPU's choice of a kernel for a convolution and its gradients, from shapes alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

from numflow.backends.cpu.kernels.offered import Answer, Candidate, Rewrite, Tiled, offer
from numflow.backends.cpu.offers import depthwise, narrow, winograd
from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Shape
from numflow.ops import sources
from numflow.ops.math import reductions
from numflow.ops.nn import convolution
from numflow.ops.shape import views
from numflow.ops.shape.padding import Widths
from numflow.ops.shape.windows import Window


@offer(convolution.CONVOLUTION)
def _convolution(node: Candidate) -> Answer:
    weights, spans = node.inputs[1].shape, node.attrs["spans"]
    if depthwise.suits(weights, spans):
        return Tiled(depthwise.task)
    if side := winograd.side_for(node.shape, weights, spans):
        return Tiled(functools.partial(winograd.convolution_task, side, False))
    return Rewrite(narrow.convolve) if narrow.pixels_for(node.shape, weights, spans) > 1 else None


@offer(convolution.INPUT_GRADIENT)
def _input_gradient(node: Candidate) -> Answer:
    weights, spans = node.inputs[1].shape, node.attrs["spans"]
    if depthwise.suits(weights, spans):
        return Tiled(functools.partial(depthwise.task, is_transposed=True))
    if side := winograd.side_for(node.shape, (*weights[:2], *weights[:1:-1]), spans):
        return Tiled(functools.partial(winograd.convolution_task, side, True))
    return None


@offer(convolution.WEIGHT_GRADIENT)
def _weight_gradient(node: Candidate) -> Answer:
    dy, spans = node.inputs[1].shape, node.attrs["spans"]
    if depthwise.suits(node.shape, spans) or winograd.side_for(dy, node.shape, spans):
        return Rewrite(_in_parts)
    if narrow.pixels_for(dy, node.shape, spans) > 1:
        return Rewrite(narrow.weight_gradient)
    if not convolution.is_pointwise(node.shape, **node.attrs) or None in (*dy[1:], *node.shape):
        return None
    # The sums of one example must be far smaller than what they are computed from.
    channels, filters = cast(Sequence[int], node.shape[-2:])
    pixels = math.prod(cast(Sequence[int], dy[1:-1]))
    return Rewrite(_by_example) if 8 * channels * filters <= pixels * (channels + filters) else None


def _by_example(x: Tensor, dy: Tensor, weights: Tensor, **attrs: Any) -> Tensor:
    """A pointwise convolution's gradient, as a product for each example, which is local to rows."""
    pixels = math.prod(cast(Sequence[int], dy.shape[1:-1]))
    x, dy = (views.reshape(z, (sources.shape(z)[0], pixels, z.shape[-1])) for z in (x, dy))
    return views.reshape(reductions.sum(views.swapaxes(x, 1, 2) @ dy, 0), weights.shape)


def _in_parts(x: Tensor, dy: Tensor, weights: Tensor, **attrs: Any) -> Tensor:
    """The weights' gradient, as the total of partial sums that threads compute apart."""
    side = winograd.side_for(dy.shape, weights.shape, attrs["spans"])
    by_example = side is None or winograd.is_by_example(dy.shape, weights.shape, side)
    parts = apply(
        _PARTS, [x, dy], x.dtype, **attrs, like=weights.shape, side=side, by_example=by_example
    )
    for axis in 1, 0:
        if parts.shape[axis] != 1:
            parts = reductions.sum(parts, axis, keepdims=True)
    return views.squeeze(parts, (0, 1))


def _parts_shape(
    x: Shape,
    dy: Shape,
    spans: Sequence[Window],
    widths: Widths,
    like: Shape,
    side: int | None,
    by_example: bool,
) -> Shape:
    if side is None:
        return *depthwise.part_counts(dy), *like
    return *winograd.part_counts(dy, like, side, by_example), *like


# Partial sums of the gradient for weights of the shape `like`, with two more leading axes.
_PARTS = Op(
    "convolution_weight_sums",
    Kind.COMPOSITE,
    _parts_shape,
    cost=lambda result, x, dy: 2 * math.prod(dy) * math.prod(result[2:-1]),
    rows=lambda y: (y.attrs["by_example"],) * 2,
)


@offer(_PARTS)
def _parts(node: Candidate) -> Answer:
    if node.attrs["side"] is None:
        return Tiled(functools.partial(depthwise.task, is_gradient=True))
    return Tiled(winograd.gradient_task)
