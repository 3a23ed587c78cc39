"""Convolution and transposed convolution as functions of an input and weights."""

from __future__ import annotations

from typing import Any, cast

from numflow._arguments import integer
from numflow.errors import InvalidArgumentError
from numflow.graph.build import checking
from numflow.graph.core import Tensor, operands
from numflow.graph.op import expect
from numflow.graph.walk import ancestors
from numflow.nn.vision.geometry import Geometry, repeated, same_widths
from numflow.ops import api as ops
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.nn.convolution import convolve
from numflow.transforms.gradient_path import between
from numflow.transforms.reverse import walk_back

_PADDING_MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def checked_mode(mode: str) -> str:
    """Returns `mode` if it is a way to pad."""
    if mode not in _PADDING_MODES:
        choices = ", ".join(map(repr, _PADDING_MODES))
        raise InvalidArgumentError(f"padding_mode must be one of {choices}, not {mode!r}.")
    return mode


def checked_extra(output_padding: Any, geometry: Geometry) -> tuple[int, ...]:
    """Returns `output_padding` for each spatial axis."""
    given = repeated("output_padding", output_padding, len(geometry.windows))
    extra = tuple(integer("output_padding", n) for n in given)
    if any(n >= window.stride for n, window in zip(extra, geometry.windows, strict=True)):
        raise InvalidArgumentError(
            f"output_padding must be below the stride, not {output_padding}."
        )
    if geometry.padding is None and any(extra):
        raise InvalidArgumentError("output_padding has no meaning with the padding 'same'.")
    return extra


def _factors(what: str, x: Any, weights: Any, groups: int, name: str | None) -> list[Tensor]:
    """The input and the weights as floats of one dtype, after checking their ranks."""
    x, weights = elementwise.promote(what, x, weights, kinds="f")
    with checking(what, name, x, weights):
        expect(x.ndim == weights.ndim > 2, "a batch and weights with the same 3 or more axes")
        expect(all(weights.shape), "weights whose sizes are known, and at least 1")
        expect(weights.shape[-1] % groups == 0, f"a last axis of weights in {groups} equal groups")
    return [x, weights]


def conv(
    x: Any,
    weights: Any,
    *,
    stride: Any = 1,
    padding: Any = "valid",
    padding_mode: str = "constant",
    dilation: Any = 1,
    groups: int = 1,
    name: str | None = None,
) -> Tensor:
    """Cross-correlates `x`, (batch, ..., channels), with `weights`, (..., in / groups, filters).

    There may be any number of spatial axes. The other arguments are those of `Conv2D`.
    """
    x, weights = _factors("conv", x, weights, groups := integer("groups", groups, 1), name)
    channels = cast(int, weights.shape[-2]) * groups
    with checking("conv", name, x, weights):
        expect(x.shape[-1] == channels, f"an input with {channels} channels")
    geometry = Geometry.parse(x.ndim - 2, weights.shape[:-2], stride, dilation, padding)
    x, widths = geometry.padded(x, checked_mode(padding_mode))
    return sources.named(convolve(x, weights, geometry.windows, widths, groups), name)


def conv_transpose(
    x: Any,
    weights: Any,
    *,
    stride: Any = 1,
    padding: Any = "valid",
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    name: str | None = None,
) -> Tensor:
    """The transpose of `conv`: it takes `x` from the shape of a result to that of an input.

    `weights` are (..., filters / groups, in). The other arguments are those of `ConvTranspose2D`.
    """
    what = "conv_transpose"
    x, weights = _factors(what, x, weights, groups := integer("groups", groups, 1), name)
    geometry = Geometry.parse(x.ndim - 2, weights.shape[:-2], stride, dilation, padding)
    windows, (batch, *counts, _) = geometry.windows, sources.shape(x)
    widths = geometry.padding or tuple(same_widths(w, w.stride) for w in windows)
    axes = zip(counts, windows, widths, checked_extra(output_padding, geometry), strict=True)
    lengths = [
        n * w.stride + (0 if geometry.padding is None else w.span - w.stride - sum(cut) + extra)
        for n, w, cut, extra in axes
    ]
    with checking(what, name, x, weights):
        expect(x.shape[-1] == weights.shape[-1], f"an input with {weights.shape[-1]} channels")
        expect(all(isinstance(n, Tensor) or n > 0 for n in lengths), "less padding than results")
    # The result is the gradient of a convolution, of which only the shapes are used.
    shape = batch, *lengths, cast(int, weights.shape[-2]) * groups
    like = ops.broadcast_to(sources.scalar(0, x.dtype, x.graph), shape)
    convolved = convolve(like, weights, windows, widths, groups)
    path = between({like}, ancestors([convolved], lambda y: operands(y) * (y.index > like.index)))
    walk_back(path, path, gradients := {convolved: x})
    return sources.named(gradients[like], name)
