"""From tasks to kernel tables.

Every kind of call becomes a task: an iteration space of independent results, and for each array an
address and a stride along each axis of that space. So one piece of code slices any task for a
thread, merges its axes, and loops over the axes beyond the two that a kernel takes.
"""

from __future__ import annotations

import array
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD
from numflow.backends.cpu.run.interpreter import NestKernel
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.plan import Call, Space, View

_CACHED_POINTS = 4096
_FEW_ROWS = 4


class Kept(NamedTuple):
    """Memory of one share that lasts through the steps of a scan.

    Attributes:
        pointer, offset: The memory starts `offset` bytes after where the word at `pointer` points.
        flag: The address of a word that is 0 at the scan's start, and then the kernel's to set.
    """

    pointer: int
    offset: int
    flag: int


class TaskContext(Protocol):
    """What a task needs from the section that it is part of.

    All the numbers that it gives are `sections.Address`es, which are completed for each session.
    """

    threads: int
    fault_address: int  # Where a kernel records the first check that fails.
    steady: Sequence[View]  # In a scan, the factors that no step changes and that may be kept.

    def address(self, view: View) -> int:
        """The address of the memory that `view` is a view of, without the view's offset."""

    def table(self, words: Iterable[int]) -> int:
        """Stores a table, and returns its address."""

    def check_numbers(self, call: Call[View]) -> list[int]:
        """Gives each of the call's checks a number, which its kernel reports on failure."""

    def scratch(self, share: int, size: int) -> int:
        """The address of a word that points to at least `size` bytes for this share's own use."""

    def keep(self, share: int, size: int) -> Kept:
        """Reserves `size` bytes in which a kernel may keep its copy of a `steady` factor."""

    def common(self, size: int) -> int:
        """The address of `size` new bytes for all shares, which exist only if a table has it."""


class Strided(NamedTuple):
    """An array as a task sees it: a stride, in bytes, for each axis of the iteration space."""

    address: int
    strides: Sizes


def strided(context: TaskContext, view: View, strides: Iterable[int]) -> Strided:
    """The array of `view`, with `strides` (in elements) along the axes of a task."""
    size = 1 if view.space is Space.INDEX else view.dtype.itemsize
    return Strided(context.address(view) + view.offset * size, tuple(s * size for s in strides))


class Invocation(NamedTuple):
    """The addresses of a kernel and of the table to call it with."""

    kernel: int
    table: int


