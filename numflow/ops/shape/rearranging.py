"""Functions that reorder or repeat a tensor's elements. Most are made of views."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from numflow.graph import dtypes, shapes
from numflow.graph.build import checking, error_context
from numflow.graph.core import Tensor
from numflow.graph.dtypes import INT64
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.math import elementwise, reductions
from numflow.ops.math.cumsum import cumsum
from numflow.ops.shape import filling, indexing, slicing, views


def concat(arrays: Iterable[Any], axis: int | None = 0, *, name: str | None = None) -> Tensor:
    """The array API's name for `concatenate`."""
    return slicing.concatenate(arrays, axis, name=name)


def permute_dims(x: Any, axes: Any, *, name: str | None = None) -> Tensor:
    """The array API's name for `transpose`."""
    return views.transpose(x, axes, name=name)


def moveaxis(x: Any, source: Any, destination: Any, *, name: str | None = None) -> Tensor:
    """`x` with the axes `source` at the positions `destination`. The others keep their order."""
    x = sources.as_tensor(x)
    with checking("moveaxis", name, x):
        moved, places = (
            shapes.many_axes(shapes.as_tuple(a), x.ndim) for a in (source, destination)
        )
        if len(moved) != len(places):
            raise Mismatch(f"the axes {source} cannot go to the positions {destination}")
    others = (axis for axis in range(x.ndim) if axis not in moved)
    order = [moved[places.index(i)] if i in places else next(others) for i in range(x.ndim)]
    return views.transpose(x, order, name=name)


def flip(x: Any, axis: Any = None, *, name: str | None = None) -> Tensor:
    """`x` reversed along `axis`: one, several, or by default all."""
    x = sources.as_tensor(x)
    with checking("flip", name, x):
        axes = shapes.many_axes(axis, x.ndim)
    index = tuple((None, None, -1) if i in axes else slicing.WHOLE for i in range(x.ndim))
    return sources.named(slicing.sliced(x, index) if axes else x, name)


def unstack(x: Any, axis: int = 0, *, name: str | None = None) -> tuple[Tensor, ...]:
    """The slices of `x` along `axis`, whose size must be known, named `<name>/0` and so on."""
    x = sources.as_tensor(x)
    with checking("unstack", name, x):
        axis = shapes.one_axis(axis, x.ndim)
        if (size := x.shape[axis]) is None:
            raise Mismatch(f"the size of axis {axis} is not known until the run")
    parts = (slicing.along(x, axis, i) for i in range(size))
    return tuple(sources.named(part, name and f"{name}/{i}") for i, part in enumerate(parts))


def broadcast_arrays(*arrays: Any) -> list[Tensor]:
    """`arrays`, broadcast to one shape. Each keeps its dtype."""
    xs = [sources.as_tensor(x, graph_of(arrays)) for x in arrays]
    with checking("broadcast_arrays", None, *xs):
        sizes: list[Any] = list(shapes.broadcast(*(x.shape for x in xs)))
    for x in xs:
        for axis in range(-x.ndim, 0):
            if sizes[axis] is None and x.shape[axis] is None:
                sizes[axis] = sources.size_of(x, axis)
    return [views.broadcast_to(x, sizes) for x in xs]


def roll(x: Any, shift: Any, axis: Any = None, *, name: str | None = None) -> Tensor:
    """`x` rotated forwards by `shift` along `axis`, or as if flattened. `shift` may be a tensor."""
    x = sources.as_tensor(x, graph_of([x, *shapes.as_tuple(shift)]))
    if axis is None:
        return views.reshape(roll(views.reshape(x, -1), shift, 0), sources.shape(x), name=name)
    with checking("roll", name, x):
        shifts = [
            s if _is_integer(s) else shapes.whole(s, "a shift") for s in shapes.as_tuple(shift)
        ]
        axes = [shapes.one_axis(a, x.ndim) for a in shapes.as_tuple(axis)]
        shifts, axes = (
            v * len(w) if len(v) == 1 else v for v, w in [(shifts, axes), (axes, shifts)]
        )
        if len(shifts) != len(axes):
            raise Mismatch(f"{len(shifts)} shifts do not go with {len(axes)} axes")
    for by, at in zip(shifts, axes, strict=True):
        size = sources.shape(x)[at]
        if isinstance(size, Tensor) or isinstance(by, Tensor):
            length = sources.size_of(x, at)
            x = indexing.gather(x, (sources.iota([size], x.graph) - by % length) % length, at)
        elif size and (cut := -by % size):
            parts = (slicing.along(x, at, s) for s in [(cut, None, None), (None, cut, None)])
            x = slicing.concatenate(parts, at)
    return sources.named(x, name)


