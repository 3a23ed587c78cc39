"""Turning each kind of bound call into a task: choosing its kernel and describing its arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from numflow.backends.cpu.kernels import short_rows, user_call
from numflow.backends.cpu.kernels.generated import GeneratedKernel
from numflow.backends.cpu.llvm import loader, processor
from numflow.backends.cpu.llvm.builder import WORD
from numflow.backends.cpu.run import split_sums
from numflow.backends.cpu.run.products import product_task
from numflow.backends.cpu.run.tasks import Task, TaskContext, plane_words, strided
from numflow.backends.cpu.run.written_tasks import offered_task, scatter_task
from numflow.compiler.bind.space import space_of
from numflow.compiler.kernel import (
    FEW_TERMS,
    MAX_BUFFERED_TERMS,
    RUN,
    Action,
    Kernel,
    Loop,
    steps_of,
)
from numflow.compiler.plan import Call, Space, View
from numflow.graph import shapes
from numflow.graph.op import Kind
from numflow.graph.scalar import Routine

# Rough costs in processor cycles, to decide what is worth sharing among threads.
_COSTLY = {"input": 0, "literal": 0, "bits": 0, "truediv": 4, "sqrt": 5, "pow": 300}
_ROW_CYCLES = 15  # For a loop over a short row, or for finding a row that a gather picks.


@functools.cache
def _routine_cycles(routine: Routine | None) -> float:
    return sum(_COSTLY.get(step.primitive, 0.5) for step in routine.steps) if routine else 0.5


def _cycles(call: Call[View]) -> float:
    """A guess at the cycles for each element of the call's domain, without a matmul's product."""
    arithmetic = sum(_routine_cycles(step.routine) for step in call.formula.instructions)
    return (arithmetic + len(call.operands) + 2 * len(call.outputs)) / 8


def _code_for(kernel: Kernel) -> GeneratedKernel:
    """Chooses how to vectorise `kernel`. It rounds sizes, so that many kernels share their code."""
    lanes, terms = processor.vector_bytes() // 4, kernel.terms
    if not kernel.axes:
        return GeneratedKernel(kernel.arrays, kernel.body)
    if kernel.innermost is None or kernel.innermost in kernel.axes:
        bounds = [lanes, lanes * RUN, MAX_BUFFERED_TERMS][terms == 0 :]
        if not any(step.action is Action.KEEP for step in steps_of(kernel.body)):
            bounds.pop()
        most = next((bound for bound in bounds if terms is not None and terms <= bound), None)
        return GeneratedKernel(kernel.arrays, kernel.body, along_terms=True, most_terms=most)
    if kernel.innermost < kernel.axes[0]:
        return GeneratedKernel(
            kernel.arrays, kernel.body, False, FEW_TERMS, vectors=1, short_rows=True
        )
    # Each pass over a large array costs the same, so a wide one gets few passes.
    item = max(np.dtype(step.dtype).itemsize for step in steps_of(kernel.body))
    width = shapes.product(kernel.shape[kernel.axes[-1] + 1 :])
    if kernel.axes[0] and width:  # Each image is small, and its sums should stay in registers.
        count = -(-width // lanes)
        return GeneratedKernel(kernel.arrays, kernel.body, vectors=math.gcd(count, 4))
    vectors = 2 if width is None or width * item <= 2 * processor.vector_bytes() else 8
    return GeneratedKernel(kernel.arrays, kernel.body, vectors=vectors * 4 // max(item, 4))


def _generated(call: Call[View], context: TaskContext) -> Task:
    """The task for a kernel of the compiler's. Its last axis is the one that vectors run along."""
    assert call.kernel is not None
    code = _code_for(call.kernel)
    if call.kind is Kind.MATMUL:
        return product_task(call, context, code, _cycles(call))
    points, terms, reads, writes = space_of(call)
    cycles, own_axes = _cycles(call) * max(terms, 1), int(code.along_terms)
    if code.along_terms:
        axes = [*range(call.kernel.axes[0]), -1]
        cycles += _ROW_CYCLES * sum(isinstance(part, Loop) for part in code.body)
    else:
        axes = [] if call.kernel.innermost is None else [*range(call.kernel.innermost + 1)]
    if call.kind is Kind.GATHER:
        cycles += 1 + _ROW_CYCLES / max(math.prod(reads[0].shape[call.node.attrs["axis"] + 1 :]), 1)
    views = *reads, *writes
    arrays = tuple(strided(context, view, (view.strides[i] for i in axes)) for view in views)
    steps = [x.strides[-1] * (1 if x.space is Space.INDEX else x.dtype.itemsize) for x in views]
    words = [context.fault_address, *context.check_numbers(call), *code.stepped_words(terms, steps)]
    shape = tuple(points[i] for i in axes) if all(points) else (0,)

    def prepare(task: Task, share: int) -> tuple[loader.Kernel, Iterable[int]]:
        (rows, columns), strides = task.shape, [x.strides for x in task.arrays]
        if (
            call.kind is not Kind.MAP
            or (joined := short_rows.rows_to_join(rows, columns, code.arrays, strides)) == 1
        ):
            return code, words
        table = context.table([0, 0, *words, *plane_words(task.arrays)])
        matrices = table + (2 + len(words)) * WORD
        return short_rows.JoinedRowsKernel(), (
            joined,
            loader.address(code),
            table,
            matrices,
            len(views),
        )

    task = Task(shape, arrays, own_axes, prepare, cycles)
    folded = call.kernel.axes
    is_over_rows = folded and math.prod(points[: folded[0]]) == 1 and not code.short_rows
    return split_sums.with_blocks(task, context, code, terms, steps) if is_over_rows else task


def _custom(call: Call[View], context: TaskContext) -> Task:
    """The task for a user's function. It takes whole arrays, so the task is a single point."""
    [number] = context.check_numbers(replace(call, checks=(call.node,)))
    words = [*user_call.addresses(call.node), context.fault_address, number]
    for view in *call.inputs, *call.outputs:
        words += strided(context, view, ()).address, *view.shape
    return Task((1,), (), 0, lambda task, share: (user_call.ArrayKernel(), words), 0)


_MAKERS: dict[Kind, Callable[[Call[View], TaskContext], Task | list[Task]]] = {
    Kind.COMPOSITE: offered_task,
    Kind.CUSTOM: _custom,
    Kind.SCATTER: scatter_task,
}


def make_tasks(call: Call[View], context: TaskContext) -> list[Task]:
    """The work of `call`. If it is several tasks, each may need all of the one before."""
    made = _generated(call, context) if call.kernel else _MAKERS[call.kind](call, context)
    return made if isinstance(made, list) else [made]
