"""`sort`, `argsort` and `top_k`. The ops work along the last axis, and NaN is the largest."""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, FLOAT64, INT32, INT64, UINT8
from numflow.graph.op import Kind, Op
from numflow.graph.shapes import Mismatch, Shape
from numflow.ops import batching, onnx, sources, stored
from numflow.ops.math import elementwise, reductions
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import filling, indexing, slicing, updates, views

MAX_LENGTH = 2**31 - 1  # Kernels pack two positions' worth of bits into an int64.


def _sorted_shape(x: Shape, descending: bool = False) -> Shape:
    if not x or (x[-1] or 0) > MAX_LENGTH:
        raise Mismatch(f"it needs an axis of at most {MAX_LENGTH} elements")
    return x


def _top_shape(x: Shape, k: int) -> Shape:
    if (size := _sorted_shape(x)[-1]) is not None and size < k:
        raise Mismatch(f"an axis of size {size} has no {k} largest elements")
    return (*x[:-1], k)


def _order(x: Array, descending: bool) -> Any:
    if not descending:
        return np.argsort(x, kind="stable")
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


def _positions(x: Tensor, descending: bool) -> Tensor:
    return apply(ARGSORT, [x], INT64, descending=descending)


def _placed(values: Tensor, order: Tensor) -> Tensor:
    """Undoes `gather_along` for an `order` that names each position of the last axis once."""
    places = indexing.positions_along(values, order, order.ndim - 1)
    return updates.update(filling.zeros_like(values), places, values, "set", 0, values.ndim)


def _expand_argsort(x: Tensor, descending: bool) -> Tensor:
    """Ranks each element by comparing it with all others. The CPU and CUDA have real kernels."""
    if x.dtype == UINT8:
        return _positions(x.astype(INT32), descending)
    own, other = views.expand_dims(x, -1), views.expand_dims(x, -2)
    a, b = (own, other) if descending else (other, own)
    is_before, is_after = ((p < q) | ((p == p) & (q != q)) for p, q in ((a, b), (b, a)))
    is_earlier = sources.positions(other, -1) < sources.positions(own, -2)
    ranks = reductions.sum(is_before | (~is_after & is_earlier), -1)
    return _placed(views.broadcast_to(sources.positions(x, -1), sources.shape(x)), ranks)


def _expand_sort(x: Tensor, descending: bool) -> Tensor:
    return indexing.gather_along(x, _positions(x, descending), x.ndim - 1)


def _expand_top(x: Tensor, k: int) -> Tensor:
    if k == 1:
        return reductions.argmax(x, -1, keepdims=True)
    first = slicing.along(_positions(x, True), x.ndim - 1, (None, k, None))
    return views.broadcast_to(first, (*sources.shape(x)[:-1], k))


def _argsort_onnx(b: OnnxBuilder, y: Tensor, _: str) -> str | Tensor:
    """`TopK` is stable, but leaves the place of NaN open. So a second sort moves the NaNs."""
    x, largest = y.inputs[0], int(y.attrs["descending"])

    def order(name: str) -> str:
        return b.op("TopK", name, b.size(x, x.ndim - 1), largest=largest, results=2)

    if 0 in x.shape:
        return filling.zeros_like(x, INT64)
    if x.dtype.kind != "f":
        return order(b.name(x.astype(onnx.wide(x.dtype))))
    first = order(b.name(elementwise.where(is_nan := elementwise.isnan(x), 0, x)))
    second = order(b.op("GatherElements", b.name(is_nan.astype(INT32)), first, axis=-1))
    return b.op("GatherElements", first, second, axis=-1)


def _top_onnx(b: OnnxBuilder, y: Tensor, _: str) -> str | None:
    x, k = y.inputs[0], y.attrs["k"]
    b.require_size(y, x, y.ndim - 1, k)
    if x.dtype.kind == "f":  # NaN must rank highest: infinity becomes finite, and NaN infinity.
        x = elementwise.minimum(x.astype(FLOAT64), float(np.finfo(FLOAT64).max))
        x = elementwise.where(elementwise.isnan(x), np.inf, x)
    if not k:
        return None
    return b.op("TopK", b.name(x.astype(onnx.wide(x.dtype))), b.constant([k]), results=2)


ARGSORT: Op = Op(
    "argsort",
    Kind.COMPOSITE,
    _sorted_shape,
    _order,
    dtypes="number -> int64",
    attributes={"descending": stored.flag},
    onnx=_argsort_onnx,
    expand=_expand_argsort,
    batch=batching.leading,
)
SORT = Op(
    "sort",
    Kind.COMPOSITE,
    _sorted_shape,
    lambda x, descending: np.take_along_axis(x, _order(x, descending), -1),
    lambda dy, y, i: _placed(dy, _positions(y.inputs[0], **y.attrs)),
    dtypes="T -> T, T: number",
    attributes={"descending": stored.flag},
    expand=_expand_sort,
    batch=batching.leading,
)
# The positions of the k largest elements.
TOP_K = Op(
    "top_k",
    Kind.COMPOSITE,
    _top_shape,
    lambda x, k: _order(x, True)[..., :k],
    dtypes="number -> int64",
    attributes={"k": stored.integer(0, MAX_LENGTH)},
    onnx=_top_onnx,
    expand=_expand_top,
    batch=batching.leading,
)


def _lines(what: str, x: Any, axis: int | None, name: str | None) -> tuple[Tensor, int]:
    """`x` with `axis` swapped to the end, or flattened if that is `None`; and the axis."""
    x = sources.as_tensor(x)
    if axis is None:
        return views.reshape(x, -1), 0
    with checking(what, name, x):
        axis = shapes.one_axis(axis, x.ndim)
    return _swapped(x, axis, None), axis


def _swapped(x: Tensor, axis: int, name: str | None) -> Tensor:
    return sources.named(x, name) if axis == x.ndim - 1 else views.swapaxes(x, axis, -1, name=name)


def _numbers(x: Tensor) -> Tensor:
    return x.astype(INT32) if x.dtype in (BOOL, UINT8) else x


def sort(
    x: Any,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    name: str | None = None,
) -> Tensor:
    """`x` in ascending order along `axis`, or flattened if that is `None`. NaN is the largest.

    `stable` is the array API standard's argument, and changes nothing.
    """
    lines, axis = _lines("sort", x, axis, name)
    numbers = _numbers(lines)
    result = apply(SORT, [numbers], numbers.dtype, descending=bool(descending))
    return _swapped(result.astype(lines.dtype), axis, name)


def argsort(
    x: Any,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    name: str | None = None,
) -> Tensor:
    """The int64 positions that `sort` takes. Equal elements keep their order, whatever `stable`."""
    lines, axis = _lines("argsort", x, axis, name)
    return _swapped(_positions(_numbers(lines), bool(descending)), axis, name)


def top_k(x: Any, k: int, axis: int = -1, *, name: str | None = None) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along `axis`, largest first, and their int64 positions.

    NaN is the largest of all, and of equal elements the first comes first. The results are named
    `<name>/values` and `<name>/indices`.
    """
    lines, axis = _lines("top_k", x, axis, name)
    with checking("top_k", name, lines):
        if not 0 <= (k := shapes.whole(k, "k")) <= MAX_LENGTH:
            raise Mismatch(f"k must be from 0 to {MAX_LENGTH}, not {k}")
    indices = apply(TOP_K, [_numbers(lines)], INT64, k=k)
    values = indexing.gather_along(lines, indices, lines.ndim - 1)
    return (
        _swapped(values, axis, name and f"{name}/values"),
        _swapped(indices, axis, name and f"{name}/indices"),
    )
