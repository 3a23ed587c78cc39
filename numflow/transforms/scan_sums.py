"""Sums over the steps of a backward scan: the gradients of the tensors that all steps use.

A weight's gradient is a small product at each step. It is faster to stack the factors, and take one
large product after the loop. The steps then also need no sum over the rows of the batch, so threads
can take rows through the loop without meeting.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from numflow.graph.core import Tensor
from numflow.graph.dtypes import FLOAT64
from numflow.graph.shapes import Shape
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.linalg import matmul
from numflow.ops.math import reductions, scalars
from numflow.ops.shape import filling, indexing, views

_SHORT_SCAN = 2048  # Up to this many steps, gradients can be summed one by one in float32.
_LARGEST_STACK = 2**24  # The most elements that are stacked only to move a product,
_ASSUMED_SIZE = 32  # if sizes that are known only at run time are this.

_Later = Callable[[Tensor], Tensor]  # Builds a result from the closed loop.


class StepSums:
    """Adds to `loop` what is needed to sum each of `terms` over its steps.

    Args:
        terms: Each step's gradient for some tensors outside the loop.
        outputs: The tensors that the loop stacks anyway.
        room: A product is taken after the loop only if each factor that it stacks is no larger,
            at each step, than one of these shapes.

    Attributes:
        outputs: All tensors that the loop must stack.
    """

    def __init__(
        self,
        loop: scan_nodes.Builder,
        terms: dict[Tensor, Tensor],
        outputs: Sequence[Tensor],
        room: Sequence[Shape],
    ) -> None:
        self._loop, self._room, self.outputs = loop, room, dict.fromkeys(outputs)
        is_scan = loop.count is loop.step  # A `while`, or a branch, may not make all its steps.
        summands = {x: [*_summands(term)] if is_scan else [term] for x, term in terms.items()}
        cores = {y: _without_reshapes(y) for ys in summands.values() for y in ys if is_scan}
        # Products first, since a sum can use the factors that they stack.
        later = {y: found for y, core in cores.items() if (found := self._product(core))}
        later |= {y: found for y, core in cores.items() if (found := self._sum(core))}
        self._parts: dict[Tensor, list[_Later]] = {}
        for x, ys in summands.items():
            self._parts[x] = [later[y] for y in ys if y in later]
            if rest := [y for y in ys if y not in later]:
                self._parts[x].append(self._carried(functools.reduce(operator.add, rest), x))

    def totals(self, closed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor and its gradient, given the loop's node."""
        for x, parts in self._parts.items():
            for part in parts:
                total = part(closed).astype(x.dtype)
                is_shaped = total.shape == x.shape
                yield x, total if is_shaped else views.reshape(total, sources.shape(x))

    def _carried(self, term: Tensor, like: Tensor) -> _Later:
        length = self._loop.steps.shape[0]
        is_long = length is None or length > _SHORT_SCAN
        total = self._loop.carry(filling.zeros_like(like, FLOAT64 if is_long else term.dtype))
        self._loop.nexts[total] = total + term
        return lambda closed: scan_nodes.final(closed, total)

    def _whole(self, row: Tensor) -> Tensor | None:
        """The tensor outside the loop of which `row` is the current step's row, if there is one."""
        step = self._loop.step
        is_row = row.op is indexing.GATHER and row.inputs[1] is step and not row.attrs["axis"]
        return row.inputs[0] if is_row and not step.scans <= row.inputs[0].scans else None

    def _stacked(self, row: Tensor) -> _Later:
        if (whole := self._whole(row)) is not None:
            return lambda closed: whole
        self.outputs[row] = None
        return lambda closed: scan_nodes.stacked(closed, row)

    def _can_stack(self, row: Tensor) -> bool:
        if row in self.outputs or self._whole(row) is not None:
            return True
        shape = _without_reshapes(row).shape  # A reshape may hide a static size in a `None`.
        is_small = any(
            shape.count(None) <= room.count(None) and _size(shape) <= _size(room)
            for room in self._room
        )
        return is_small and _size((*self._loop.steps.shape, *shape)) <= _LARGEST_STACK

    def _product(self, y: Tensor) -> _Later | None:
        if y.op is not matmul.MATMUL or y.ndim != 2 or not all(y.shape) or not self._room:
            return None
        factors = _transposed(y.inputs[0]), y.inputs[1]
        if not all(map(self._can_stack, factors)):
            return None
        a, b = map(self._stacked, factors)
        return lambda closed: matmul.tall(a(closed)).T @ matmul.tall(b(closed))

    def _sum(self, y: Tensor) -> _Later | None:
        if y.op is not reductions.SUM or 0 not in y.attrs["axes"]:
            return None
        [x], axes = y.inputs, y.attrs["axes"]
        if x in self.outputs:
            stacked, moved = self._stacked(x), (0, *(axis + 1 for axis in axes))
            return lambda closed: reductions.sum(stacked(closed), moved, keepdims=True)
        others = [axis for axis in axes if axis]
        by_row = reductions.sum(x, others, keepdims=True) if others else x
        total = self._carried(by_row, by_row)
        return lambda closed: reductions.sum(total(closed), 0, keepdims=True)


def _size(shape: Shape) -> int:
    return math.prod(_ASSUMED_SIZE if size is None else size for size in shape)


def _summands(term: Tensor) -> Iterator[Tensor]:
    """The tensors of the shape of `term` that it is the sum of."""
    pending = [term]
    while pending:
        x = pending.pop()
        if x.op is scalars.ADD and all(y.shape == x.shape for y in x.inputs):
            pending += reversed(x.inputs)
        else:
            yield x


def _without_reshapes(x: Tensor) -> Tensor:
    while x.op is views.RESHAPE:
        x = x.inputs[0]
    return x


def _transposed(matrix: Tensor) -> Tensor:
    is_turned = matrix.op is views.TRANSPOSE and matrix.attrs["axes"] == (1, 0)
    return matrix.inputs[0] if is_turned else matrix.T
