"""Functions that create tensors: ranges, grids and triangles, and conversions of other arrays."""

from __future__ import annotations

import math
import numbers
from typing import Any

from numflow import _nest
from numflow.graph import dtypes, shapes
from numflow.graph.build import checking, error_context
from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT64, INT64
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.math.narrowing import narrowed
from numflow.ops.shape import filling, rearranging, slicing, views
from numflow.ops.stored import MAX_ELEMENTS


def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    device: Any = None,
    name: str | None = None,
) -> Tensor:
    """The numbers from `start` up to but not including `stop`; with one argument, from 0 up to it.

    Integers give int64, and floats the graph's dtype. `stop` may be a run-time size.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    with filling.graph_for(device, start, stop, step) as graph, checking("arange", name):
        count = _count(start, stop, step)
        is_whole = all(isinstance(x, numbers.Integral | Tensor) for x in (start, stop, step))
        dtype = (INT64 if is_whole else graph.dtype) if dtype is None else dtypes.as_dtype(dtype)
        start, step = (int(x) if is_whole else float(x) for x in (start, step))
        values = sources.iota([count]).astype(INT64 if is_whole else FLOAT64)
        values = values if step == 1 else values * step
        values = values if start == 0 else values + start
        if isinstance(count, Tensor):
            return sources.named(narrowed(values, dtype), name)
        ends = [start, start + (count - 1) * step] if count else []
        in_context = error_context("arange", name)
        dtypes.cast(dtypes.numeric(ends, in_context), dtype, in_context)
        return elementwise.cast(values, dtype, name=name)


def _count(start: Any, stop: Any, step: Any) -> Any:
    """The length of a range."""
    for x in (start, step) if isinstance(stop, Tensor) else (start, stop, step):
        if isinstance(x, Tensor):
            raise Mismatch("only `stop` can be a tensor; to start at one, add it to a range")
        if not isinstance(x, numbers.Real) or not math.isfinite(x):
            raise Mismatch(f"its bounds and step must be finite numbers, not {x!r}")
    if step == 0:
        raise Mismatch("the step cannot be 0")
    if isinstance(stop, Tensor):
        start, step = shapes.whole(start, "the start"), shapes.whole(step, "the step")
        if step < 0:
            raise Mismatch("a range up to a run-time size needs a positive step")
        numbers_below = sources.iota([stop + max(-start, 0)])
        return sources.shape(slicing.along(numbers_below, 0, (max(start, 0), None, step)))[0]
    count: float
    if all(isinstance(x, numbers.Integral) for x in (start, stop, step)):
        count = -((int(start) - int(stop)) // int(step))
    else:
        count = (float(stop) - float(start)) / float(step)
    if count > MAX_ELEMENTS:
        raise Mismatch(f"it would have {count:g} elements")
    return math.ceil(max(count, 0))


def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    *,
    endpoint: bool = True,
    dtype: Any = None,
    device: Any = None,
    name: str | None = None,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, along a new first axis.

    The bounds may be tensors, and `num` a run-time size. The numbers are computed in float64.
    """
    with filling.graph_for(device, start, stop, num):
        if dtype is None:
            dtype = elementwise.promote("linspace", start, stop, kinds="f")[0].dtype
        start, stop = (elementwise.cast(x, FLOAT64) for x in (start, stop))
        with checking("linspace", name):
            index = sources.iota([num] + [1] * max(start.ndim, stop.ndim))
        gaps = elementwise.maximum(sources.size_of(index, 0) - bool(endpoint), 1)
        # The halves are exact, and their difference cannot overflow.
        values = (start * 0.5 + index * ((stop * 0.5 - start * 0.5) / gaps)) * 2
        values = elementwise.where(index == gaps, stop, values)
    values = values if dtypes.as_dtype(dtype).kind == "f" else elementwise.floor(values)
    return elementwise.cast(values, dtype, name=name)


