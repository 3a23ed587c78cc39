"""Cutting one task into parts for threads, along one axis of its space or along several."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from numflow.backends.cpu.kernels.matmul import tiles
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.run.tasks import Task
from numflow.compiler.bind.binding import Sizes

_PACKING = 16  # Fetching and packing a product's factor takes as long as so many rows or columns.
_INNER_CUT = 0.02  # A cut across an inner axis shortens loops, or repeats work, by about so much.
_AMPLE = 8  # With so many indices for each part, uneven parts matter little.


class Cut(NamedTuple):
    """A task, cut into a grid of parts.

    Attributes:
        counts: The number of parts along each axis.
        unit: The last axis is cut at multiples of this.
        cycles: An estimate for the longest part.
    """

    task: Task
    counts: Sizes
    unit: int
    cycles: float

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    def bounds(self, axis: int) -> list[int]:
        """Where the parts along `axis` start, and where the last one stops."""
        size, count, unit = self.task.shape[axis], self.counts[axis], self._unit(axis)
        return [min(-(-size // unit) * i // count * unit, size) for i in range(count + 1)]

    def parts(self) -> list[Task]:
        """The parts, in row-major order."""
        parts = [self.task]
        for axis, count in enumerate(self.counts):
            if count > 1:
                pairs = itertools.product(parts, range(count))
                parts = [part.part(axis, i, count, self._unit(axis)) for part, i in pairs]
        return parts

    def _unit(self, axis: int) -> int:
        return self.unit if axis == len(self.counts) - 1 else 1


def column_unit() -> int:
    """A task's last axis is cut at multiples of this, which is a product's panel."""
    return tiles.PANEL_VECTORS * processor.vector_bytes() // 4


def is_product(task: Task) -> bool:
    """Whether the task is one product A @ B. Each part packs its rows of A and columns of B."""
    return task.own_axes == 2 and len(task.shape) == 2 and task.common_bytes > 0


def is_wide_product(task: Task) -> bool:
    """Whether the task is a product whose B is larger than its A, so better cut by columns."""
    return is_product(task) and task.shape[1] >= task.shape[0]


def along(task: Task, axis: int, count: int) -> Cut:
    """The task in `count` parts along `axis`, cut at any index."""
    counts = tuple(count if i == axis else 1 for i in range(len(task.shape)))
    return Cut(task, counts, 1, task.cost * _longest(task.shape, 1, counts, is_product(task)))


def whole(task: Task) -> Cut:
    return Cut(task, (1,) * len(task.shape), 1, task.cost)


def best(task: Task, most: int) -> Cut:
    """The task in up to `most` parts, so that the longest is short.

    The outermost axis is preferred. A thread then has the same rows as in neighbouring tasks, finds
    them in its cache, and need not wait for other threads.
    """
    if most == 1 or not task.shape:
        return whole(task)
    merged = task.merged()
    for form in () if is_product(merged) else (task, merged):
        axis, size = next(((i, n) for i, n in enumerate(form.shape[:-1]) if n > 1), (0, 1))
        if size % most == 0 or size >= _AMPLE * most:
            return along(form, axis, most)
    unit = column_unit()
    fraction, counts = _best_grid(tuple(map(int, merged.shape)), unit, most, is_product(merged))
    return Cut(merged, counts, unit, task.cost * fraction)


def _pieces(shape: Sizes, unit: int) -> Sizes:
    return *shape[:-1], -(-shape[-1] // unit)


def _longest(shape: Sizes, unit: int, counts: Sizes, packs: bool) -> float:
    """The time of the longest part, as a fraction of the whole task's."""
    part = [-(-pieces // count) for pieces, count in zip(_pieces(shape, unit), counts, strict=True)]
    part[-1] = min(part[-1] * unit, shape[-1])
    fraction = math.prod(part) / math.prod(shape)
    if packs:
        ours, alone = (1 + _PACKING / rows + _PACKING / columns for rows, columns in (part, shape))
        return fraction * ours / alone
    inner = [count for count, size in zip(counts, shape, strict=True) if size > 1][1:]
    return fraction * (1 + _INNER_CUT * (sum(inner) - len(inner)))


def _grids(pieces: Sizes, most: int) -> Iterator[Sizes]:
    """The grids of up to `most` parts, without those that a coarser one equals in time."""
    if not pieces:
        yield ()
        return
    first, rest = pieces[0], pieces[1:]
    counts = {-(-first // -(-first // count)) for count in range(1, min(first, most) + 1)}
    for count in sorted(counts):
        yield from ((count, *others) for others in _grids(rest, most // count))


@functools.lru_cache(1024)
def _best_grid(shape: Sizes, unit: int, most: int, packs: bool) -> tuple[float, Sizes]:
    pieces = _pieces(shape, unit)
    times = {grid: _longest(shape, unit, grid, packs) for grid in _grids(pieces, most)}
    grid = min(times, key=times.__getitem__)
    if packs and shape[0] > shape[1] and shape[0] >= most:  # Rows may save a meeting.
        by_rows = _longest(shape, unit, (most, 1), packs)
        if by_rows <= 1.05 * times[grid]:
            return by_rows, (most, 1)
    return times[grid], grid
