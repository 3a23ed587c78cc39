"""Slicing and concatenation. The gradient of a slice is a join, and that of a join is slices."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Tensor
from numflow.graph.op import Kind, Op, expect
from numflow.graph.shapes import Mismatch, Shape, Size
from numflow.ops import batching, onnx, sources, stored
from numflow.ops.math import elementwise
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import filling, views

Entry = int | tuple[Size, Size, Size]  # A position, which drops the axis, or (start, stop, step).
Index = tuple[Entry, ...]  # One for each axis.
WHOLE = (None, None, None)
# A part that starts at a run-time offset refers to all the parts before it. To keep that from
# growing quadratically, more parts than this are joined as a tree.
_MAX_RUN_TIME_PARTS = 32


def _numpy_index(index: Index) -> Any:
    return tuple(item if isinstance(item, int) else slice(*item) for item in index)


def _slice_shape(x: Shape, index: Index) -> Shape:
    result: list[Size] = []
    for axis, (size, item) in enumerate(zip(x, index, strict=True)):
        if not isinstance(item, int):
            result.append(None if size is None else len(range(size)[slice(*item)]))
        elif size is not None and not -size <= item < size:
            raise Mismatch(f"index {item} is out of range for axis {axis}")
    return tuple(result)


def _slice_view(strides: Shape, result: Shape, x: Shape, index: Index) -> tuple[Size, Shape]:
    offsets, kept = [], []
    for size, stride, item in zip(x, strides, index, strict=True):
        if isinstance(item, int):
            start = None if size is None else item % size
        else:
            start = None if size is None else max(slice(*item).indices(size)[0], 0)
            kept.append(shapes.product([stride, item[2] or 1]))
        offsets.append(shapes.product([start, stride]))
    return _total(offsets), tuple(kept)


def _total(sizes: Sequence[Size]) -> Size:
    return None if None in sizes else sum(size or 0 for size in sizes)


def _unslice(x: Array, like: Array, index: Index) -> Array:
    result = np.zeros(like.shape, x.dtype)
    result[_numpy_index(index)] = x
    return result


def _unslice_shape(x: Shape, like: Shape, index: Index) -> Shape:
    for have, want in zip(x, _slice_shape(like, index), strict=True):
        shapes.same(have, want)
    return like


def _parse_entry(value: Any, inputs: Sequence[Tensor]) -> Any:
    whole, most = stored.checked_integer, stored.MAX_ELEMENTS
    if not isinstance(value, list):
        return whole(value, -most)
    start, stop, step = (v if v is None else whole(v, -math.inf, math.inf) for v in value)
    expect(step != 0, "a step that is not 0")
    return start, stop, step and max(-most, min(step, most))


def _slice_onnx(b: OnnxBuilder, y: Tensor, x: str) -> str:
    for axis, entry in enumerate(y.attrs["index"]):
        if isinstance(entry, int):
            b.require_size(y, y.inputs[0], axis, max(entry + 1, -entry))
    for axis, entry in reversed(list(enumerate(y.attrs["index"]))):
        if isinstance(entry, int):
            x = b.op("Gather", x, b.constant(entry), axis=axis)
            continue
        start, stop, step = entry[0], entry[1], entry[2] or 1
        if step < 0:  # For a negative step, ONNX and NumPy clamp the bounds differently.
            x, step = onnx.flip(b, x, axis), -step
            start, stop = (None if bound is None else ~bound for bound in (start, stop))
        if (start, stop, step) != (None, None, 1):
            bounds = start or 0, onnx.END if stop is None else stop
            start, stop = (max(-(2**62), min(bound, 2**62)) for bound in bounds)
            x = onnx.cut(b, x, axis, start, stop, step)
    return x


def scatter_onnx(select: Callable[..., Tensor]) -> onnx.Form:
    """The ONNX form of the op that is the transpose of the selecting function `select`.

    The op adds its first input into zeros shaped like its last input, at the places that
    `select(last, *inputs_between, **attrs)` reads.
    """

    def form(b: OnnxBuilder, y: Tensor, *_: str) -> str:
        like, wide = y.inputs[-1], onnx.wide(y.dtype)
        numbers = sources.iota(sources.shape(like), y.graph)
        flat = filling.zeros_like(numbers, wide), select(numbers, *y.inputs[1:-1], **y.attrs)
        names = (b.name(x.reshape(-1)) for x in (*flat, y.inputs[0].astype(wide)))
        sums = b.cast(b.op("ScatterElements", *names, reduction="add"), wide, y.dtype)
        return b.op("Reshape", sums, b.op("Shape", b.name(numbers)), allowzero=1)

    return form


def sliced(x: Tensor, index: Index) -> Tensor:
    """A view of `x` at `index`, which has an entry for each axis."""
    return apply(SLICE, [x], x.dtype, index=index)


def _batch(b: batching.Batch) -> Tensor:
    return b.apply(index=(WHOLE, *b.y.attrs["index"]))


_parse_index = stored.each(_parse_entry)

SLICE: Op = Op(
    "slice",
    Kind.VIEW,
    _slice_shape,
    lambda x, index: x[_numpy_index(index)],
    lambda dy, y, i: apply(UNSLICE, [dy, y.inputs[0]], dy.dtype, **y.attrs),
    dtypes="T -> T",
    attributes={"index": _parse_index},
    onnx=_slice_onnx,
    rows=lambda y: (y.attrs["index"][0] == WHOLE,),
    view=_slice_view,
    batch=_batch,
)
# Zeros in the shape of the second input, with the first input placed at `index`.
UNSLICE: Op = Op(
    "unslice",
    Kind.JOIN,
    _unslice_shape,
    _unslice,
    lambda dy, y, i: sliced(dy, y.attrs["index"]),
    dtypes="T any -> T",
    attributes={"index": _parse_index},
    onnx=scatter_onnx(sliced),
    reads=1,
    pieces=lambda y: [
        (sources.scalar(0, y.dtype, y.graph), y),
        (y.inputs[0], sliced(y, y.attrs["index"])),
    ],
    batch=_batch,
)


def _unslices_shape(*xs: Shape, indices: tuple[Index, ...]) -> Shape:
    for x, index in zip(xs[:-1], indices, strict=True):
        _unslice_shape(x, xs[-1], index)
    return xs[-1]


def _unslices(*xs: Array, indices: tuple[Index, ...]) -> Any:
    return sum(_unslice(x, xs[-1], index) for x, index in zip(xs[:-1], indices, strict=True))


def _sum_of_unslices(*xs: Tensor, indices: tuple[Index, ...]) -> Tensor:
    pairs = zip(xs, indices, strict=False)
    terms = (apply(UNSLICE, [x, xs[-1]], x.dtype, index=index) for x, index in pairs)
    return functools.reduce(elementwise.add, terms)


def _as_concatenation(*xs: Tensor, indices: tuple[Index, ...]) -> Tensor | None:
    """The pieces side by side, if they cover the result once, as the gradients of a split do."""
    cut = {axis for index in indices for axis, entry in enumerate(index) if entry != WHOLE}
    if len(cut) != 1 or (size := xs[-1].shape[axis := cut.pop()]) is None:
        return None
    entries = (index[axis] for index in indices)
    spans = [range(0) if isinstance(x, int) else range(size)[slice(*x)] for x in entries]
    pairs, end = sorted(zip(spans, xs, strict=False), key=lambda pair: pair[0].start), 0
    for span, _ in pairs:
        if not span or (span.start, span.step) != (end, 1):
            return None
        end = span.stop
    return concatenate([x for _, x in pairs], axis) if end == size else None


# The sum of several `UNSLICE`s in the shape of the last input, at the cost of one.
UNSLICES = Op(
    "unslices",
    Kind.JOIN,
    _unslices_shape,
    _unslices,
    lambda dy, y, i: sliced(dy, y.attrs["indices"][i]),
    dtypes="T T* any -> T, T: number",
    attributes={"indices": stored.each(_parse_index)},
    onnx=onnx.rewritten(_sum_of_unslices),
    reads=-1,
    pieces=lambda y: [
        (sources.scalar(0, y.dtype, y.graph), y),
        *((x, sliced(y, index)) for x, index in zip(y.inputs, y.attrs["indices"], strict=False)),
    ],
    adds=True,
    expand=_as_concatenation,
    batch=lambda b: b.apply(indices=tuple((WHOLE, *index) for index in b.y.attrs["indices"])),
)


def add_unslices(terms: Sequence[Tensor]) -> Tensor:
    """Sums `terms`, the gradients of several slices of one tensor, in a single op."""
    if len(terms) == 1:
        return terms[0]
    inputs = [*(term.inputs[0] for term in terms), terms[0].inputs[1]]
    indices = tuple(term.attrs["index"] for term in terms)
    return apply(UNSLICES, inputs, terms[0].dtype, indices=indices)


def along(x: Tensor, axis: int, entry: Entry) -> Tensor:
    """`x` indexed on one axis."""
    return sliced(x, tuple(entry if i == axis else WHOLE for i in range(x.ndim)))


def _joined_shape(*xs: Shape, axis: int) -> Shape:
    if any(len(x) != len(xs[0]) for x in xs):
        raise Mismatch("they differ in their number of axes")
    return tuple(
        _total(sizes) if i == axis else functools.reduce(shapes.same, sizes)
        for i, sizes in enumerate(zip(*xs, strict=True))
    )


def _part_shape(x: Shape, *shape_inputs: Shape, axis: int) -> Shape:
    needed, size = _total([shape_input[axis] for shape_input in shape_inputs]), x[axis]
    if needed is not None and size is not None and needed > size:
        raise Mismatch(f"axis {axis} is shorter than its parts, which need {needed}")
    return (*x[:axis], shape_inputs[-1][axis], *x[axis + 1 :])


def _part_view(strides: Shape, result: Shape, x: Shape, *shape_inputs: Shape, axis: int) -> Any:
    start = _total([shape_input[axis] for shape_input in shape_inputs[:-1]])
    return shapes.product([start, strides[axis]]), strides


def _part(x: Array, *shape_inputs: Array, axis: int) -> Array:
    return np.split(x, np.cumsum([shape_input.shape[axis] for shape_input in shape_inputs]), axis)[
        -2
    ]


def _unpart(dy: Tensor, y: Tensor, i: int) -> Tensor:
    """The gradient of a part: `dy`, with zeros for the earlier parts and for the rest."""
    (x, *shape_inputs), axis = y.inputs, y.attrs["axis"]
    padded = concatenate(
        [*map(filling.zeros_like, shape_inputs[:-1]), dy, filling.zeros_like(x)], axis
    )
    return apply(PART, [padded, x], dy.dtype, axis=axis)


def _part_onnx(b: OnnxBuilder, y: Tensor, x: str) -> str:
    axis, ends = y.attrs["axis"], [b.constant([0])]
    for shape_input in y.inputs[1:]:
        ends.append(b.op("Add", ends[-1], b.size(shape_input, axis)))
    return b.op("Slice", x, *ends[-2:], b.constant([axis]))


# A slice of one axis whose bounds are run-time sizes. Along that axis it is as long as the last
# shape input, and its start is the total length of the other shape inputs.
PART = Op(
    "part",
    Kind.VIEW,
    _part_shape,
    _part,
    _unpart,
    dtypes="T any any* -> T",
    attributes={"axis": stored.axis()},
    onnx=_part_onnx,
    reads=1,
    rows=lambda y: (y.attrs["axis"] != 0,),
    view=_part_view,
    batch=batching.leading,
)


def _parts(whole: Tensor, joined: Tensor, wanted: Iterable[int]) -> list[Tensor]:
    """The slices of `whole` that the `wanted` inputs of the concatenation `joined` fill."""
    axis = joined.attrs["axis"]
    if joined.shape[axis] is None:
        inputs = joined.inputs
        return [apply(PART, [whole, *inputs[: i + 1]], whole.dtype, axis=axis) for i in wanted]
    stops = [0, *itertools.accumulate(x.shape[axis] or 0 for x in joined.inputs)]
    return [along(whole, axis, (stops[i], stops[i + 1], None)) for i in wanted]


CONCATENATE = Op(
    "concatenate",
    Kind.JOIN,
    _joined_shape,
    lambda *xs, axis: np.concatenate(xs, axis),
    lambda dy, y, i: _parts(dy, y, [i])[0],
    dtypes="T T* -> T",
    attributes={"axis": stored.axis()},
    onnx=lambda b, y, *names: b.op("Concat", *names, axis=y.attrs["axis"]),
    pieces=lambda y: list(zip(y.inputs, _parts(y, y, range(len(y.inputs))), strict=True)),
    batch=batching.leading,
)


def concatenate(tensors: Iterable[Any], axis: int | None = 0, *, name: str | None = None) -> Tensor:
    """`tensors` joined along `axis`, or flattened and joined if it is `None`."""
    values = list(tensors)
    with checking("concatenate", name):
        if not values:
            raise Mismatch("it needs at least one tensor")
    xs = elementwise.promote("concatenate", *values)
    if axis is None:
        xs, axis = [views.reshape(x, -1) for x in xs], 0
    with checking("concatenate", name, *xs):
        axis = shapes.one_axis(axis, xs[0].ndim)
    while len(xs) > _MAX_RUN_TIME_PARTS and any(x.shape[axis] is None for x in xs):
        starts = range(0, len(xs), _MAX_RUN_TIME_PARTS)
        xs = [concatenate(xs[start : start + _MAX_RUN_TIME_PARTS], axis) for start in starts]
    return apply(CONCATENATE, xs, xs[0].dtype, name, axis=axis)


def stack(tensors: Iterable[Any], axis: int = 0, *, name: str | None = None) -> Tensor:
    """`tensors`, which have one shape, joined along a new axis."""
    values = list(tensors)
    with checking("stack", name):
        if not values:
            raise Mismatch("it needs at least one tensor")
    xs = elementwise.promote("stack", *values)
    with checking("stack", name, *xs):
        axis = shapes.one_axis(axis, xs[0].ndim + 1)
        _joined_shape(*((1, *x.shape) for x in xs), axis=0)
    return concatenate([views.expand_dims(x, axis) for x in xs], axis, name=name)


def split(
    x: Any, indices_or_sections: Any, axis: int = 0, *, name: str | None = None
) -> list[Tensor]:
    """`x` cut along `axis`: into a number of equal parts, or before each of a list of positions.

    The parts are named `<name>/0`, `<name>/1` and so on.
    """
    x, cuts = sources.as_tensor(x), indices_or_sections
    with checking("split", name, x):
        axis = shapes.one_axis(axis, x.ndim)
        size = x.shape[axis]
        entries: list[Entry]
        if isinstance(cuts, list | tuple | range) or getattr(cuts, "ndim", 0) == 1:
            bounds = [None, *(shapes.whole(cut, "a position") for cut in cuts), None]
            entries = [(start, stop, None) for start, stop in itertools.pairwise(bounds)]
        elif (count := shapes.whole(cuts, "the number of parts")) < 1 or (size or 0) % count:
            raise Mismatch(f"axis {axis} does not divide into {count} equal parts")
        elif size is None:
            sizes = sources.shape(x)
            x = views.reshape(x, (*sizes[:axis], count, -1, *sizes[axis + 1 :]))
            entries = list(range(count))
        else:
            entries = [(i * size // count, (i + 1) * size // count, None) for i in range(count)]
    parts = [along(x, axis, entry) for entry in entries]
    return [sources.named(part, name and f"{name}/{i}") for i, part in enumerate(parts)]
