"""Cumulative sums, by Brent and Kung's tree of in-place additions: about two per element."""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow.graph import shapes
from numflow.graph.build import apply, checking
from numflow.graph.core import Tensor
from numflow.graph.dtypes import INT64
from numflow.graph.op import Kind, Op
from numflow.ops import batching, sources, stored
from numflow.ops.shape import slicing, views

# Stands for a run-time length. The levels that turn out to be empty launch nothing.
_LONGEST = 2**40


def _pieces(y: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Lists the additions of the tree, after the copy of the input.

    The up-sweep gives each block's last element the block's sum. The down-sweep then adds the sum
    of everything before the block.
    """
    axis = y.attrs["axis"]
    length = _LONGEST if y.shape[axis] is None else y.shape[axis]
    gaps = [1 << level for level in range(length.bit_length())]
    steps = [(gap - 1, gap) for gap in gaps] + [(2 * gap - 1, gap) for gap in reversed(gaps)]
    return [(y.inputs[0], y)] + [
        (
            slicing.along(y, axis, (first, -gap, 2 * gap)),
            slicing.along(y, axis, (first + gap, None, 2 * gap)),
        )
        for first, gap in steps
        if first + gap < length
    ]


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor:
    axis, backwards = y.attrs["axis"], (None, None, -1)
    return slicing.along(cumsum(slicing.along(dy, axis, backwards), axis), axis, backwards)


CUMSUM = Op(
    "cumsum",
    Kind.JOIN,
    lambda x, axis: x,
    np.cumsum,
    _grad,
    dtypes="T -> T, T: total",
    attributes={"axis": stored.axis()},
    onnx=lambda b, y, x: b.op("CumSum", x, b.constant(y.attrs["axis"])),
    pieces=_pieces,
    adds=True,
    batch=batching.leading,
)


def cumsum(x: Any, axis: int | None = None, *, name: str | None = None) -> Tensor:
    """The running sums along `axis`, or of the flattened `x`. Integers sum as int64."""
    x = sources.as_tensor(x)
    if axis is None:
        x, axis = views.reshape(x, -1), 0
    with checking("cumsum", name, x):
        axis = shapes.one_axis(axis, x.ndim)
    x = x if x.dtype.kind == "f" else x.astype(INT64)
    return apply(CUMSUM, [x], x.dtype, name, axis=axis)
