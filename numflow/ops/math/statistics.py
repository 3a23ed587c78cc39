"""Functions along axes that are made of reductions and slices."""

from __future__ import annotations

import math
from typing import Any

from numflow.graph import shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import graph_of
from numflow.ops import sources
from numflow.ops.math import elementwise, reductions
from numflow.ops.shape import slicing, views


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
        edge = [1 if i == axis else size for i, size in enumerate(sources.shape(x))]
        parts = elementwise.promote("diff", *(v for v in (prepend, x, append) if v is not None))
        x = slicing.concatenate([v if v.ndim else views.broadcast_to(v, edge) for v in parts], axis)
    for _ in range(n):
        later, earlier = (slicing.along(x, axis, s) for s in [(1, None, None), (None, -1, None)])
        x = later != earlier if x.dtype == BOOL else later - earlier
    return sources.named(x, name)
