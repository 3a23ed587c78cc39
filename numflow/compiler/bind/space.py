"""The iteration space of a bound call: concrete sizes, and the strides of its kernel's arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple, cast

from numflow.compiler.bind.binding import Sizes
from numflow.compiler.passes.schedule import gather_strides
from numflow.compiler.plan import Call, View
from numflow.graph.op import Kind
from numflow.graph.shapes import Dynamic, is_unit


class IterationSpace(NamedTuple):
    """The arguments of one launch of a `Kernel`.

    Attributes:
        points: The kernel's shape, with 1 for the axes of the terms.
        reads, writes: The kernel's arrays, but for a matmul's product. Each has a stride for each
            axis of `points`, and a last one for the terms or for the axis that a gather indexes.
    """

    points: Sizes
    terms: int
    reads: tuple[View, ...]
    writes: tuple[View, ...]


def product(sizes: Iterable[int]) -> int:
    """The product of `sizes`, which is a run-time size if any factor is."""
    factors = list(sizes)
    total = math.prod(factors)
    return Dynamic(total) if any(isinstance(size, Dynamic) for size in factors) else total


def space_of(call: Call[View]) -> IterationSpace:
    """The iteration space of a call that has a kernel."""
    assert call.kernel is not None
    shape, axes = (*call.operands, *call.outputs)[0].shape, call.kernel.axes
    # Fusion has made sure that each array's terms are evenly spaced, even along several axes.
    last = max((axis for axis in axes if not is_unit(shape[axis])), default=None)

    def along(view: View) -> View:
        step = 0 if last is None or is_unit(view.shape[last]) else view.strides[last]
        return view._replace(strides=(*view.strides, step))

    points = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    reads, writes = tuple(map(along, call.operands)), tuple(map(along, call.outputs))
    if call.kind is Kind.GATHER:
        (x, indices), axis = call.inputs, call.node.attrs["axis"]
        own, theirs = cast(tuple[Sizes, Sizes], gather_strides(x.strides, indices.strides, axis))
        reads = x._replace(strides=(*own, x.strides[axis])), indices._replace(strides=(*theirs, 0))
        if not x.shape[axis]:  # Even the 0 that replaces a bad index is out of range.
            points = (0,) * max(len(points), 1)
    return IterationSpace(points, product(shape[axis] for axis in axes), reads, writes)
