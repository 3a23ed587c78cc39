"""The memory that the parts of a task read and write, which decides where threads must meet.

A footprint is a range of bytes for each array of the call. It may be too large but never too small:
an array about which less is known counts as used by every part.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from numflow._memory import Array
from numflow.backends.cpu.kernels import user_call
from numflow.backends.cpu.run.cuts import Cut
from numflow.backends.cpu.run.tasks import Task
from numflow.compiler.plan import Space, View
from numflow.graph.op import Kind

AddressOf = Callable[[View], int]  # As `TaskContext.address`.
Axis = tuple[int, Sequence[int]]  # An array's stride in bytes, and the bounds of the parts.
_STRIDED_KINDS = Kind.MAP, Kind.REDUCE, Kind.MATMUL, Kind.GATHER  # Their tasks list real arrays.
_FAULT = "fault"


class Use:
    """The bytes from `low` to before `high` of a buffer, which a grid of parts reads or writes."""

    def __init__(
        self, buffer: object, writes: bool, low: int, high: int, axes: Sequence[Axis]
    ) -> None:
        self.buffer, self.writes, self.low, self.high, self.axes = buffer, writes, low, high, axes

    @functools.cached_property
    def ranges(self) -> tuple[Array, Array]:
        """Each part's `low` and `high`: the whole range, less what its neighbours' indices add."""
        low, high = np.array(self.low), np.array(self.high)
        for stride, bounds in self.axes:
            before, after = np.array(bounds[:-1]), bounds[-1] - np.array(bounds[1:])
            before, after = (before, after) if stride >= 0 else (after, before)
            low = np.add.outer(low, before * abs(stride))
            high = np.add.outer(high, -after * abs(stride))
        return low.ravel(), high.ravel()

    def meets(self, other: Use) -> bool:
        """Whether the two must keep their order."""
        overlaps = self.low < other.high and other.low < self.high
        return overlaps and (self.writes or other.writes) and self.buffer == other.buffer

    def crosses(self, shares: Sequence[int], other: Use, others: Sequence[int]) -> bool:
        """Whether parts that different shares have overlap. `shares` has each part's."""
        (low, high), (their_low, their_high) = self.ranges, other.ranges
        overlaps = np.less.outer(low, their_high) & np.greater.outer(high, their_low)
        return bool((overlaps & np.not_equal.outer(shares, others)).any())


def of_cut(cut: Cut, address_of: AddressOf) -> list[Use]:
    """What the parts of `cut` use."""
    task, axes = cut.task, [axis for axis, count in enumerate(cut.counts) if count > 1]
    bounds = [cut.bounds(axis) for axis in axes]
    columns = [[strides[axis] for axis in axes] for _, strides in task.arrays]
    by_rows = _by_rows(task) if axes[:1] == [0] else ()
    uses = _of_token(_FAULT, True, bounds) if _can_fail(task) else []
    for i, (view, writes, strides) in enumerate(_views(task, columns, address_of)):
        if strides is None:
            strides = [0] * len(axes)
            if i < len(by_rows) and by_rows[i] and view.shape[:1] == task.shape[:1]:
                strides[0] = view.strides[0] * view.dtype.itemsize
        uses += _of_view(view, writes, [*zip(strides, bounds, strict=True)])
    return uses


def of_blocks(task: Task, terms: Sequence[int], parts: int, address_of: AddressOf) -> list[Use]:
    """What the task's blocks use, if each range between `terms` is cut into so many parts."""
    assert task.blocks is not None
    assert task.call is not None
    bounds = terms, range(parts + 1)
    uses = _of_token(task.blocks, True, bounds)
    views = _views(task, [[step] for step in task.blocks.steps], address_of)
    for _, (view, _, steps) in zip(task.call.inputs or task.call.operands, views, strict=False):
        uses += _of_view(view, False, [(steps[0] if steps else 0, terms), (0, bounds[1])])
    return uses


def of_total(cut: Cut, task: Task) -> list[Use]:
    """What the total of the task's blocks uses. `cut` is the total's."""
    bounds = [range(cut.size + 1)]
    uses = _of_token(task.blocks, True, bounds)
    uses += _of_token(_FAULT, True, bounds) if _can_fail(task) else []
    assert task.call is not None
    read = task.call.operands if task.call.inputs else ()
    for views, writes in (read, False), (task.call.outputs, True):
        uses += (use for view in views for use in _of_view(view, writes, [(0, bounds[0])]))
    return uses


def _can_fail(task: Task) -> bool:
    """Such calls keep their order, so that the error is about the first that fails."""
    assert task.call is not None
    return bool(task.call.checks) or user_call.is_in(task.call)


def _of_token(token: object, writes: bool, bounds: Iterable[Sequence[int]]) -> list[Use]:
    """The use, by every part, of memory that is not an array of the call."""
    return [Use(id(token), writes, 0, 1, [(0, each) for each in bounds])]


def _of_view(view: View, writes: bool, axes: Sequence[Axis]) -> list[Use]:
    if view.space not in (Space.ARENA, Space.STATE) or 0 in view.shape:
        return []
    ends = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
    low = view.offset + sum(end for end in ends if end < 0)
    high = view.offset + sum(end for end in ends if end > 0) + 1
    buffer, start = (Space.ARENA, view.place) if view.space is Space.ARENA else (view.place, 0)
    item = view.dtype.itemsize
    return [Use(buffer, writes, start + low * item, start + high * item, axes)]


def _by_rows(task: Task) -> tuple[bool, ...]:
    """For the call's first arrays, whether index r of the task's first axis uses only row r."""
    assert task.call is not None
    call, node = task.call, task.call.node
    local = tuple(node.op.rows(node))[: len(call.inputs)] if node.op.rows and call.inputs else ()
    if call.kind is Kind.COMPOSITE and any(local) and len(local) == len(call.inputs):
        return *local, *[True] * len(call.outputs)
    return local if call.kind is Kind.MATMUL and call.outputs[0].shape[:1] == task.shape[:1] else ()


def _views(
    task: Task, columns: Sequence[list[int]], address_of: AddressOf
) -> Iterator[tuple[View, bool, list[int] | None]]:
    """The call's arrays, whether each is written, and its entry of `columns` if that is known.

    `columns` has an entry for each array of the task. A view finds its own by its address.
    """
    assert task.call is not None
    call = task.call
    views = *call.inputs, *call.operands, *call.outputs
    is_strided = call.kind in _STRIDED_KINDS and any(columns)
    starts = [
        address_of(x) + x.offset * x.dtype.itemsize
        if is_strided and x.space is Space.ARENA
        else None
        for x in views
    ]
    for i, (view, start) in enumerate(zip(views, starts, strict=True)):
        own = [own for (at, _), own in zip(task.arrays, columns, strict=True) if at == start]
        is_known = own and own.count(own[0]) == len(own) == starts.count(start) and any(own[0])
        yield view, i >= len(views) - len(call.outputs), own[0] if is_known else None
