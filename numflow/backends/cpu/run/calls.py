"""Turning each kind of bound call into a task: choosing its kernel and describing its arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np

from numflow.backends.cpu.kernels import matmul, offered, sparse_matmul, user_call
from numflow.backends.cpu.kernels.gather import GatherKernel, ScatterKernel, scatter_scratch
from numflow.backends.cpu.kernels.maps import Access, MapKernel, access
from numflow.backends.cpu.kernels.reduce import ReduceKernel
from numflow.backends.cpu.llvm import loader, processor
from numflow.backends.cpu.llvm.builder import WORD
from numflow.backends.cpu.run.tasks import Strided, Task, TaskContext, plane_words
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.plan import Call, Space, View
from numflow.graph import shapes
from numflow.graph.dtypes import INT64
from numflow.graph.op import Kind

# Rough costs in processor cycles, to decide what is worth sharing among threads.
_COSTLY = dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos"), 12)
_COSTLY |= {"divide": 4, "sqrt": 5, "erf": 30, "threefry": 40, "shuffle": 100, "power": 300}


def _strided(context: TaskContext, view: View, strides: Iterable[int]) -> Strided:
    """The array of `view`, with `strides` (in elements) along the axes of a task."""
    size = 1 if view.space is Space.INDEX else view.dtype.itemsize
    return Strided(context.address(view) + view.offset * size, tuple(s * size for s in strides))


def _column_axis(call: Call[View]) -> int | None:
    """The last axis that is not known to be of size 1."""
    return max((axis for axis, size in enumerate(call.node.shape) if size != 1), default=None)


def _map_kernel(call: Call[View], *first: Access) -> MapKernel:
    axis = _column_axis(call)
    operands = (*first, *(access(view, axis) for view in call.operands))
    return MapKernel(call.formula, operands, tuple(access(view, axis) for view in call.outputs))


def _map_cycles(call: Call[View]) -> float:
    arithmetic = sum(_COSTLY.get(step.function, 0.5) for step in call.formula.instructions)
    return (arithmetic + len(call.operands) + 2 * len(call.outputs)) / 8


def _map(call: Call[View], context: TaskContext) -> Task:
    views, axis = (*call.operands, *call.outputs), _column_axis(call)
    rank = 0 if axis is None else axis + 1
    prepared = _map_kernel(call), [context.fault_address, *context.check_numbers(call)]
    arrays = tuple(_strided(context, view, view.strides[:rank]) for view in views)
    return Task(views[0].shape[:rank], arrays, 0, lambda task, share: prepared, _map_cycles(call))


def _offsets(context: TaskContext, view: View, axes: slice) -> Strided:
    """A new table, with the offset in bytes of each place along some axes of `view`."""
    shape, table = view.shape[axes], np.zeros(1, INT64)
    for size, stride in zip(shape, view.strides[axes], strict=True):
        table = (table[:, None] + np.arange(size) * stride * view.dtype.itemsize).ravel()
    strides = cast(Sizes, shapes.row_major(shape))
    held = View(Space.CONSTANT, table, INT64, 0, shape, strides, strides)
    return _strided(context, held, (*strides, 0))


def _matmul(call: Call[View], context: TaskContext) -> Task:
    """The task for a product and its epilogue, which the product's kernel calls on each tile."""
    (a, b), views = call.inputs, (*call.operands, *call.outputs)
    shape, depth, item = views[0].shape, b.shape[-2], a.dtype.itemsize
    summed = call.node.attrs.get("summed")  # Only a tensordot has this attribute.
    depth_offsets = _offsets(context, a, slice(-summed, None)).address if summed else 0
    epilogue = loader.address(_map_kernel(call, Access(a.dtype.name, "dense")))
    head = [0, 0, context.fault_address, *context.check_numbers(call)]
    # If the result is one column, the epilogue's vectors run down the rows. So do the product's,
    # which is computed as b.T @ a.T.
    is_column = call.node.shape[-1] == 1
    transposed = is_column and not summed
    steps = a.strides[-1] * item, b.strides[-2] * item
    has_margin = (a if transposed else b).space is not Space.CONSTANT  # See `_memory.allocate`.
    a_step, b_step = steps[::-1] if transposed else steps

    def batched(view: View, *last: int) -> Strided:
        pairs = zip(view.shape[:-2], view.strides[:-2], strict=True)
        own = [0 if size == 1 else stride for size, stride in pairs]
        return _strided(context, view, [*[0] * (len(shape) - 2 - len(own)), *own, *last])

    def prepare(task: Task, share: int) -> tuple[loader.Kernel, Iterable[int]]:
        (rows, columns), planes = task.shape, task.arrays[len(factors) :]
        if is_column and not transposed:
            planes = tuple(Strided(address, (strides[0],) * 2) for address, strides in planes)
        sizes, width = (rows, columns, depth), processor.vector_bytes()
        a_strides = (0, 0) if summed else (task.arrays[0].strides[0], a_step)
        strides = a_strides, (b_step, task.arrays[len(factors) - 1].strides[1])
        uneven = {
            i: (down, across) == (0, item)
            and view.dtype == a.dtype
            and view.space is not Space.INDEX
            for i, (view, (_, (down, across))) in enumerate(zip(views, planes, strict=True))
            if down != across * columns
        }
        settings, size = matmul.choose_settings(sizes, *strides, item, width, uneven, has_margin)
        kernel: loader.Kernel = matmul.MatmulKernel(a.dtype.name, bool(summed))
        if found := sparse_matmul.with_skipping(settings, sizes, strides, a.dtype, width):
            settings = found[0]._replace(dense_kernel=loader.address(kernel))
            kernel, size = sparse_matmul.SkippingKernel(a.dtype.name), max(size, found[1])
        table = context.table([*head, 0, 0, item, *plane_words(planes)])
        settings = settings._replace(
            scratch=context.scratch(share, size),
            epilogue=epilogue,
            epilogue_table=table,
            epilogue_matrices=table + len(head) * WORD,
            matrix_count=len(planes),
            depth_offsets=depth_offsets,
        )
        return kernel, settings

    if summed:
        factors = [_strided(context, a, [0] * len(shape)), _offsets(context, a, slice(-summed))]
    else:
        factors = [batched(a, a.strides[-2], 0)]
    factors.append(batched(b, 0, 1 if is_column else b.strides[-1]))
    factors = factors[::-1] if transposed else factors
    arrays = (*factors, *(_strided(context, view, view.strides) for view in views))
    own_axes = 1 if summed and not is_column else 2  # With one B for all, the rows can merge.
    cycles = depth * item / 56 + _map_cycles(call)
    return Task(shape, arrays, own_axes, prepare, cycles, transposed, depth * shape[-1] * item)


