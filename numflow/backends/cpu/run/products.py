"""The task for a matrix product: its kernel, its blocking and the table of its epilogue."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from numflow.backends.cpu.kernels.matmul import dense, settings, sparse, thin
from numflow.backends.cpu.kernels.matmul.settings import Factor, Problem
from numflow.backends.cpu.llvm import loader, processor
from numflow.backends.cpu.llvm.builder import WORD
from numflow.backends.cpu.run.split_sums import MOST_BYTES, BlockSums, Epilogue, copying
from numflow.backends.cpu.run.tasks import Blocks, Strided, Task, TaskContext, plane_words, strided
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.kernel import IDENTITY
from numflow.compiler.passes.output_layers import MIN_CLASSES
from numflow.compiler.plan import Call, Space, View
from numflow.graph import shapes
from numflow.graph.dtypes import INT64
from numflow.graph.shapes import Shape

_HALVED_DEPTH = 128  # From here on, a product like a weight's gradient has at least two blocks.


def product_task(
    call: Call[View], context: TaskContext, epilogue: loader.Kernel, epilogue_cycles: float
) -> Task:
    """The task for a product and its epilogue, which the product's kernel calls on each tile."""
    words = context.fault_address, *context.check_numbers(call)
    finish = Epilogue(epilogue, words, epilogue_cycles)
    views, node = (*call.inputs, *call.operands, *call.outputs), call.node
    summed = node.attrs.get("summed", 0)  # Only a tensordot has this attribute.
    return _Product(views, context, finish, call.formula == IDENTITY, node.shape, summed).whole()


def plain_product(context: TaskContext, a: View, b: View, out: View, addend: View | None) -> Task:
    """The task for `out = a @ b + addend`, on matrices. The last two must have dense rows."""
    views = (a, b, out) if addend is None else (a, b, addend, out)
    epilogue = copying(context, out.dtype, adds=addend is not None)
    task = _Product(views, context, epilogue, addend is None, (None, None)).whole()
    return replace(task, blocks=None)