class Blocks(NamedTuple):
    """Another way to do a task of sums: each block of terms apart, and then their total.

    Attributes:
        terms, size: The number of terms, and how many each block but the last has.
        steps: For each of the task's arrays, the bytes from term to term, or 0 if they vary.
        parts: Takes the start and the stop of a range of blocks, and returns their tasks.
        total: The task that then finishes the work.
    """

    terms: int
    size: int
    steps: Sequence[int]
    parts: Callable[[int, int], list[Task]]
    total: Task

    @property
    def length(self) -> int:
        return -(-self.terms // self.size)


@dataclass(frozen=True)
class Task:
    """The work of one call, or a part of it, as an iteration space over strided arrays.

    Attributes:
        own_axes: How many axes at the end mean something to the kernel, and are never merged.
        prepare: Takes the task cut to two axes and the share's number. Returns the kernel, and the
            words of its table that come between the sizes and the arrays.
        cycles: An estimate of the processor cycles for each point of the space.
        common_bytes: The bytes that every slice of rows reads, such as a product's right factor.
        call: The call that this is the work of.
        moves: By a transient's number, how many bytes past its own memory the task has it. Only
            tables that `launch` writes may hold its address.
    """

    shape: Sizes
    arrays: tuple[Strided, ...]
    own_axes: int
    prepare: Callable[[Task, int], tuple[loader.Kernel, Iterable[int]]]
    cycles: float
    common_bytes: int = 0
    blocks: Blocks | None = None
    call: Call[View] | None = None
    moves: Mapping[int, int] | None = None

    @property
    def cost(self) -> float:
        return math.prod(self.shape) * self.cycles

    def part(self, axis: int, share: int, shares: int, unit: int = 1) -> Task:
        """One of `shares` slices along `axis`, cut at multiples of `unit`."""
        size = self.shape[axis]
        start, stop = (min(-(-size // unit) * i // shares * unit, size) for i in (share, share + 1))
        arrays = tuple(Strided(at + start * strides[axis], strides) for at, strides in self.arrays)
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(self, shape=shape, arrays=arrays)

    def merged(self) -> Task:
        """The same work over as few axes as possible, but at least two."""
        columns = [list(strides) for _, strides in self.arrays]
        shape = list(self.shape)
        free = len(shape) - self.own_axes
        for axis in reversed(range(free)):
            is_last = axis == len(shape) - 1
            joins = axis + 1 < free and all(
                s[axis] == s[axis + 1] * shape[axis + 1] for s in columns
            )
            if not is_last and (joins or shape[axis] == 1):
                shape[axis + 1] *= shape[axis]
                for sizes in (shape, *columns):
                    del sizes[axis]
                free -= 1
        pad = max(2 - len(shape), 0)
        pairs = zip(self.arrays, columns, strict=True)
        arrays = tuple(Strided(old.address, (*[0] * pad, *new)) for old, new in pairs)
        return replace(self, shape=(*[1] * pad, *shape), arrays=arrays)

    def _reordered(self, *axes: int) -> Task:
        order = operator.itemgetter(*axes)
        arrays = tuple(Strided(address, order(strides)) for address, strides in self.arrays)
        return replace(self, shape=order(self.shape), arrays=arrays)

    def _tiled(self, axis: int, size: int) -> Task:
        """The same work with `axis` split in two, of which the inner one has `size` elements."""
        arrays = tuple(Strided(at, (*s[:axis], s[axis] * size, *s[axis:])) for at, s in self.arrays)
        shape = *self.shape[:axis], self.shape[axis] // size, size, *self.shape[axis + 1 :]
        return replace(self, shape=shape, arrays=arrays)

    def _in_kernel_order(self) -> Task:
        """Moves the axes that the kernel loops over to the end.

        For a map, the kernel's rows are the longest axis of a block that stays in the cache.
        """
        *axes, rows, columns = range(len(self.shape))
        if self.own_axes or not axes:
            return self
        for axis in reversed(axes):
            most = _CACHED_POINTS // math.prod(self.shape[axis + 1 :])
            fitting = range(1, min(most, self.shape[axis]) + 1)
            size = max((n for n in fitting if self.shape[axis] % n == 0), default=0)
            if size < self.shape[axis]:
                # Memory is then read out of order, which pays only if the rows were very few.
                if size > _FEW_ROWS >= self.shape[rows]:
                    others = (a for a in range(columns + 1) if a != axis + 1)
                    return self._tiled(axis, size)._reordered(*others, axis + 1, columns + 1)
                break
            rows = max(rows, axis, key=self.shape.__getitem__)
        return self._reordered(*(a for a in range(columns) if a != rows), rows, columns)

    def launch(self, context: TaskContext, share: int) -> Invocation | None:
        """Builds the task's tables, with a `NestKernel` for each outer axis. `None` if empty."""
        if 0 in self.shape:
            return None
        task = self.merged()._in_kernel_order()
        planes = tuple(Strided(address, strides[-2:]) for address, strides in task.arrays)
        kernel, words = task.prepare(replace(task, shape=task.shape[-2:], arrays=planes), share)
        head = (*task.shape[-2:], *words)
        table = context.table([*head, *plane_words(planes)])
        launch = Invocation(loader.address(kernel), table)
        for axis in reversed(range(len(task.shape) - 2)):
            moves = [
                word
                for i, (_, strides) in enumerate(task.arrays)
                if strides[axis]
                for word in (table + (len(head) + 3 * i) * WORD, strides[axis])
            ]
            nest = context.table([*launch, task.shape[axis], len(moves) // 2, *moves])
            launch = Invocation(loader.address(NestKernel()), nest)
        return launch


class WholeTableTask(Task):
    """A task whose kernel loops over all axes. Its table holds only what `prepare` returns."""

    def launch(self, context: TaskContext, share: int) -> Invocation | None:
        if 0 in self.shape:
            return None
        kernel, words = self.prepare(self.merged(), share)
        return Invocation(loader.address(kernel), context.table(words))


def ranged_task(
    shape: Sizes,
    prepare: Callable[[list[range], int], tuple[loader.Kernel, Iterable[int]]],
    cycles: float,
    row_bytes: int = 0,
    common_bytes: int = 0,
) -> Task:
    """The task for a grid of independent pieces of work, which may be cut along any axis.

    Args:
        prepare: Takes a share's range along each axis, and the share's number. Returns the kernel
            and its whole table.
        cycles: An estimate for each piece.
        row_bytes: The bytes that are read and written for each index of the first axis.
        common_bytes: As for a `Task`.
    """
    rank = len(shape) + 1  # A task's last axis is cut only at whole vectors, so it is a spare one.

    def with_ranges(task: Task, share: int) -> tuple[loader.Kernel, Iterable[int]]:
        pairs = zip(task.arrays[1:], task.shape, strict=False)
        return prepare([range(start, start + size) for (start, _), size in pairs], share)

    # The address of each of these counts the indices before the share's, along one axis.
    starts = (Strided(0, tuple(int(i == axis) for i in range(rank))) for axis in range(rank - 1))
    rows = Strided(0, (row_bytes, *[0] * len(shape)))
    return WholeTableTask((*shape, 1), (rows, *starts), rank, with_ranges, cycles, common_bytes)


def plane_words(planes: Iterable[Strided]) -> list[int]:
    """The words of two-dimensional arrays, which a kernel reads as `Matrix` records."""
    return [word for address, strides in planes for word in (address, *strides)]


def padded_table(words: Iterable[int]) -> array.array[int]:
    """Makes a table, padded so that two never share a cache line: kernels write to some of them."""
    return array.array("q", [*words, *[0] * (CACHE_LINE // WORD)])