def _reduce(call: Call[View], context: TaskContext) -> Task:
    (x,), (out,), axes = call.inputs, call.outputs, call.node.attrs["axes"]
    first, after = axes[0], axes[-1] + 1
    count, inner = math.prod(x.shape[first:after]), math.prod(x.shape[after:])
    along_rows = all(size == 1 for size in call.node.shape[after:])
    width = shapes.product(call.node.shape[after:])  # Each pass over a large array costs as much.
    vectors = 2 if width is None or width * x.dtype.itemsize <= 2 * processor.vector_bytes() else 8
    vectors = vectors * 4 // max(x.dtype.itemsize, 4)
    kernel = ReduceKernel(call.node.op.name, x.dtype.name, 0 if along_rows else vectors)
    arrays = tuple(_strided(context, view, (*view.strides[:first], 1)) for view in (x, out))
    prepared = kernel, [count, inner * x.dtype.itemsize]
    cycles = count / 4 + 20 * along_rows
    return Task((*x.shape[:first], inner), arrays, 1, lambda task, share: prepared, cycles)


def _gather(call: Call[View], context: TaskContext) -> Task:
    (x, indices), (out,), axis = call.inputs, call.outputs, call.node.attrs["axis"]
    inner, rank, item = math.prod(x.shape[axis + 1 :]), axis + len(indices.shape), x.dtype.itemsize
    arrays = (
        _strided(context, x, (*x.strides[:axis], *[0] * len(indices.shape), 1)),
        _strided(context, indices, (*[0] * axis, *indices.strides, 0)),
        _strided(context, out, (*out.strides[:rank], 1)),
    )
    prepared = GatherKernel(item), [x.shape[axis], inner * item]
    cycles = item / 3 + 10 / max(inner, 1)
    return Task((*out.shape[:rank], inner), arrays, 1, lambda task, share: prepared, cycles)


def _scatter(call: Call[View], context: TaskContext) -> Task:
    (updates, indices), (out,), axis = call.inputs, call.outputs, call.node.attrs["axis"]
    inner, count = math.prod(out.shape[axis + 1 :]), math.prod(indices.shape)
    arrays = tuple(_strided(context, view, (*view.strides[:axis], 1)) for view in (updates, out))
    words = [_strided(context, indices, ()).address, count, out.shape[axis]]
    puts = call.node.op.name == "put"
    kernel = ScatterKernel(out.dtype.name, puts)

    def prepare(task: Task, share: int) -> tuple[loader.Kernel, Iterable[int]]:
        size = scatter_scratch(kernel, count, out.shape[axis], task.shape[1])
        return kernel, [*words, inner * out.dtype.itemsize, size and context.scratch(share, size)]

    cycles = (count + (0 if puts else out.shape[axis])) / 2
    return Task((*out.shape[:axis], inner), arrays, 1, prepare, cycles)


def _custom(call: Call[View], context: TaskContext) -> Task:
    """The task for a user's function. It takes whole arrays, so the task is a single point."""
    [number] = context.check_numbers(replace(call, checks=(call.node,)))
    words = [*user_call.addresses(call.node), context.fault_address, number]
    for view in *call.inputs, *call.outputs:
        words += _strided(context, view, ()).address, *view.shape
    return Task((1,), (), 0, lambda task, share: (user_call.ArrayKernel(), words), 0)


def _offered(call: Call[View], context: TaskContext) -> Task:
    """The task for a kernel that replaces an expansion. `offered.each_problem` reads its table."""
    offer, views = offered.offer_for(call.node), (*call.inputs, *call.outputs)
    assert offer is not None
    axes, batch = offer.batch_axes, call.outputs[0].shape[: offer.batch_axes]
    if any(view.shape[:axes] != batch for view in views):
        raise ValueError(f"The arrays of {call.node.op.name} do not share {axes} batch axes.")
    arrays = tuple(_strided(context, view, (*view.strides[:axes], 0)) for view in views)
    prepared = offer.kernel, [size for view in views for size in view.shape[axes:]]
    cycles = offer.cycles * sum(math.prod(view.shape[axes:]) for view in views)
    return Task((*batch, 1), arrays, 1, lambda task, share: prepared, cycles)


_MAKERS = {
    Kind.COMPOSITE: _offered,
    Kind.CUSTOM: _custom,
    Kind.MAP: _map,
    Kind.MATMUL: _matmul,
    Kind.REDUCE: _reduce,
    Kind.GATHER: _gather,
    Kind.SCATTER: _scatter,
}


def make_task(call: Call[View], context: TaskContext) -> Task:
    return _MAKERS[call.kind](call, context)