class _Product:
    """Makes the tasks for one product: for the whole of it, or for some blocks of its depth."""

    def __init__(
        self,
        views: Sequence[View],
        context: TaskContext,
        epilogue: Epilogue,
        only_copies: bool,
        static_shape: Shape,
        summed: int = 0,
    ) -> None:
        """`views` are A, B, and the epilogue's other arrays."""
        self._context, self._epilogue, self._only_copies = context, epilogue, only_copies
        self._a, self._b, *self._views = views
        self._shape, self._depth = self._views[0].shape, self._b.shape[-2]
        self._dtype, self._item = self._a.dtype, self._a.dtype.itemsize
        self._summed, self._is_static = summed, None not in static_shape
        self._is_column = static_shape[-1] == 1  # The epilogue's vectors then run down the rows.
        self._factors = self._factor_arrays()
        self._results = tuple(strided(context, view, view.strides) for view in self._views)
        self._block = -(-max(self._depth, 1) // self._block_count())

    def _factor_arrays(self) -> tuple[Strided, ...]:
        """A and B. An indirect A is followed by the offsets of its rows, and of its k's."""
        context, a, b, rank = self._context, self._a, self._b, len(self._shape)

        def batched(view: View, *last: int) -> Strided:
            pairs = zip(view.shape[:-2], view.strides[:-2], strict=True)
            own = [0 if size == 1 else stride for size, stride in pairs]
            return strided(context, view, [*[0] * (rank - 2 - len(own)), *own, *last])

        right = batched(b, 0, 1 if self._is_column else b.strides[-1])
        if not self._summed:
            return batched(a, a.strides[-2], 0), right
        rows = _offsets(context, a, slice(-self._summed))
        depths = Strided(_offsets(context, a, slice(-self._summed, None)).address, (0,) * rank)
        return strided(context, a, [0] * rank), rows, depths, right

    def _block_count(self) -> int:
        """The number of blocks of depth, which is part of the order of the sums.

        It follows from K alone if the result has a run-time size. So a row of such a result never
        depends on how many other rows there are.
        """
        count = -(-max(self._depth, 1) // settings.DEPTH_BLOCK)
        # Wide logits must have the same bits when an output layer computes them in blocks of rows.
        can_halve = self._is_static and self._shape[-1] < MIN_CLASSES and self._is_small(2)
        return 2 if count == 1 and can_halve and self._depth >= _HALVED_DEPTH else count

    def _is_small(self, blocks: int) -> bool:
        """Whether the sums of so many blocks are far less to read than the factors."""
        rows, columns = math.prod(self._shape[:-1]), self._shape[-1]
        lines = columns if self._summed else rows + columns  # Windows overlap, so A is small.
        return 2 * blocks * rows * columns <= self._depth * lines

    def whole(self) -> Task:
        arrays, only_copies = (*self._factors, *self._results), self._only_copies
        has_one_b = len(self._shape) == 2 or bool(self._summed)
        keeps_b = has_one_b and any(view is self._b for view in self._context.steady)
        task = self._task(self._shape, arrays, self._depth, self._epilogue, only_copies, keeps_b)
        count = -(-self._depth // self._block)
        fits = count * math.prod(self._shape) * self._item <= MOST_BYTES and self._is_small(count)
        if count < 2 or self._dtype.kind != "f" or not has_one_b or not fits:
            return task
        sums = BlockSums(self._context, count, self._shape, self._dtype)
        total = sums.total(self._epilogue, self._results, in_pairs=False)
        a_steps = (0, 0, 0) if self._summed else (self._a.strides[-1] * self._item,)
        steps = *a_steps, self._b.strides[-2] * self._item, *[0] * len(self._results)
        parts = functools.partial(self._blocks, sums)
        return replace(task, blocks=Blocks(self._depth, self._block, steps, parts, total))

    def _blocks(self, sums: BlockSums, first: int, stop: int) -> list[Task]:
        """The tasks that store the sums of some blocks, of which the very last may be short."""
        a_steps = (0, 0, WORD) if self._summed else (self._a.strides[-1] * self._item,)
        steps = [step * self._block for step in (*a_steps, self._b.strides[-2] * self._item)]
        copy = copying(self._context, self._dtype)
        full, tasks = min(self._depth // self._block, stop), []
        for start, end, depth in (
            (first, full, self._block),
            (full, stop, self._depth % self._block),
        ):
            if start < end:
                arrays = [
                    Strided(address + start * step, (step, *strides))
                    for (address, strides), step in zip(self._factors, steps, strict=True)
                ]
                arrays.append(sums.starting_at(start))
                tasks.append(self._task((end - start, *self._shape), arrays, depth, copy, True))
        return tasks

    def _task(
        self,
        shape: Sizes,
        arrays: Sequence[Strided],
        depth: int,
        epilogue: Epilogue,
        only_copies: bool,
        keeps_b: bool = False,
    ) -> Task:
        """A task over `depth` terms, whose `arrays` are the factors and then the epilogue's."""

        def prepare(task: Task, share: int) -> tuple[loader.Kernel, Iterable[int]]:
            planes = task.arrays[len(self._factors) :]
            if self._is_column:
                planes = tuple(Strided(address, (strides[0],) * 2) for address, strides in planes)
            problem = Problem(
                *self._factors_of(task, arrays),
                depth,
                self._block,
                self._dtype,
                processor.vector_bytes(),
                is_indirect=bool(self._summed),
                uneven=self._uneven(planes, task.shape[1]),
                only_copies=only_copies and planes[0].strides[1] == self._item,
                keeps_b=keeps_b,
                stacked=1 if self._summed else math.prod(shape[:-2]),
            )
            return _prepared(problem, self._context, share, epilogue, planes)

        # A tensordot has one B for all, so its rows can merge.
        own_axes = 1 if self._summed and not self._is_column else 2
        cycles = depth * self._item / 56 + epilogue.cycles
        has_own_b = len(shape) > 2 and arrays[len(self._factors) - 1].strides[0] != 0
        common_bytes = 0 if has_own_b else depth * shape[-1] * self._item
        return Task(shape, tuple(arrays), own_axes, prepare, cycles, common_bytes)

    def _factors_of(self, task: Task, stacks: Sequence[Strided]) -> tuple[Factor, Factor]:
        """The factors of `task`, which is one product of those whose arrays are `stacks`."""
        (rows, columns), a, b, item = task.shape, self._a, self._b, self._item
        a_strides = (0, 0) if self._summed else (task.arrays[0].strides[0], a.strides[-1] * item)
        b_strides = task.arrays[len(self._factors) - 1].strides[1], b.strides[-2] * item
        # `_memory.allocate` leaves a margin after all but constants.
        a_has_margin, b_has_margin = (view.space is not Space.CONSTANT for view in (a, b))
        a_next, b_next = (0 if self._summed else (0, *x.strides)[-3] for x in stacks[:2])
        left = Factor(rows, *a_strides, a_has_margin, a_next)
        return left, Factor(columns, *b_strides, b_has_margin, b_next)

    def _uneven(self, planes: Sequence[Strided], columns: int) -> Mapping[int, bool]:
        """See `Problem.uneven`."""
        return {
            i: (down, across) == (0, self._item)
            and self._views[i].dtype == self._dtype
            and self._views[i].space is not Space.INDEX
            for i, (_, (down, across)) in enumerate(planes)
            if down != across * columns
        }


def _prepared(
    problem: Problem,
    context: TaskContext,
    share: int,
    epilogue: Epilogue,
    planes: Sequence[Strided],
) -> tuple[loader.Kernel, Iterable[int]]:
    """The kernel for `problem`, and its settings. `planes` are the epilogue's other matrices."""
    words, size = settings.choose_settings(problem)
    kernel: loader.Kernel = dense.MatmulKernel(problem.dtype.name, problem.is_indirect)
    if words.kept_bytes:
        pointer, offset, flag = context.keep(share, words.kept_bytes)
        words = words._replace(kept=pointer, kept_offset=offset, is_kept=flag)
    elif found := thin.with_streaming(words, problem):
        kernel, (words, size) = thin.ThinKernel(problem.dtype.name), found
    elif found := sparse.with_skipping(words, problem):
        words = found[0]._replace(dense_kernel=loader.address(kernel))
        kernel, size = sparse.SkippingKernel(problem.dtype.name), max(size, found[1])
    head = 0, 0, *epilogue.words
    table = context.table([*head, 0, 0, problem.dtype.itemsize, *plane_words(planes)])
    return kernel, words._replace(
        scratch=context.scratch(share, size),
        epilogue=loader.address(epilogue.kernel),
        epilogue_table=table,
        epilogue_matrices=table + len(head) * WORD,
        matrix_count=len(planes),
    )


def _offsets(context: TaskContext, view: View, axes: slice) -> Strided:
    """A new table, with the offset in bytes of each place along some axes of `view`."""
    shape, table = view.shape[axes], np.zeros(1, INT64)
    for size, stride in zip(shape, view.strides[axes], strict=True):
        table = (table[:, None] + np.arange(size) * stride * view.dtype.itemsize).ravel()
    strides = cast(Sizes, shapes.row_major(shape))
    held = View(Space.CONSTANT, table, INT64, 0, shape, strides, strides)
    return strided(context, held, (*strides, 0))
