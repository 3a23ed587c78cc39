"""The tasks of `sort`, `argsort` and `top_k`. Threads share the rows."""

from __future__ import annotations

import math
from collections.abc import Iterable

from numflow.backends.cpu.kernels import offered
from numflow.backends.cpu.kernels.sorting import keys
from numflow.backends.cpu.kernels.sorting.quicksort import QuicksortKernel
from numflow.backends.cpu.llvm import loader
from numflow.backends.cpu.run.tasks import Task, TaskContext, ranged_task, strided
from numflow.compiler.plan import Call, View
from numflow.graph.dtypes import INT64
from numflow.ops.shape import sorting


def _task(call: Call[View], context: TaskContext) -> Task:
    (x,), (out,), op = call.inputs, call.outputs, call.node.op
    length, kept = x.shape[-1], out.shape[-1]
    flip = -int(op is sorting.TOP_K or call.node.attrs["descending"])
    source, target = (strided(context, view, [view.shape[-1]]) for view in (x, out))

    def prepare(ranges: list[range], share: int) -> tuple[loader.Kernel, Iterable[int]]:
        [rows] = ranges
        words = [at + rows.start * stride for at, (stride,) in (source, target)]
        words += len(rows), length, flip
        if kept == 1 and op is sorting.TOP_K:
            return keys.BestKernel(x.dtype.name), words
        dtype = keys.key_dtype(x.dtype) if op is sorting.SORT else INT64
        words.append(loader.address(QuicksortKernel(dtype.name)))
        if op is sorting.SORT:
            return keys.SortKernel(x.dtype.name), words
        words += kept, length.bit_length(), context.scratch(share, keys.scratch_bytes(length))
        return keys.PositionsKernel(x.dtype.name), words

    cycles = 50 + length + kept * kept.bit_length()
    return ranged_task((math.prod(x.shape[:-1]) if kept else 0,), prepare, cycles)


@offered.offer(sorting.SORT)
@offered.offer(sorting.ARGSORT)
@offered.offer(sorting.TOP_K)
def _choose(node: offered.Candidate) -> offered.Tiled | None:
    """Bytes are left to the expansions, which widen them."""
    return offered.Tiled(_task) if node.inputs[0].dtype.itemsize > 1 else None