def _is_integer(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.ndim and x.dtype.kind in "iu"


def _repeated(x: Tensor, counts: dict[int, Any], whole: bool, name: str | None) -> Tensor:
    """`x` with each axis in `counts` repeated: as a `whole`, or else element by element."""
    groups = []
    for axis, size in enumerate(sources.shape(x)):
        pairs = [(size, size), (1, counts[axis])] if axis in counts else [(size, size)]
        groups.append(pairs[::-1] if whole else pairs)
    x = views.reshape(x, [before for group in groups for before, _ in group])
    x = views.broadcast_to(x, [after for group in groups for _, after in group])
    return views.reshape(x, [math.prod(after for _, after in group) for group in groups], name=name)


def tile(x: Any, repetitions: Any, *, name: str | None = None) -> Tensor:
    """Copies of `x` side by side: so many along each of the last axes."""
    counts = shapes.as_tuple(repetitions)
    x = sources.as_tensor(x, graph_of([x, *counts]))
    with checking("tile", name, x):
        sizes = sources.template(counts)[0]
    x = views.expand_dims(x, range(len(counts) - x.ndim))
    first = x.ndim - len(counts)
    return _repeated(x, {first + i: n for i, n in enumerate(counts) if sizes[i] != 1}, True, name)


def repeat(
    x: Any,
    repeats: Any,
    axis: int | None = None,
    *,
    size: Any = None,
    fill_value: Any = 0,
    name: str | None = None,
) -> Tensor:
    """Each entry of `x` along `axis`, or of the flattened `x`, `repeats` times in a row.

    `repeats` is one count, or one for each entry. If it depends on values of the run, give the
    result's `size` along the axis. Spare places get `fill_value`; too few fail the run.
    """
    x = sources.as_tensor(x, graph_of([x, repeats, size]))
    if axis is None:
        x, axis = views.reshape(x, -1), 0
    with x.graph, checking("repeat", name, x):
        axis = shapes.one_axis(axis, x.ndim)
        if isinstance(repeats, Tensor) and repeats.op is sources.CONSTANT and size is None:
            repeats = repeats.attrs["value"]
        if not isinstance(repeats, Tensor):
            repeats = dtypes.numeric(repeats, error_context("repeats in repeat", name))
            repeats = repeats if repeats.size else repeats.astype(INT64)
        if repeats.dtype.kind not in "iu" or repeats.ndim > 1:
            raise Mismatch("repeats must be an integer or a vector of integers")
        if repeats.shape not in ((), (1,)):
            shapes.same(repeats.shape[0], x.shape[axis], ": it needs one count for each entry")
        if not isinstance(repeats, Tensor) and (repeats < 0).any():
            raise Mismatch(f"a count cannot be {repeats.min()}")
        if size is not None:
            sources.template([size])
            return _repeat_into(x, elementwise.cast(repeats, INT64), axis, size, fill_value, name)
        if isinstance(repeats, Tensor):
            try:
                sources.template([repeats])
            except Mismatch:
                raise Mismatch("counts that are a tensor need size=, the result's size") from None
            return _repeated(x, {axis: repeats}, False, name)
        if repeats.size == 1:
            return _repeated(x, {axis: repeats.item()}, False, name)
        sizes = list(sources.shape(x))
        sizes[axis] = len(repeats)  # The reshape checks a run-time size.
        indices = np.repeat(np.arange(len(repeats)), repeats.astype(INT64))
        return indexing.take(views.reshape(x, sizes), indices, axis, name=name)


def _repeat_into(
    x: Tensor, counts: Tensor, axis: int, size: Any, fill_value: Any, name: str | None
) -> Tensor:
    """Marks where each entry's copies end. The running count of marks is the entry to take."""
    sizes, places = list(sources.shape(x)), filling.zeros([size + 1], INT64)
    counts = views.broadcast_to(counts, [sizes[axis]])
    limit = sources.size_of(places, 0) - 1
    message = "got the count {value}, which is negative or more than size={limit}"
    ok = elementwise.require((counts >= 0) & (counts <= limit), message, counts, limit)
    counts = elementwise.where(ok, counts, 0)
    total = reductions.sum(counts)
    ok = elementwise.require(total <= limit, "needs size={value}, not {limit}", total, limit)
    ends = elementwise.where(ok, cumsum(counts), 0)
    marks = indexing.scatter(filling.ones_like(ends), ends, places)
    sizes[axis] = 1
    padded = slicing.concatenate([x, filling.full(sizes, fill_value, x.dtype)], axis)
    return indexing.take(padded, slicing.along(cumsum(marks), 0, (None, -1, None)), axis, name=name)