def _diagonals(rows: Any, columns: Any, k: Any) -> tuple[Tensor, Tensor]:
    """For each element of a matrix, the number of its diagonal; and `k`, checked."""
    k = k if isinstance(k, Tensor) else sources.constant(shapes.whole(k, "k"), INT64)
    if k.ndim or k.dtype.kind not in "iu":
        raise Mismatch(f"k must be an integer, not {k!r}")
    return sources.iota([columns]) - sources.iota([rows, 1]), k


def eye(
    n_rows: Any,
    n_cols: Any = None,
    k: Any = 0,
    dtype: Any = None,
    *,
    device: Any = None,
    name: str | None = None,
) -> Tensor:
    """A matrix with ones on the diagonal `k`, which is above the main one if positive."""
    with filling.graph_for(device, n_rows, n_cols, k) as graph, checking("eye", name):
        diagonals, k = _diagonals(n_rows, n_rows if n_cols is None else n_cols, k)
    return elementwise.cast(diagonals == k, graph.dtype if dtype is None else dtype, name=name)


def _triangle(what: str, x: Any, k: Any, name: str | None) -> Tensor:
    x = sources.as_tensor(x, graph_of([x, k]))
    with x.graph, checking(what, name, x):
        if x.ndim < 2:
            raise Mismatch("it needs at least two axes")
        rows, columns = sources.shape(x)[-2:]
        diagonals, k = _diagonals(rows, columns, k)
    is_kept = diagonals <= k if what == "tril" else diagonals >= k
    return elementwise.where(is_kept, x, sources.scalar(0, x.dtype, x.graph), name=name)


def tril(x: Any, k: Any = 0, *, name: str | None = None) -> Tensor:
    """The matrices in the last two axes of `x`, with zeros above the diagonal `k`."""
    return _triangle("tril", x, k, name)


def triu(x: Any, k: Any = 0, *, name: str | None = None) -> Tensor:
    """The matrices in the last two axes of `x`, with zeros below the diagonal `k`."""
    return _triangle("triu", x, k, name)


def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Tensor]:
    """Coordinate grids from vectors. Each runs along its own axis; "xy" swaps the first two."""
    with checking("meshgrid", None):
        if indexing not in ("xy", "ij"):
            raise Mismatch(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    lines = []
    for i, x in enumerate(arrays):
        axis = 1 - i if indexing == "xy" and i < 2 <= len(arrays) else i
        sizes = [-1 if other == axis else 1 for other in range(len(arrays))]
        lines.append(views.reshape(sources.as_tensor(x, graph_of(arrays)), sizes))
    return rearranging.broadcast_arrays(*lines)


def asarray(
    obj: Any,
    dtype: Any = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """`obj` as a tensor: a tensor itself, lists of tensors stacked, and anything else a constant.

    A constant is a copy, so `copy=False` takes only a tensor that needs no cast.
    """
    leaves = _nest.leaves(obj) if isinstance(obj, list | tuple) else [obj]
    with filling.graph_for(device, *leaves), checking("asarray", name):
        is_ready = isinstance(obj, Tensor) and (
            dtype is None or obj.dtype == dtypes.as_dtype(dtype)
        )
        if copy is False and not is_ready:
            raise Mismatch("it would have to copy, and was given copy=False")
        if is_ready:
            return elementwise.identity(obj, name=name) if copy else sources.named(obj, name)
        if not any(isinstance(x, Tensor) for x in leaves):
            return sources.constant(obj, dtype, name=name)
        if dtype is None:
            dtype = elementwise.promote("asarray", *leaves)[0].dtype
        if isinstance(obj, Tensor):
            return elementwise.cast(obj, dtype, name=name)
        return slicing.stack([asarray(x, dtype) for x in obj], name=name)


def from_dlpack(
    x: Any, *, device: Any = None, copy: bool | None = None, name: str | None = None
) -> Tensor:
    """A constant with a copy of another library's array, which has `__dlpack__`."""
    with checking("from_dlpack", name):
        if not isinstance(x, Tensor) and not hasattr(x, "__dlpack__"):
            raise Mismatch(f"a {type(x).__name__} has no __dlpack__; use nf.asarray")
    return asarray(x, device=device, copy=copy, name=name)
