"""Losses that are plain compositions of ops. Each gives one value per example."""

from __future__ import annotations

from typing import Any

import numflow as nf
from numflow.graph import context, dtypes, shapes
from numflow.graph.build import checking
from numflow.graph.tensor import Tensor
from numflow.ops.sources import as_tensor


def squared_error(predictions: Any, targets: Any, *, name: str | None = None) -> Tensor:
    """`(predictions - targets) ** 2`, averaged over every axis but the first.

    The two must have one shape, apart from a last axis of size 1. Broadcasting (n, 1) against (n,)
    would compare every prediction with every target.
    """
    with context.graph_of([predictions, targets]):
        a = as_tensor(predictions)
        a, b = (nf.cast(x, dtypes.floating(a.dtype)) for x in (a, targets))
    with checking("squared_error", name, a, b):
        a, b = (nf.squeeze(x, -1) if x.shape[y.ndim :] == (1,) else x for x, y in ((a, b), (b, a)))
        if a.ndim != b.ndim:
            raise shapes.Mismatch("they differ in their number of axes")
        for sizes in zip(a.shape, b.shape, strict=True):
            shapes.same(*sizes)
    squares = nf.square(a - b)
    if squares.ndim < 2:
        return nf.identity(squares, name=name)
    return nf.mean(squares, range(1, squares.ndim), name=name)
