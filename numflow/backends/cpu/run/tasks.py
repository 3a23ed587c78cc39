"""From jobs to kernel tables.

Whatever its kind, a call becomes a job: a space of independent results, and for each array an
address and a stride along each axis of that space. So one piece of code slices any job for a
thread, merges its axes, and loops over those beyond the two that a kernel takes.
"""

from __future__ import annotations

import array
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD
from numflow.backends.cpu.run.interpreter import NestKernel
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.plan import Call, View

_CACHED_POINTS = 4096
_FEW_ROWS = 4


class Context(Protocol):
    """What a job needs from the program that it is part of."""

    fault_address: int

    def address(self, view: View) -> int: ...
    def table(self, words: Iterable[int]) -> int: ...
    def check_numbers(self, call: Call[View]) -> list[int]: ...
    def scratch(self, share: int, size: int) -> int: ...


class Strided(NamedTuple):
    address: int
    strides: Sizes  # In bytes.


class Launch(NamedTuple):
    kernel: int
    table: int


@dataclass(frozen=True)
class Job:
    """Attributes:
    own_axes: How many axes at the end mean something to the kernel, and are never merged.
    prepare: Given the job cut to two axes and the share's number, the kernel and its own words.
    cycles: A guess at the time for each point of the space.
    turns: Whether the kernel takes the last two axes in the other order.
    common_bytes: How much it reads for any rows, however few.
    """

    shape: Sizes
    arrays: tuple[Strided, ...]
    own_axes: int
    prepare: Callable[[Job, int], tuple[loader.Kernel, Iterable[int]]]
    cycles: float
    turns: bool = False
    common_bytes: int = 0

    @property
    def cost(self) -> float:
        return math.prod(self.shape) * self.cycles

    def part(self, axis: int, share: int, shares: int, unit: int = 1) -> Job:
        """One of `shares` slices along `axis`, cut at multiples of `unit`."""
        size = self.shape[axis]
        start, stop = (min(-(-size // unit) * i // shares * unit, size) for i in (share, share + 1))
        arrays = tuple(Strided(at + start * strides[axis], strides) for at, strides in self.arrays)
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return replace(self, shape=shape, arrays=arrays)

    def merged(self) -> Job:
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

    def _reordered(self, *axes: int) -> Job:
        order = operator.itemgetter(*axes)
        arrays = tuple(Strided(address, order(strides)) for address, strides in self.arrays)
        return replace(self, shape=order(self.shape), arrays=arrays)

    def _tiled(self, axis: int, size: int) -> Job:
        """With `axis` as two, of which the second has `size` places."""
        arrays = tuple(Strided(at, (*s[:axis], s[axis] * size, *s[axis:])) for at, s in self.arrays)
        shape = *self.shape[:axis], self.shape[axis] // size, size, *self.shape[axis + 1 :]
        return replace(self, shape=shape, arrays=arrays)

    def _in_kernel_order(self) -> Job:
        """A map gets as its rows the longest axis of a block that stays in the cache."""
        *axes, rows, columns = range(len(self.shape))
        if self.turns:
            return self._reordered(*axes, columns, rows)
        if self.own_axes or not axes:
            return self
        for axis in reversed(axes):
            most = _CACHED_POINTS // math.prod(self.shape[axis + 1 :])
            fitting = range(1, min(most, self.shape[axis]) + 1)
            size = max((n for n in fitting if self.shape[axis] % n == 0), default=0)
            if size < self.shape[axis]:
                # Memory is then read out of order, which only the shortest loops make up for.
                if size > _FEW_ROWS >= self.shape[rows]:
                    others = (a for a in range(columns + 1) if a != axis + 1)
                    return self._tiled(axis, size)._reordered(*others, axis + 1, columns + 1)
                break
            rows = max(rows, axis, key=self.shape.__getitem__)
        return self._reordered(*(a for a in range(columns) if a != rows), rows, columns)

    def launch(self, context: Context, share: int) -> Launch | None:
        if 0 in self.shape:
            return None
        job = self.merged()._in_kernel_order()
        planes = tuple(Strided(address, strides[-2:]) for address, strides in job.arrays)
        kernel, words = job.prepare(replace(job, shape=job.shape[-2:], arrays=planes), share)
        head = (*job.shape[-2:], *words)
        table = context.table([*head, *plane_words(planes)])
        launch = Launch(loader.address(kernel), table)
        for axis in reversed(range(len(job.shape) - 2)):
            moves = [
                word
                for i, (_, strides) in enumerate(job.arrays)
                if strides[axis]
                for word in (table + (len(head) + 3 * i) * WORD, strides[axis])
            ]
            nest = context.table([*launch, job.shape[axis], len(moves) // 2, *moves])
            launch = Launch(loader.address(NestKernel()), nest)
        return launch


def plane_words(planes: Iterable[Strided]) -> list[int]:
    return [word for address, strides in planes for word in (address, *strides)]


def padded_table(words: Iterable[int]) -> array.array[int]:
    """Kernels write to some tables, so two must not share a cache line."""
    return array.array("q", [*words, *[0] * (CACHE_LINE // WORD)])
