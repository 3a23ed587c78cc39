"""Windows that slide along an axis, and their gradient, which adds them up where they overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.core import Tensor
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Mismatch, Shape
from numflow.ops import batching, sources, stored
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import indexing, slicing, views

MAX_STORED_WINDOW = 2**16


class Window(NamedTuple):
    """A window of `size` elements, `dilation` apart. The next one starts `stride` further on."""

    size: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def parse_window(value: Any, inputs: Sequence[Tensor]) -> Window:
    return Window(*(stored.checked_integer(number, 1, MAX_STORED_WINDOW) for number in value))


def _shape(x: Shape, axis: int, window: Window) -> Shape:
    length = x[axis]
    if length is not None and length < window.span:
        raise Mismatch(f"a window that spans {window.span} does not fit an axis of {length}")
    count = None if length is None else (length - window.span) // window.stride + 1
    return (*x[:axis], count, window.size, *x[axis + 1 :])


def _view(strides: Shape, result: Shape, x: Shape, axis: int, window: Window) -> tuple[int, Shape]:
    steps = (shapes.product([strides[axis], step]) for step in (window.stride, window.dilation))
    return 0, (*strides[:axis], *steps, *strides[axis + 1 :])


def positions(length: int, window: Window) -> Array:
    """The indices that each window reads of an axis of `length`, as a row for each window."""
    starts = np.arange(0, length - window.span + 1, window.stride)
    return starts[:, None] + np.arange(window.size) * window.dilation


def _fold_shape(x: Shape, like: Shape, axis: int, window: Window) -> Shape:
    for have, want in zip(x, _shape(like, axis, window), strict=True):
        shapes.same(have, want)
    return like


def _fold(x: Array, like: Array, axis: int, window: Window) -> Array:
    result = np.zeros(like.shape, x.dtype)
    places: Any = (*[slice(None)] * axis, positions(like.shape[axis], window))
    np.add.at(result, places, x)
    return result


def _fold_tiles(x: Tensor, like: Tensor, axis: int, window: Window) -> Tensor | None:
    """Expands a fold to a reshape if its windows cover each element exactly once."""
    length, tiles = like.shape[axis], window.size == window.span == window.stride
    if tiles and (window.size == 1 or (length is not None and length % window.size == 0)):
        return views.reshape(x, sources.shape(like))
    return None


def _fold_pieces(y: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Splits a fold into additions in which no element is written twice.

    Each addition takes windows far enough apart not to overlap, or one element of every window.
    """
    x, axis, window = y.inputs[0], y.attrs["axis"], y.attrs["window"]
    apart = -(-window.span // window.stride)
    entries: list[slicing.Entry] = list(range(window.size))
    if by_window := apart <= window.size:
        entries = [(first, None, apart) for first in range(min(apart, x.shape[axis] or apart))]
    cut, places = axis if by_window else axis + 1, slide(y, axis, window)
    parts = [(slicing.along(x, cut, entry), slicing.along(places, cut, entry)) for entry in entries]
    return [(sources.scalar(0, y.dtype, y.graph), y), *parts]


def slide(x: Tensor, axis: int, window: Window) -> Tensor:
    """A view in which `axis` has become two: the windows, and the elements of each."""
    return apply(WINDOWS, [x], x.dtype, axis=axis, window=window)


def require_fit(b: OnnxBuilder, y: Tensor, slid: Tensor) -> None:
    """Makes an ONNX run that needs `y` fail if the windows `slid` are longer than their axis."""
    b.require_size(y, slid.inputs[0], slid.attrs["axis"], slid.attrs["window"].span)


def _onnx(b: OnnxBuilder, y: Tensor, _: str) -> Tensor:
    x, axis, window = y.inputs[0], y.attrs["axis"], y.attrs["window"]
    require_fit(b, y, y)
    numbers = sources.iota(sources.shape(x)[axis], x.graph)
    starts = numbers[: 1 - window.span or None : window.stride]
    return indexing.gather(x, starts[:, None] + positions(window.span, window), axis)


WINDOWS: Op = Op(
    "windows",
    Kind.VIEW,
    _shape,
    lambda x, axis, window: np.take(x, positions(x.shape[axis], window), axis),
    lambda dy, y, i: apply(FOLD, [dy, y.inputs[0]], dy.dtype, **y.attrs),
    dtypes="T -> T",
    attributes={"axis": stored.axis(), "window": parse_window},
    onnx=_onnx,
    rows=lambda y: (y.attrs["axis"] != 0,),
    view=_view,
    batch=batching.leading,
)
# Zeros in the shape of the second input, with the first input added to its windows.
FOLD: Op = Op(
    "fold",
    Kind.JOIN,
    _fold_shape,
    _fold,
    lambda dy, y, i: slide(dy, **y.attrs),
    dtypes="T any -> T, T: float",
    attributes={"axis": stored.axis(1), "window": parse_window},
    onnx=slicing.scatter_onnx(slide),
    reads=1,
    expand=_fold_tiles,
    pieces=_fold_pieces,
    adds=True,
    batch=batching.leading,
)
