"""Padding: borders around a tensor, of a constant or of the tensor's own elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numflow.graph import dtypes
from numflow.graph.build import apply, checking, error_context
from numflow.graph.core import Tensor
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Mismatch, Shape
from numflow.ops import batching, onnx, sources, stored
from numflow.ops.math import elementwise
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import indexing, slicing

Widths = tuple[tuple[int, int], ...]  # Before and after each axis.


def _shape(x: Shape, value: Shape, widths: Widths) -> Shape:
    pairs = zip(x, widths, strict=True)
    return tuple(None if size is None else size + sum(width) for size, width in pairs)


def _inside(whole: Tensor, widths: Widths) -> Tensor:
    return slicing.sliced(
        whole, tuple((start or None, -end or None, None) for start, end in widths)
    )


def _parse_width(value: Any, inputs: Sequence[Tensor]) -> tuple[int, int]:
    before, after = map(stored.checked_integer, value)
    return before, after


def onnx_pads(widths: Widths) -> list[int]:
    """`widths` in ONNX's order: before each axis, and then after each axis."""
    return [width[side] for side in (0, 1) for width in widths]


def _onnx(b: OnnxBuilder, y: Tensor, x: str, value: str) -> str:
    return b.op("Pad", x, b.constant(onnx_pads(y.attrs["widths"])), value)


def _batch(b: batching.Batch) -> Tensor | None:
    return None if b.is_batched[1] else b.apply(b.inputs, widths=((0, 0), *b.y.attrs["widths"]))


parse_widths = stored.each(_parse_width)

# The second input is the scalar that fills the border.
PAD = Op(
    "pad",
    Kind.JOIN,
    _shape,
    lambda x, value, widths: np.pad(x, widths, constant_values=value),
    lambda dy, y, i: None if i else _inside(dy, y.attrs["widths"]),
    dtypes="T T -> T",
    attributes={"widths": parse_widths},
    check=lambda x, value, widths: expect(not value.ndim, "a scalar to pad with"),
    onnx=onnx.widened(_onnx),
    pieces=lambda y: [(y.inputs[1], y), (y.inputs[0], _inside(y, y.attrs["widths"]))],
    batch=_batch,
)


def bordered(x: Tensor, widths: Widths, value: Any = 0) -> Tensor:
    """Pads `x` with the number `value`."""
    if not any(map(any, widths)):
        return x
    return apply(PAD, [x, sources.scalar(value, x.dtype, x.graph)], x.dtype, widths=widths)


def _mirrored(position: Tensor, period: Tensor, shift: int) -> Tensor:
    position = position % elementwise.maximum(period, 1)
    return elementwise.minimum(position, period - shift - position)


# For each mode: the index of the element to copy to a position outside an axis of a given size.
_SOURCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "edge": lambda position, size: elementwise.clip(position, 0, size - 1),
    "reflect": lambda position, size: _mirrored(position, 2 * size - 2, 0),
    "symmetric": lambda position, size: _mirrored(position, 2 * size, 1),
    "wrap": lambda position, size: position % size,
}


def _pairs(what: str, value: Any, rank: int, kinds: str) -> Any:
    try:
        pairs = np.broadcast_to(value, (rank, 2))
    except (TypeError, ValueError):
        pairs = None
    if pairs is None or pairs.dtype.kind not in kinds:
        one = "an integer" if kinds == "iu" else "a number"
        raise Mismatch(f"{what} must be {one}, a pair, or a pair for each axis, not {value!r}")
    return pairs


def _on_axis(x: Tensor, axis: int, width: tuple[int, int]) -> Widths:
    return tuple(width if i == axis else (0, 0) for i in range(x.ndim))


def pad(
    x: Any,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
    name: str | None = None,
) -> Tensor:
    """`x` with borders. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".

    `pad_width` and `constant_values` are one number, a pair (before, after), or a pair per axis.
    """
    x = sources.as_tensor(x)
    with checking("pad", name, x):
        widths = tuple(map(tuple, _pairs("pad_width", pad_width, x.ndim, "iu").tolist()))
        values = _pairs("constant_values", constant_values, x.ndim, "fiub")
        if any(min(width) < 0 for width in widths):
            raise Mismatch(f"a width cannot be negative, as in {pad_width}")
        if mode not in ("constant", *_SOURCES):
            raise Mismatch(f"the mode must be constant, {', '.join(_SOURCES)}, not {mode!r}")
        if mode != "constant" and values.any():
            raise Mismatch(f"constant_values has no meaning in the mode {mode!r}")
    values = values.astype(x.dtype) if x.dtype.kind == "b" else values
    values = dtypes.convert(values.tolist(), x.dtype, error_context("A constant in pad", name))
    if mode == "constant" and len(np.unique(values)) == 1:
        return sources.named(bordered(x, widths, values.flat[0]), name)
    for axis, (before, after) in enumerate(widths):
        if mode == "constant":
            x = bordered(x, _on_axis(x, axis, (before, 0)), values[axis, 0])
            x = bordered(x, _on_axis(x, axis, (0, after)), values[axis, 1])
        elif before or after:
            length = sources.shape(bordered(x, _on_axis(x, axis, (before, after))))[axis]
            positions = sources.iota([length], x.graph) - before
            x = indexing.take(x, _SOURCES[mode](positions, sources.size_of(x, axis)), axis)
    return sources.named(x, name)
