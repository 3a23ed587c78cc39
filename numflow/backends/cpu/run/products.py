"""The task for a matrix product: its kernel, its blocking and the table of its epilogue."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

import numpy as np

from numflow.backends.cpu.kernels.matmul import dense, sparse
from numflow.backends.cpu.kernels.matmul.settings import Factor, Problem, choose_settings
from numflow.backends.cpu.llvm import loader, processor
from numflow.backends.cpu.llvm.builder import WORD
from numflow.backends.cpu.run.tasks import Strided, Task, TaskContext, plane_words, strided
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.plan import IDENTITY, Call, Space, View
from numflow.graph import shapes
from numflow.graph.dtypes import INT64


def _offsets(context: TaskContext, view: View, axes: slice) -> Strided:
    """A new table, with the offset in bytes of each place along some axes of `view`."""
    shape, table = view.shape[axes], np.zeros(1, INT64)
    for size, stride in zip(shape, view.strides[axes], strict=True):
        table = (table[:, None] + np.arange(size) * stride * view.dtype.itemsize).ravel()
    strides = cast(Sizes, shapes.row_major(shape))
    held = View(Space.CONSTANT, table, INT64, 0, shape, strides, strides)
    return strided(context, held, (*strides, 0))


def product_task(
    call: Call[View], context: TaskContext, epilogue: loader.Kernel, epilogue_cycles: float
) -> Task:
    """The task for a product and its epilogue, which the product's kernel calls on each tile."""
    (a, b), views = call.inputs, (*call.operands, *call.outputs)
    shape, depth, item = views[0].shape, b.shape[-2], a.dtype.itemsize
    summed = call.node.attrs.get("summed")  # Only a tensordot has this attribute.
    depth_offsets = _offsets(context, a, slice(-summed, None)).address if summed else 0
    head = [0, 0, context.fault_address, *context.check_numbers(call)]
    is_column = call.node.shape[-1] == 1  # Then the epilogue's vectors run down the rows.
    # See `_memory.allocate`.
    a_has_margin, b_has_margin = (view.space is not Space.CONSTANT for view in (a, b))

    def batched(view: View, *last: int) -> Strided:
        pairs = zip(view.shape[:-2], view.strides[:-2], strict=True)
        own = [0 if size == 1 else stride for size, stride in pairs]
        return strided(context, view, [*[0] * (len(shape) - 2 - len(own)), *own, *last])

    def prepare(task: Task, share: int) -> tuple[loader.Kernel, Iterable[int]]:
        (rows, columns), planes = task.shape, task.arrays[len(factors) :]
        if is_column:
            planes = tuple(Strided(address, (strides[0],) * 2) for address, strides in planes)
        a_strides = (0, 0) if summed else (task.arrays[0].strides[0], a.strides[-1] * item)
        b_strides = task.arrays[len(factors) - 1].strides[1], b.strides[-2] * item
        uneven = {
            i: (down, across) == (0, item)
            and view.dtype == a.dtype
            and view.space is not Space.INDEX
            for i, (view, (_, (down, across))) in enumerate(zip(views, planes, strict=True))
            if down != across * columns
        }
        problem = Problem(
            Factor(rows, *a_strides, a_has_margin),
            Factor(columns, *b_strides, b_has_margin),
            depth,
            a.dtype,
            processor.vector_bytes(),
            is_indirect=bool(summed),
            uneven=uneven,
            only_copies=call.formula == IDENTITY and planes[0].strides[1] == item,
        )
        settings, size = choose_settings(problem)
        kernel: loader.Kernel = dense.MatmulKernel(a.dtype.name, bool(summed))
        if found := sparse.with_skipping(settings, problem):
            settings = found[0]._replace(dense_kernel=loader.address(kernel))
            kernel, size = sparse.SkippingKernel(a.dtype.name), max(size, found[1])
        table = context.table([*head, 0, 0, item, *plane_words(planes)])
        settings = settings._replace(
            scratch=context.scratch(share, size),
            epilogue=loader.address(epilogue),
            epilogue_table=table,
            epilogue_matrices=table + len(head) * WORD,
            matrix_count=len(planes),
            depth_offsets=depth_offsets,
        )
        return kernel, settings

    if summed:
        factors = [strided(context, a, [0] * len(shape)), _offsets(context, a, slice(-summed))]
    else:
        factors = [batched(a, a.strides[-2], 0)]
    factors.append(batched(b, 0, 1 if is_column else b.strides[-1]))
    arrays = (*factors, *(strided(context, view, view.strides) for view in views))
    own_axes = 1 if summed and not is_column else 2  # With one B for all, the rows can merge.
    cycles = depth * item / 56 + epilogue_cycles
    return Task(shape, arrays, own_axes, prepare, cycles, common_bytes=depth * shape[-1] * item)
