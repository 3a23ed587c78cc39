"""Sums over the rows of a batch, split so that each thread adds the rows that it computed.

A weight's gradient is small, and reads every row of two large arrays. Fetching those from another
core's cache takes longer than the arithmetic. So each thread sums some blocks of rows, and only the
blocks' sums pass between cores. One thread alone adds the same blocks in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from numflow._memory import round_up
from numflow.backends.cpu.kernels.block_sums import BlockSumKernel
from numflow.backends.cpu.kernels.generated import GeneratedKernel
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import CACHE_LINE
from numflow.backends.cpu.run.tasks import Blocks, Strided, Task, TaskContext
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.kernel import Access, Action, Loop, Step, Walk, steps_of
from numflow.graph import shapes
from numflow.graph.dtypes import DType
from numflow.ops.math import scalars

MOST_BYTES = 256 * 1024  # Of all blocks' sums for one task.
_SUM_CYCLES = 0.2  # For each element of each block.


class Epilogue(NamedTuple):
    """A map that takes finished sums to their place.

    Attributes:
        words: Those of its table that come between the sizes and the matrices.
        cycles: For each element.
    """

    kernel: loader.Kernel
    words: Sequence[int]
    cycles: float


def copying(context: TaskContext, dtype: DType, adds: bool = False) -> Epilogue:
    """The epilogue that copies the sums to a matrix with dense rows, and may first add another."""
    name = dtype.name
    body = [Step(Action.LOAD, i, name, number=i) for i in range(1 + adds)]
    if adds:
        add = scalars.routine(scalars.ADD, dtype, dtype)
        body.append(Step(Action.APPLY, 2, name, (0, 1), function=scalars.ADD.name, routine=add))
    body.append(Step(Action.STORE, body[-1].value, name, (body[-1].value,), 1 + adds))
    kernel = GeneratedKernel((Access(name, Walk.DENSE),) * (2 + adds), tuple(body))
    return Epilogue(kernel, [context.fault_address], 0)


class BlockSums:
    """Room for the sums of `count` blocks of terms. Each block has a dense array of `shape`.

    Every task has its own room, so that a cache line is always written by the same thread.
    """

    def __init__(self, context: TaskContext, count: int, shape: Sizes, dtype: DType) -> None:
        self._count, self._shape, self._dtype = count, shape, dtype
        # Processors fetch cache lines in pairs, hence the gap.
        self._stride = round_up(math.prod(shape) * dtype.itemsize) + CACHE_LINE
        self._address = context.common(count * self._stride)

    def starting_at(self, block: int) -> Strided:
        """The sums from `block` on, with a first axis for the blocks."""
        strides = (x * self._dtype.itemsize for x in cast(Sizes, shapes.row_major(self._shape)))
        return Strided(self._address + block * self._stride, (self._stride, *strides))

    def total(self, epilogue: Epilogue, arrays: Sequence[Strided], in_pairs: bool) -> Task:
        """The task that adds the blocks, and gives the sums and `arrays` to the epilogue."""

        def prepare(task: Task, share: int) -> tuple[loader.Kernel, Iterable[int]]:
            head = *task.shape, *epilogue.words
            own = self._count, self._stride, loader.address(epilogue.kernel)
            return BlockSumKernel(self._dtype.name, in_pairs), (*own, len(head), *head)

        # A map's vectors run along its last axis that is not known to be 1 when it is compiled.
        axes = (axis for axis, size in enumerate(self._shape) if not shapes.is_unit(size))
        rank = max(axes, default=-1) + 1
        first = Strided(self._address, self.starting_at(0).strides[1:])
        cut = tuple(Strided(address, strides[:rank]) for address, strides in (first, *arrays))
        cycles = epilogue.cycles + self._count * _SUM_CYCLES
        return Task(self._shape[:rank], cut, 0, prepare, cycles)


def with_blocks(
    task: Task, context: TaskContext, code: GeneratedKernel, terms: int, steps: Sequence[int]
) -> Task:
    """`task`, with about one block for each thread if all it does is to sum columns.

    Its order is pairwise, so blocks of any power of two of its runs give the same bits. `steps` are
    its arrays' strides from term to term.
    """
    if not code.vectors or not _is_plain_sum(code) or context.threads == 1:
        return task
    size, dtype = cast(Loop, code.body[-2]).run, np.dtype(code.arrays[-1].dtype)
    most = MOST_BYTES // max(math.prod(task.shape) * dtype.itemsize, 1)
    is_even = (terms // context.threads).bit_count() == 1 and terms % context.threads == 0
    while terms > size * max(min(context.threads * (1 if is_even else 8), most), 1):
        size *= 2
    if terms <= size or dtype.kind != "f":
        return task
    sums = BlockSums(context, -(-terms // size), task.shape, dtype)
    steps = [step * access.has_terms for step, access in zip(steps, code.arrays, strict=True)]
    *reads, result = task.arrays

    def part(block: int) -> Task:
        count = min(terms - block * size, size)
        words = context.fault_address, *code.stepped_words(count, steps)
        arrays = [
            Strided(address + block * size * step, strides)
            for (address, strides), step in zip(reads, steps, strict=False)
        ]
        address, (_, *strides) = sums.starting_at(block)
        arrays.append(Strided(address, tuple(strides)))
        cycles = task.cycles * count / terms
        return Task(task.shape, tuple(arrays), 0, lambda *_: (code, words), cycles)

    total = sums.total(copying(context, dtype), [result], in_pairs=True)
    blocks = Blocks(terms, size, steps, lambda *span: list(map(part, range(*span))), total)
    return replace(task, blocks=blocks)


def _is_plain_sum(code: GeneratedKernel) -> bool:
    """Whether all that the kernel does is to store one sum, as it comes, in dense rows."""
    *steps, store = steps_of(code.body)
    others = [step for step in steps if step.action not in (Action.LOAD, Action.APPLY)]
    is_sum = [(step.function, step.value) for step in others] == [("sum", store.value)]
    return is_sum and isinstance(code.body[-2], Loop) and code.arrays[-1].walk is Walk.DENSE
