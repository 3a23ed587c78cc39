"""Functions along axes that are made of reductions, slices and scans."""

from __future__ import annotations

import math
from typing import Any

from numflow.graph import shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.control.scan import scan
from numflow.ops.math import elementwise, reductions
from numflow.ops.math.cumsum import cumsum
from numflow.ops.shape import filling, rearranging, slicing, views


def logsumexp(
    x: Any, axis: Any = None, *, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, without overflow.

    Where all the terms are -inf it is -inf, and has the gradient 0.
    """
    [x] = elementwise.promote("logsumexp", x, kinds="f")
    with checking("logsumexp", name, x):
        axes = shapes.many_axes(axis, x.ndim)
    if 0 in [x.shape[i] for i in axes]:
        return elementwise.add(reductions.sum(x, axes, keepdims=keepdims), -math.inf, name=name)
    top = reductions.max(elementwise.stop_gradient(x), axes, keepdims=True)
    shift = elementwise.where(elementwise.isfinite(top), top, 0)
    result = (
        elementwise.log(reductions.sum(elementwise.exp(x - shift), axes, keepdims=True)) + shift
    )
    return views.squeeze(result, () if keepdims else axes, name=name)


def _cumulative(
    what: str, x: Any, axis: int | None, dtype: Any, initial: int | None, name: str | None
) -> tuple[Tensor, int]:
    """The terms of a running sum or product, after any `initial` one, and their axis."""
    x = sources.as_tensor(x) if dtype is None else elementwise.cast(x, dtype)
    with checking(what, name, x):
        if axis is None and x.ndim != 1:
            raise Mismatch("it needs an axis, unless it is given a vector")
        axis = shapes.one_axis(0 if axis is None else axis, x.ndim)
    x = x if x.dtype.kind == "f" else x.astype(INT64)
    if initial is not None:
        edge = filling.full(_one_slice(x, axis), initial, x.dtype, device=x.graph)
        x = slicing.concatenate([edge, x], axis)
    return x, axis


def _one_slice(x: Tensor, axis: int) -> list[Any]:
    return [1 if i == axis else size for i, size in enumerate(sources.shape(x))]


def cumulative_sum(
    x: Any,
    axis: int | None = None,
    *,
    dtype: Any = None,
    include_initial: bool = False,
    name: str | None = None,
) -> Tensor:
    """The array API's `cumsum`. Only a vector needs no `axis`. `include_initial` starts at 0."""
    x, axis = _cumulative("cumulative_sum", x, axis, dtype, 0 if include_initial else None, name)
    return elementwise.cast(cumsum(x, axis), x.dtype if dtype is None else dtype, name=name)


def cumulative_prod(
    x: Any,
    axis: int | None = None,
    *,
    dtype: Any = None,
    include_initial: bool = False,
    name: str | None = None,
) -> Tensor:
    """The running products along `axis`, with the arguments of `cumulative_sum`.

    It is a scan, so its gradients divide by nothing, and are right where `x` has zeros.
    """
    x, axis = _cumulative("cumulative_prod", x, axis, dtype, 1 if include_initial else None, name)
    rows = rearranging.moveaxis(x, axis, 0)
    first = filling.ones(sources.shape(rows)[1:], x.dtype, device=x.graph)
    _, products = scan(lambda product, row: (product * row,) * 2, first, rows)
    products = rearranging.moveaxis(products, 0, axis)
    return elementwise.cast(products, x.dtype if dtype is None else dtype, name=name)


def diff(
    x: Any,
    n: int = 1,
    axis: int = -1,
    *,
    prepend: Any = None,
    append: Any = None,
    name: str | None = None,
) -> Tensor:
    """The differences between neighbours along `axis`, taken `n` times. Booleans give `!=`.

    `prepend` and `append` are first joined to `x`. A scalar stands for one slice of it.
    """
    x = sources.as_tensor(x, graph_of([x, prepend, append]))
    with checking("diff", name, x):
        axis = shapes.one_axis(axis, x.ndim)
        if (n := shapes.whole(n, "n")) < 0:
            raise Mismatch(f"n cannot be {n}")
    if n and (prepend is not None or append is not None):
        edge = _one_slice(x, axis)
        parts = elementwise.promote("diff", *(v for v in (prepend, x, append) if v is not None))
        x = slicing.concatenate([v if v.ndim else views.broadcast_to(v, edge) for v in parts], axis)
    for _ in range(n):
        later, earlier = (slicing.along(x, axis, s) for s in [(1, None, None), (None, -1, None)])
        x = later != earlier if x.dtype == BOOL else later - earlier
    return sources.named(x, name)
