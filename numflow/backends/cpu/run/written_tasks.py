"""The tasks of calls that run a written kernel: scatters, and the kernels that the CPU offers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np

from numflow.backends.cpu.kernels import offered, written
from numflow.backends.cpu.kernels.written import Argument, Buffer, Scratch
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.llvm.builder import CACHE_LINE
from numflow.backends.cpu.run import cuts
from numflow.backends.cpu.run.tasks import Strided, Task, TaskContext, WholeTableTask, strided
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.plan import Call, View
from numflow.graph.dtypes import FLOAT64, INT64, UINT8
from numflow.ops.shape import indexing

_SCATTERS = {"set": "scatter.put", "add": "scatter.add", "max": "scatter.maximize"}
_LEAST_BANDS = 4
_SHORT_SCATTER = 16_384  # Up to so many indices, even a row that gets them all is within 0.05%.


def _task(
    context: TaskContext,
    function: written.Function,
    batch: Sizes,
    arrays: Sequence[Buffer],
    arguments: Callable[[list[Buffer], range, range], Iterable[Argument]],
    cycles: float,
    grid: tuple[int, int] = (1, 1),
) -> Task:
    """The task that calls `function`. Threads share its independent problems, or the `grid`.

    Args:
        batch: The sizes of the axes that index the problems.
        arrays: Each one is the first problem's, and those of the others follow it.
        arguments: Gives the function's arguments for one share. It takes the share's part of each
            array, whose first axis is the problems, and its range along each axis of the grid.
        cycles: A guess at the processor cycles for each cell of a problem's grid.
        grid: The bands and the columns that each problem can be cut into.
    """

    def prepare(task: Task, share: int) -> tuple[loader.Kernel, Iterable[int]]:
        *places, (top, _), (start, _) = task.arrays
        problems, bands, columns = (1, *task.shape)[-3:]
        ranges = range(top, top + bands), range(start, start + columns)
        pairs = zip(places, arrays, strict=True)
        parts = [Buffer(place.address, (problems, *x.shape), x.dtype) for place, x in pairs]
        reserve = functools.partial(context.scratch, share)
        return written.bind(function, *arguments(parts, *ranges), reserve=reserve)

    steps = [math.prod(batch[axis + 1 :]) for axis in range(len(batch))]
    places = [
        Strided(
            x.address, (*(step * math.prod(x.shape) * x.dtype.itemsize for step in steps), 0, 0)
        )
        for x in arrays
    ]
    # The address of each of these counts the cells before the share's, along one axis of the grid.
    firsts = (Strided(0, (*[0] * len(batch), *step)) for step in ((1, 0), (0, 1)))
    return WholeTableTask((*batch, *grid), (*places, *firsts), 2, prepare, cycles)


def _buffer(context: TaskContext, view: View, *shape: int) -> Buffer:
    return Buffer(strided(context, view, ()).address, shape, view.dtype)


def scatter_task(call: Call[View], context: TaskContext) -> Task:
    """The task of a `scatter`, a `put` or an `update`."""
    (updates, indices), (out,), axis = call.inputs, call.outputs, call.node.attrs["axis"]
    how, end, clears = indexing.scatter_mode(call.node.op, call.node.attrs)
    size, columns = math.prod(out.shape[axis:end]), math.prod(out.shape[end:])
    count, puts = math.prod(indices.shape), how == "set"
    arrays = [_buffer(context, updates, count, columns), _buffer(context, out, size, columns)]
    if puts:  # One kernel copies all dtypes of a size.
        arrays = [x._replace(dtype=np.dtype(f"u{x.dtype.itemsize}")) for x in arrays]
    is_long = how == "add" and out.dtype.kind == "f" and count > _SHORT_SCATTER

    # Columns divide the work evenly for any indices. Bands of rows serve the threads left over,
    # which each read all indices, and so gain only if rows are long and bands are many.
    bands = min(context.threads // -(-max(columns, 1) // cuts.column_unit()), size)
    bands = bands if bands >= _LEAST_BANDS and columns * out.dtype.itemsize >= CACHE_LINE else 1

    def arguments(parts: list[Buffer], rows: range, own: range) -> Iterable[Argument]:
        yield from (parts[0], _buffer(context, indices, count), parts[1])
        yield from (size * rows.start // bands, size * rows.stop // bands, own.start, own.stop)
        if how == "add":
            yield clears
        if is_long:
            totals = min(count // 256, size)
            yield from (Scratch((size,), UINT8), Scratch((size,), np.dtype("uint32")))
            yield from (Scratch((totals,), INT64), Scratch((totals, len(own)), FLOAT64))

    function = "scatter.add_many" if is_long else _SCATTERS[how]
    cycles = (count + clears * size) / (2 * bands)
    return _task(context, function, out.shape[:axis], arrays, arguments, cycles, (bands, columns))


def offered_task(call: Call[View], context: TaskContext) -> Task | list[Task]:
    """The task of a kernel that replaces an expansion."""
    offer, views = offered.offer_for(call.node), (*call.inputs, *call.outputs)
    if isinstance(offer, offered.Tiled):
        return cast(Task | list[Task], offer.make_task(call, context))
    assert isinstance(offer, offered.Offer)
    axes, batch = offer.batch_axes, call.outputs[0].shape[: offer.batch_axes]
    if any(view.shape[:axes] != batch for view in views):
        raise ValueError(f"The arrays of {call.node.op.name} do not share {axes} batch axes.")
    arrays = [_buffer(context, view, *view.shape[axes:]) for view in views]

    def arguments(parts: list[Buffer], *_: range) -> Iterable[Argument]:
        return *parts, *offer.extras(*parts)

    cycles = offer.cycles * sum(math.prod(x.shape) for x in arrays)
    return _task(context, offer.function, batch, arrays, arguments, cycles)
