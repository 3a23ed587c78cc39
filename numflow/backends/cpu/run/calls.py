"""Turning each kind of bound call into a task: choosing its kernel and describing its arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

from numflow.backends.cpu.kernels import offered, user_call
from numflow.backends.cpu.kernels.gather import GatherKernel, ScatterKernel, scatter_scratch
from numflow.backends.cpu.kernels.maps import Access, MapKernel, access
from numflow.backends.cpu.kernels.reduce import ReduceKernel
from numflow.backends.cpu.llvm import loader, processor
from numflow.backends.cpu.run.products import product_task
from numflow.backends.cpu.run.tasks import Task, TaskContext, strided
from numflow.compiler.plan import Call, View
from numflow.graph import shapes
from numflow.graph.op import Kind
from numflow.graph.scalar import Routine
from numflow.ops.math import scalars

# Rough costs in processor cycles, to decide what is worth sharing among threads.
_COSTLY = {"input": 0, "literal": 0, "bits": 0, "truediv": 4, "sqrt": 5, "pow": 300}
_COMBINE = {"sum": scalars.ADD, "prod": scalars.MULTIPLY}
_COMBINE |= {"max": scalars.MAXIMUM, "min": scalars.MINIMUM}


def _column_axis(call: Call[View]) -> int | None:
    """The last axis that is not known to be of size 1."""
    return max((axis for axis, size in enumerate(call.node.shape) if size != 1), default=None)


def _map_kernel(call: Call[View], *first: Access) -> MapKernel:
    axis = _column_axis(call)
    operands = (*first, *(access(view, axis) for view in call.operands))
    return MapKernel(call.formula, operands, tuple(access(view, axis) for view in call.outputs))


@functools.cache
def _cycles(routine: Routine | None) -> float:
    return sum(_COSTLY.get(step.primitive, 0.5) for step in routine.steps) if routine else 0.5


def _map_cycles(call: Call[View]) -> float:
    arithmetic = sum(_cycles(step.routine) for step in call.formula.instructions)
    return (arithmetic + len(call.operands) + 2 * len(call.outputs)) / 8


def _map(call: Call[View], context: TaskContext) -> Task:
    views, axis = (*call.operands, *call.outputs), _column_axis(call)
    rank = 0 if axis is None else axis + 1
    prepared = _map_kernel(call), [context.fault_address, *context.check_numbers(call)]
    arrays = tuple(strided(context, view, view.strides[:rank]) for view in views)
    return Task(views[0].shape[:rank], arrays, 0, lambda task, share: prepared, _map_cycles(call))


def _matmul(call: Call[View], context: TaskContext) -> Task:
    epilogue = _map_kernel(call, Access(call.node.dtype.name, "dense"))
    return product_task(call, context, epilogue, _map_cycles(call))


def _reduce(call: Call[View], context: TaskContext) -> Task:
    (x,), (out,), axes = call.inputs, call.outputs, call.node.attrs["axes"]
    first, after = axes[0], axes[-1] + 1
    count, inner = math.prod(x.shape[first:after]), math.prod(x.shape[after:])
    along_rows = all(size == 1 for size in call.node.shape[after:])
    width = shapes.product(call.node.shape[after:])  # Each pass over a large array costs as much.
    vectors = 2 if width is None or width * x.dtype.itemsize <= 2 * processor.vector_bytes() else 8
    vectors = vectors * 4 // max(x.dtype.itemsize, 4)
    combine = scalars.routine(_COMBINE[call.node.op.name], x.dtype, x.dtype)
    kernel = ReduceKernel(call.node.op.name, x.dtype.name, 0 if along_rows else vectors, combine)
    arrays = tuple(strided(context, view, (*view.strides[:first], 1)) for view in (x, out))
    prepared = kernel, [count, inner * x.dtype.itemsize]
    cycles = count / 4 + 20 * along_rows
    return Task((*x.shape[:first], inner), arrays, 1, lambda task, share: prepared, cycles)


def _gather(call: Call[View], context: TaskContext) -> Task:
    (x, indices), (out,), axis = call.inputs, call.outputs, call.node.attrs["axis"]
    inner, rank, item = math.prod(x.shape[axis + 1 :]), axis + len(indices.shape), x.dtype.itemsize
    arrays = (
        strided(context, x, (*x.strides[:axis], *[0] * len(indices.shape), 1)),
        strided(context, indices, (*[0] * axis, *indices.strides, 0)),
        strided(context, out, (*out.strides[:rank], 1)),
    )
    prepared = GatherKernel(item), [x.shape[axis], inner * item]
    cycles = item / 3 + 10 / max(inner, 1)
    return Task((*out.shape[:rank], inner), arrays, 1, lambda task, share: prepared, cycles)


def _scatter(call: Call[View], context: TaskContext) -> Task:
    (updates, indices), (out,), axis = call.inputs, call.outputs, call.node.attrs["axis"]
    inner, count = math.prod(out.shape[axis + 1 :]), math.prod(indices.shape)
    arrays = tuple(strided(context, view, (*view.strides[:axis], 1)) for view in (updates, out))
    words = [strided(context, indices, ()).address, count, out.shape[axis]]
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
        words += strided(context, view, ()).address, *view.shape
    return Task((1,), (), 0, lambda task, share: (user_call.ArrayKernel(), words), 0)


def _offered(call: Call[View], context: TaskContext) -> Task:
    """The task for a kernel that replaces an expansion. `offered.each_problem` reads its table."""
    offer, views = offered.offer_for(call.node), (*call.inputs, *call.outputs)
    assert offer is not None
    axes, batch = offer.batch_axes, call.outputs[0].shape[: offer.batch_axes]
    if any(view.shape[:axes] != batch for view in views):
        raise ValueError(f"The arrays of {call.node.op.name} do not share {axes} batch axes.")
    arrays = tuple(strided(context, view, (*view.strides[:axes], 0)) for view in views)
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
